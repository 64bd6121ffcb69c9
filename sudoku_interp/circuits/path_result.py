"""The result of patching paths, or of estimating that."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sudoku_interp.engine import statistics
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.sites import Site
from sudoku_interp.errors import InputError
from sudoku_interp.plotting import style


@dataclass(frozen=True, eq=False, repr=False)
class PathResult(Result):
    """The effect of each path from a head to a later head's Q, K or V."""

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

    def agreement(self, other: Self, top: int = 10) -> dict[str, float]:
        """Return how alike two results rank the same paths, by the size of their mean effects."""
        if (self.senders, self.receivers) != (other.senders, other.receivers):
            raise InputError("these results are about different paths.")
        mine, theirs = (pd.Series(result.effect.mean(axis=1)).abs() for result in (self, other))
        leaders = mine.nlargest(top).index
        return {
            "spearman": float(mine.corr(theirs, method="spearman")),
            "top_overlap": float(leaders.isin(theirs.nlargest(top).index).mean()),
        }

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """A heat map of senders by receivers."""
        return plot_paths(self, ax)


def plot_paths(result: PathResult, ax: Axes | None = None) -> Figure:
    frame = result.to_frame().replace(" at all$", "", regex=True)
    senders, receivers = (list(dict.fromkeys(frame[end])) for end in ("sender", "receiver"))
    table = frame.pivot_table("effect", "sender", "receiver").loc[senders, receivers].to_numpy()
    axes = style.one_panel(3.5 + 0.22 * len(receivers), 2.0 + 0.22 * len(senders), ax)
    limit = max(1e-6, frame["effect"].abs().max())
    image = style.heat_map(
        axes, table, senders, receivers, cmap=style.SIGNED, vmin=-limit, vmax=limit
    )
    axes.set(xlabel="receiver", ylabel="sender", facecolor=style.FAINT)
    axes.set_title(f"Change in {result.metric} ({result.method})", size=10, parse_math=False)
    axes.figure.colorbar(image, ax=axes, pad=0.01).set_label(
        f"change in {result.metric}", parse_math=False
    )
    return style.whole(axes)
