"""The result of a patching sweep."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from sudoku_interp.interp import statistics
from sudoku_interp.interp.result import Result
from sudoku_interp.interp.sites import Site

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class PatchResult(Result):
    directions: list[str]
    #: The sites of each patch, as the fields of `Site`.
    sites: list[list[dict[str, Any]]]
    metric: str
    #: The metric without a patch.
    recipient: Float[np.ndarray, "direction n"]
    donor: Float[np.ndarray, "direction n"]
    #: The change that counts as full recovery.
    gap: Float[np.ndarray, "direction n"]
    #: The metric with a patch, minus the recipient's.
    effect: Float[np.ndarray, "direction patch n"]
    #: For twins, how much of the patched twin difference follows the donor's grid.
    leakage: Float[np.ndarray, "direction patch n"] | None
    puzzles: statistics.Puzzles
    #: Which tokens had no counterpart, and what was done about them.
    notes: list[str]

    @property
    def groups(self) -> list[tuple[Site, ...]]:
        return [tuple(Site(**site) for site in group) for group in self.sites]

    def joined(self, other: PatchResult) -> PatchResult:
        """This sweep and another of the same sites and puzzles, as two directions of one result."""
        names = ("recipient", "donor", "gap", "effect", "leakage")
        arrays: dict[str, Any] = {
            n: np.concatenate([getattr(self, n), getattr(other, n)]) for n in names
        }
        return replace(self, directions=self.directions + other.directions, **arrays)

    def to_frame(self) -> pd.DataFrame:
        """A row for each direction and patch, with 95% bootstrap intervals over puzzles.

        `effect` is in the metric's units. `recovery` is `effect` as a share of the gap, and is NaN
        where the gap is near zero. For twins it splits into `leakage` and `repair`, the rest.
        """
        labels = pd.DataFrame(
            {"site": " + ".join(map(str, group)), **(sites[0] if len(group) == 1 else {})}
            for group, sites in zip(self.groups, self.sites, strict=True)
        )
        labels = labels.astype({name: "Int64" for name in ("layer", "head") if name in labels})
        least = statistics.MIN_GAP if self.metric.endswith(" difference") else 0.0
        frames = []
        for index, direction in enumerate(self.directions):
            effect, gap = self.effect[index], self.gap[index]
            shares = {"recovery": effect}
            if self.leakage is not None:
                shares |= {"repair": effect - self.leakage[index], "leakage": self.leakage[index]}
            columns = {"effect": statistics.mean_interval(effect, self.puzzles)}
            for name, values in shares.items():
                columns[name] = statistics.share_interval(values, gap, self.puzzles, least)
            frame = labels.copy()
            frame.insert(0, "direction", direction)
            for name, (value, low, high) in columns.items():
                frame[name], frame[f"{name}_low"], frame[f"{name}_high"] = value, low, high
            frames.append(frame)
        return pd.concat(frames, ignore_index=True)

    def plot(self, kinds: tuple[str, ...] | None = None) -> Figure:
        """A heat map of layers and heads by role, for each direction and kind of site."""
        from sudoku_interp.views.patching import plot_patching

        return plot_patching(self, kinds)
