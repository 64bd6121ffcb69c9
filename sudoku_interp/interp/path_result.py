"""The result of patching paths, or of estimating that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from sudoku_interp.errors import InputError
from sudoku_interp.interp import statistics
from sudoku_interp.interp.result import Result
from sudoku_interp.interp.sites import Site

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class PathResult(Result):
    #: Each path's two ends, as the fields of `Site`.
    senders: list[dict[str, Any]]
    receivers: list[dict[str, Any]]
    method: str
    metric: str
    recipient: Float[np.ndarray, "n"]
    donor: Float[np.ndarray, "n"]
    effect: Float[np.ndarray, "path n"]
    puzzles: statistics.Puzzles

    def to_frame(self) -> pd.DataFrame:
        """A row for each path: its mean effect on the metric, with a 95% bootstrap interval."""
        ends = {"sender": self.senders, "receiver": self.receivers}
        frame = pd.DataFrame(
            {name: [str(Site(**site)) for site in sites] for name, sites in ends.items()}
        )
        bounds = statistics.mean_interval(self.effect, self.puzzles)
        frame["effect"], frame["effect_low"], frame["effect_high"] = bounds
        return frame

    def agreement(self, other: PathResult, top: int = 10) -> dict[str, float]:
        """How alike two results rank the same paths, by the size of their mean effects."""
        if (self.senders, self.receivers) != (other.senders, other.receivers):
            raise InputError("these results are about different paths.")
        mine, theirs = (pd.Series(result.effect.mean(axis=1)).abs() for result in (self, other))
        leaders = mine.nlargest(top).index
        return {
            "spearman": float(mine.corr(theirs, method="spearman")),
            "top_overlap": float(leaders.isin(theirs.nlargest(top).index).mean()),
        }

    def plot(self) -> Figure:
        """A heat map of senders by receivers."""
        from sudoku_interp.views.patching import plot_paths

        return plot_paths(self)
