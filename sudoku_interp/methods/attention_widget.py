"""circuitsvis views that work offline."""

import re
from dataclasses import dataclass
from uuid import uuid4

import numpy as np
from circuitsvis.attention import attention_heads
from jaxtyping import Float

from sudoku_interp.plotting.style import head_labels
from sudoku_interp.storage.files import PathLike, refuse_overwrite, write_bytes

#: Stands in for circuitsvis's own `render`, and gives that one layer's heads at a time.
_BY_LAYER = """;((layers, first, id, component, all) => {
  const root = document.getElementById(id), heads = all.attention.length / layers;
  const label = root.appendChild(document.createElement("label"));
  const menu = document.createElement("select"), drawn = new Map();
  label.append("Layer ", menu);
  for (let layer = 0; layer < layers; layer++) menu.add(new Option(layer, layer));
  menu.value = first;
  menu.onkeydown = (event) => event.stopPropagation();
  menu.onchange = () => {
    const layer = Number(menu.value);
    const own = (each) => each.slice(layer * heads, (layer + 1) * heads);
    drawn.forEach((view, each) => (view.hidden = each !== layer));
    if (drawn.has(layer)) return;
    drawn.set(layer, root.appendChild(document.createElement("div")));
    drawn.get(layer).id = `${id}_${layer}`;
    const part = { attention: own(all.attention), attentionHeadNames: own(all.attentionHeadNames) };
    CircuitsVis.render(drawn.get(layer).id, component, { ...all, ...part });
  };
  menu.onchange();
})"""


@dataclass(frozen=True, repr=False)
class Widget:
    """HTML with its script inline (about 2 MB). It shows itself in a notebook."""

    html: str

    def _repr_html_(self) -> str:
        """The script draws in the first element with its id, so each showing needs a new one."""
        return re.sub(r"circuits-vis-[0-9a-f-]+", f"circuits-vis-{uuid4().hex}", self.html)

    def save_html(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the view as a page of its own, which needs no network."""
        page = f'<!doctype html>\n<meta charset="utf-8">\n<title>Attention</title>\n{self.html}'
        refuse_overwrite(path, overwrite)
        write_bytes(path, page.encode())


def attention_widget(
    patterns: Float[np.ndarray, "layer head query key"], labels: list[str], layer: int
) -> Widget:
    """Return a view of every layer, which opens on `layer`."""
    n_layers, n_heads = patterns.shape[:2]
    view = attention_heads(
        attention=np.concatenate(patterns).astype(float).round(3),
        tokens=labels,
        attention_head_names=head_labels(range(n_layers), n_heads),
        # Cells attend to later cells too.
        mask_upper_tri=False,
    )
    # Its own display calls the network, and its offline source leaves the first div open.
    source = view.local_src.replace('"/>', '"></div>', 1)
    script, _, arguments = source.rpartition("CircuitsVis.render(")
    source = f"{script}{_BY_LAYER}({n_layers}, {layer}, {arguments}"
    return Widget(
        f'<div style="background:white;color:black;overflow:auto;max-width:860px">{source}</div>'
    )
