"""A circuit as a graph."""

from collections import defaultdict

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from sudoku_interp.interp.circuit_result import NOTABLE, CircuitResult
from sudoku_interp.views import style

_COLOURS = {
    "digit": "#F5C86B",
    "row or column": "#9CCBEA",
    "blocker": "#E5B3CF",
    "answer": "#8FD6BF",
    "support": "#E4E4E4",
}


def _family(job: str) -> str:
    words = {"row or column": ("row", "column")}
    return next(name for name in _COLOURS if any(w in job for w in words.get(name, (name,))))


def plot_circuit(result: CircuitResult) -> Figure:
    """Each token's stream runs upward. An arrow goes from a stream to a head that reads it."""
    sites, edges = result.sites, [edge for edge in result.edges if edge["effect"] >= NOTABLE]
    used = {site.role for site in sites} | {edge["from"] for edge in edges}
    roles = [role for role in result.roles if role in used]
    stacks = defaultdict(list)
    for index, site in enumerate(sites):
        stacks[2 * site.layer + (site.kind != "z"), site.role].append(index)
    floors, top = {}, 0.6
    for level in sorted({level for level, _ in stacks}):
        floors[level] = top
        top += 0.45 + max(len(s) for (at, _), s in stacks.items() if at == level)
    places = {
        index: (roles.index(role), floors[level] + 0.5 + place)
        for (level, role), stack in stacks.items()
        for place, index in enumerate(stack)
    }

    figure = style.new_figure(max(6.5, 1.25 * len(roles) + 0.5), 1.5 + 0.27 * top)
    axes, boxes = figure.subplots(), {}
    axes.vlines(range(len(roles)), 0, top, color=style.FAINT, lw=1, zorder=0)
    for index, site in enumerate(sites):
        look = {"boxstyle": "round,pad=0.25", "fc": _COLOURS[_family(result.job(index))], "lw": 0.6}
        boxes[index] = axes.text(
            *places[index], site.unit, ha="center", va="center", size=8.5, bbox=look, zorder=3
        )
    for edge in edges:
        site, start = sites[edge["to"]], roles.index(edge["from"])
        x, y = places[edge["to"]]
        arrow = {
            "arrowstyle": "-|>",
            "color": style.INK,
            "alpha": 0.75,
            "lw": 0.6 + 2.6 * min(edge["effect"], 1),
            "connectionstyle": f"arc3,rad={0.6 if start == x else 0}",
            "shrinkA": 0,
            "shrinkB": 0,
        }
        source = start, floors[2 * site.layer] - 0.2
        axes.annotate("", (x - 0.2, y), source, arrowprops=arrow, zorder=2)
        axes.plot(*source, "o", color=style.INK, ms=3)
    axes.set(xlim=(-0.6, len(roles) - 0.4), ylim=(0, top), yticks=[])
    axes.set_xticks(range(len(roles)), [role.replace("_", "\n") for role in roles], size=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
    kept = result.faithfulness
    axes.set_title(
        f"{len(sites)} components keep {kept['value']:.0%} "
        f"({100 * kept['low']:.0f} to {100 * kept['high']:.0f}) of the twin difference",
        size=10,
    )
    handles = [Patch(fc=colour, ec=style.INK, lw=0.6, label=n) for n, colour in _COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    return figure
