"""circuitsvis views that work offline."""

import re
from dataclasses import dataclass
from uuid import uuid4

import numpy as np
from circuitsvis.attention import attention_heads
from jaxtyping import Float

from sudoku_interp.plotting.style import head_labels
from sudoku_interp.storage.files import PathLike, refuse_overwrite, write_bytes


@dataclass(frozen=True, repr=False)
class Widget:
    """HTML with its script inline (1.3 MB). It shows itself in a notebook."""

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
    patterns: Float[np.ndarray, "head query key"], labels: list[str], layer: int
) -> Widget:
    view = attention_heads(
        attention=patterns.astype(float).round(3),
        tokens=labels,
        attention_head_names=head_labels([layer], len(patterns)),
        # Cells attend to later cells too.
        mask_upper_tri=False,
    )
    # Its own display calls the network, and its offline source leaves the first div open.
    source = view.local_src.replace('"/>', '"></div>', 1)
    return Widget(
        f'<div style="background:white;color:black;overflow:auto;max-width:860px">{source}</div>'
    )
