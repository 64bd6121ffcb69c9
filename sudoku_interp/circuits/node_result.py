"""A circuit, with its faithfulness and its wiring."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.transforms import offset_copy

from sudoku_interp.circuits.evaluation import faithfulness
from sudoku_interp.engine import statistics
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.sites import Site
from sudoku_interp.plotting import style

#: A component carries a thing, and a head reads a role, from this share of the twin difference.
NOTABLE = 0.05
_COLOURS = {
    "digit": "#F5C86B",
    "row or column": "#9CCBEA",
    "blocker": "#E5B3CF",
    "answer": "#8FD6BF",
    "support": "#E4E4E4",
}


@dataclass(frozen=True, eq=False, repr=False)
class CircuitResult(Result):
    """The components that `trace_circuit` kept, with their faithfulness and their jobs."""

    #: The fields of `Site`.
    components: list[dict[str, Any]]
    roles: list[str]
    #: Twin differences on fresh twins: the whole model's, the circuit's alone, and all but its.
    whole: Float[np.ndarray, "n"]
    alone: Float[np.ndarray, "n"]
    removed: Float[np.ndarray, "n"]
    without_each: Float[np.ndarray, "component n"]
    #: The mean twin difference of random circuits with as many components in each layer.
    random: Float[np.ndarray, "circuit"]
    #: For "digit", "row", "column" and "blocker", the share that passes through each component.
    carries: dict[str, list[float]]
    #: A head's index ("to"), a role ("from"), its "attention" there, and that edge's "effect".
    edges: list[dict[str, Any]]
    puzzles: statistics.Puzzles

    @property
    def sites(self) -> list[Site]:
        return [Site(**site) for site in self.components]

    @property
    def faithfulness(self) -> statistics.Estimate:
        """The share of the twin difference left when everything else is resampled."""
        return faithfulness(self.alone, self.whole, self.puzzles, "twin difference")

    def job(self, index: int) -> str:
        """What a component does, from what it carries and where it looks."""
        shares = {name: values[index] for name, values in self.carries.items()}
        if shares["blocker"] >= NOTABLE:
            # Whatever knows of the blocker depends on the digit, row and column too.
            site = self.sites[index]
            read = self.reads(index)
            if site.kind == "z" and "blocker" in read[:1]:
                return "finds the blocker"
            return "works out the answer" if site.role == "readout" else "carries the blocker"
        most = max(shares.values())
        things = [name for name, share in shares.items() if share >= max(NOTABLE, most / 2)]
        return f"carries the {' and '.join(things)}" if things else "supports"

    def reads(self, index: int) -> list[str]:
        """The roles whose values matter to a head, most first."""
        own = [edge for edge in self.edges if edge["to"] == index and edge["effect"] >= NOTABLE]
        return [edge["from"] for edge in sorted(own, key=lambda edge: -edge["effect"])]

    def to_frame(self) -> pd.DataFrame:
        """A row for each component. `needed` is the share that the circuit loses without it.

        `digit`, `row`, `column` and `blocker` are the shares that the whole model loses when the
        component comes from a run that differs in that one thing. `reads` names the roles whose
        values matter to a head, among the four that it attends to most. `job` puts those figures
        into words, counting shares from 5%.
        """
        each = range(len(self.components))
        lost = statistics.share_interval(self.alone - self.without_each, self.whole, self.puzzles)
        return pd.DataFrame(
            {
                "component": list(map(str, self.sites)),
                "job": list(map(self.job, each)),
                "reads": [", ".join(self.reads(index)) for index in each],
                **dict(zip(("needed", "needed_low", "needed_high"), lost, strict=True)),
                **self.carries,
            }
        )

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """A graph, with tokens across and layers upward."""
        return plot_circuit(self, ax)


def _family(job: str) -> str:
    words = {"row or column": ("row", "column")}
    return next(name for name in _COLOURS if any(w in job for w in words.get(name, (name,))))


def plot_circuit(result: CircuitResult, ax: Axes | None = None) -> Figure:
    """Each token's stream runs upward. An arrow goes from a stream to a head that reads it."""
    sites = result.sites
    edges = [edge for edge in result.edges if edge["effect"] >= NOTABLE]
    used = {site.role for site in sites} | {edge["from"] for edge in edges}
    roles = [role for role in result.roles if role in used]
    stacks = defaultdict(list)
    for index, site in enumerate(sites):
        stacks[2 * site.layer + (site.kind != "z"), site.role].append(index)
    floors = {}
    top = 0.6
    for level in sorted({level for level, _ in stacks}):
        floors[level] = top
        top += 0.45 + max(len(s) for (at, _), s in stacks.items() if at == level)
    places = {
        index: (roles.index(role), floors[level] + 0.5 + place)
        for (level, role), stack in stacks.items()
        for place, index in enumerate(stack)
    }

    axes = style.one_panel(max(6.5, 1.25 * len(roles) + 0.5), 1.5 + 0.27 * top, ax)
    boxes = {}
    axes.vlines(range(len(roles)), 0, top, color=style.FAINT, lw=1, zorder=0)
    for index, site in enumerate(sites):
        look = {"boxstyle": "round,pad=0.25", "fc": _COLOURS[_family(result.job(index))], "lw": 0.6}
        boxes[index] = axes.text(
            *places[index], site.unit, ha="center", va="center", size=8.5, bbox=look, zorder=3
        )
    for edge in edges:
        site = sites[edge["to"]]
        start = roles.index(edge["from"])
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
    below = offset_copy(axes.transAxes, style.whole(axes), y=-34, units="points")
    place: dict[str, Any] = {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "bbox_transform": below,
    }
    style.plain_legend(axes, handles=handles, ncols=3, **place)
    return style.whole(axes)
