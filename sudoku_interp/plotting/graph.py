"""A circuit of edges, drawn from the embeddings at the bottom to the logits at the top."""

import re
from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from sudoku_interp.plotting import style

#: The colour and the legend's words for an edge, by the input of a head that it enters.
_LOOKS = {
    "Q": (style.HELD_OUT, "to a query"),
    "K": (style.GOAL, "to a key"),
    "V": (style.BLOCKER, "to a value"),
    "": (style.TRAINED, "to an MLP or the logits"),
}


def _stage(node: str) -> float:
    if found := re.match(r"L(\d+)", node):
        return int(found[1]) + 0.5 * node.endswith("MLP")
    return -1 if node == "embed" else float("inf")


def _places(nodes: set[str]) -> dict[str, tuple[float, float]]:
    """Heads stand side by side on the left, and MLPs on the right, out of their arrows' way."""
    places: dict[str, tuple[float, float]] = {}
    for height, stage in enumerate(sorted(set(map(_stage, nodes)))):
        row = sorted((n for n in nodes if _stage(n) == stage), key=lambda n: (len(n), n))
        for index, node in enumerate(row):
            across = 0.7 * (index + 0.5) / len(row) - (0.08 if height % 4 == 1 else 0) / len(row)
            is_mlp = node.endswith("MLP")
            places[node] = (
                0.9 - 0.05 * (height % 4) if is_mlp else across if "H" in node else 0.55,
                height,
            )
    return places


def draw_graph(axes: Axes, links: Sequence[tuple[str, str, str, str, float]]) -> None:
    """Each link is a sender, a receiver, the input that it enters, a role and an attribution."""
    merged: dict[tuple[str, str, str], list[tuple[str, float]]] = defaultdict(list)
    for sender, receiver, part, role, value in links:
        merged[sender, receiver, part].append((role, value))
    places = _places({"embed", "logits", *(node for link in links for node in link[:2])})
    box = {"boxstyle": "round,pad=0.3", "facecolor": "white", "edgecolor": style.INK}
    labels = {
        node: axes.text(*place, node, ha="center", va="center", size=9, bbox=box, zorder=4)
        for node, place in places.items()
    }
    totals = {key: sum(value for _, value in each) for key, each in merged.items()}
    largest = max(map(abs, totals.values()), default=0) or 1
    for (sender, receiver, part), total in totals.items():
        (x0, y0), (x1, y1) = places[sender], places[receiver]
        bend = {"Q": -0.16, "K": 0.02, "V": 0.2, "": 0.08}[part]
        arrow = FancyArrowPatch(
            (x0, y0),
            (x1, y1),
            arrowstyle="-|>",
            connectionstyle=f"arc3,rad={bend}",
            patchA=labels[sender].get_bbox_patch(),
            patchB=labels[receiver].get_bbox_patch(),
            shrinkA=10,
            shrinkB=12,
            mutation_scale=11,
            color=_LOOKS[part][0],
            linewidth=0.8 + 2.6 * (abs(total) / largest) ** 0.5,
            linestyle="-" if total >= 0 else ":",
        )
        axes.add_patch(arrow)
        if roles := [role for role, _ in merged[sender, receiver, part] if role != "all"]:
            axes.annotate(
                "\n".join(roles).replace("_", " "),
                (x0 + (0.5 + bend) * (x1 - x0), y0 + (0.5 + bend) * (y1 - y0)),
                ha="center",
                va="center",
                size=7,
                bbox={"facecolor": "white", "edgecolor": _LOOKS[part][0], "pad": 1.5, "lw": 0.6},
            )
    parts = {part for _, _, part in merged}
    keys = [
        Line2D([], [], color=c, lw=2, label=words) for p, (c, words) in _LOOKS.items() if p in parts
    ]
    if any(total < 0 for total in totals.values()):
        keys.append(Line2D([], [], color=style.INK, ls=":", label="lowers the metric"))
    style.plain_legend(axes, handles=keys, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3)
    axes.set(xlim=(-0.03, 1), ylim=(-0.4, places["logits"][1] + 0.4))
    axes.set_axis_off()
