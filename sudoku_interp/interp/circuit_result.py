"""A circuit, with its faithfulness and its wiring."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from sudoku_interp.interp import statistics
from sudoku_interp.interp.result import Result
from sudoku_interp.interp.sites import Site

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: A component carries a thing, and a head reads a role, from this share of the twin difference.
NOTABLE = 0.05


@dataclass(frozen=True, eq=False, repr=False)
class CircuitResult(Result):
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
        return statistics.as_estimate(
            statistics.share_interval(self.alone, self.whole, self.puzzles)
        )

    def job(self, index: int) -> str:
        """What a component does, from what it carries and where it looks."""
        shares = {name: values[index] for name, values in self.carries.items()}
        if shares["blocker"] >= NOTABLE:
            # Whatever knows of the blocker depends on the digit, row and column too.
            site, read = self.sites[index], self.reads(index)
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
        """A row for each component. `needed` is the share that the circuit loses without it."""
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

    def plot(self) -> Figure:
        """A graph, with tokens across and layers upward."""
        from sudoku_interp.views.circuit import plot_circuit

        return plot_circuit(self)
