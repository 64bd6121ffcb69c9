"""The logit lens: where the answer appears in the residual stream."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sudoku_interp.engine import statistics
from sudoku_interp.engine.grouping import by_group
from sudoku_interp.engine.metrics import default_metric, metric_name
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.runner import Run, as_numpy, in_runs
from sudoku_interp.engine.sites import Site
from sudoku_interp.errors import InputError
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.plotting import style
from sudoku_interp.tasks.batch import AnyProblems
from sudoku_interp.tasks.problems_or_twins import Subjects
from sudoku_interp.tasks.roles import Line
from sudoku_interp.tasks.twins import Twins


@dataclass(frozen=True, eq=False, repr=False)
class LensResult(Result):
    """The logit difference at each point of the stream, or from each component."""

    method: str
    metric: str
    labels: list[str]
    values: Float[np.ndarray, "label n"]
    puzzles: statistics.Puzzles

    def to_frame(self, *, by: Any = None) -> pd.DataFrame:
        """A row for each point or component: its mean in logits, with a 95% interval."""
        if by is not None:
            return by_group(self, by)
        mean, low, high = statistics.mean_interval(self.values, self.puzzles)
        return pd.DataFrame({"label": self.labels, "value": mean, "low": low, "high": high})

    def plot(self, *, ax: Axes | None = None) -> Figure:
        return plot_lens(self, ax)


def stream_points(model: HookedSudokuTransformer, role: str = "all") -> dict[str, Site]:
    """Return the stream after the embeddings, and after each attention and MLP."""
    points = {"embedding": Site("resid_pre", 0, role)}
    for layer in range(model.cfg.n_layers):
        points[f"L{layer} attention"] = Site("resid_mid", layer, role)
        points[f"L{layer} MLP"] = Site("resid_post", layer, role)
    return points


def require_the_output(method: str, found: Float[Tensor, "batch"], run: Run) -> None:
    """Refuse a result that does not add up to what the model itself says."""
    output = default_metric(run.logits, run.pairs)[:, 0]
    tolerance = max(1e-3, 16 * torch.finfo(output.dtype).eps) * (1 + run.logits.abs().max())
    if not ((found - output).abs() <= tolerance).all():
        raise InputError(
            f"{method} cannot honour hooks or changed code here: it does not arrive at this "
            "model's own output."
        )


def logit_lens(
    model: HookedSudokuTransformer, problems: AnyProblems | Twins, *, line: Line | None = None
) -> LensResult:
    """Return no minus yes at the read-out, had the model stopped after each attention and MLP.

    For twins it is the twin difference, and for minimal pairs their token difference. The last
    point is the model's own output.
    """
    check_model(model)
    subjects = Subjects.of(problems, line)
    points = stream_points(model)
    hooks = [site.hook for site in points.values()]

    def work(run: Run, at: slice) -> list[Tensor]:
        streams = torch.stack([run.at(hook, run.pairs.readout) for hook in hooks], dim=1)
        values = default_metric(model.unembed(model.ln_final(streams)), run.pairs)
        require_the_output("the logit lens", values[:, -1], run)
        return [values]

    values = subjects.paired(as_numpy(in_runs(model, subjects.pairs, work, hooks)[0]).T)
    metric = metric_name(None, subjects.pairs, subjects.are_twins)
    return LensResult("logit lens", metric, list(points), values, subjects.puzzles)


def plot_lens(result: LensResult, ax: Axes | None = None) -> Figure:
    frame = result.to_frame()
    axes = style.one_panel(max(5, 1.5 + 0.25 * len(frame)), 3.2, ax)
    places = np.arange(len(frame))
    axes.bar(places, frame["value"], color=style.TRAINED)
    axes.vlines(places, frame["low"], frame["high"], color=style.INK)
    axes.axhline(0, color=style.INK, lw=0.8)
    axes.set_xticks(places, result.labels, rotation=50, ha="right", rotation_mode="anchor", size=8)
    axes.set(ylabel=result.metric, title=result.method.capitalize())
    axes.spines[["top", "right"]].set_visible(False)
    return style.whole(axes)
