"""The logit lens: where the answer appears in the residual stream."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sudoku_interp.engine import statistics
from sudoku_interp.engine.grouping import by_group
from sudoku_interp.engine.metrics import Metric, Scorer, default_metric, metric_name
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.runner import ReadLogits, Run, as_numpy, in_runs
from sudoku_interp.engine.sites import Site
from sudoku_interp.errors import InputError
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.plotting import style
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import AnyProblems
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.problems_or_twins import Subjects
from sudoku_interp.tasks.roles import Line
from sudoku_interp.tasks.twins import Twins


@dataclass(frozen=True, eq=False, repr=False)
class LensResult(Result):
    """A metric of the logits at each point of the stream, or from each component."""

    method: str
    metric: str
    labels: list[str]
    values: Float[np.ndarray, "label n"]
    puzzles: statistics.Puzzles

    def to_frame(self, *, by: Any = None) -> pd.DataFrame:
        """A row for each point or component: its mean, with a 95% interval."""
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


def rounding_error(like: Tensor) -> float:
    """Return the share of a sum's terms by which rounding may have moved it."""
    return max(1e-3, 16 * torch.finfo(like.dtype).eps)


class Reading:
    """What the lens and direct attribution share: one token of each problem, and a metric there."""

    def __init__(
        self,
        model: HookedSudokuTransformer,
        problems: AnyProblems | Twins | Pairs,
        line: Line | None,
        role: str | None,
        metric: Metric | None,
    ) -> None:
        self.model = model
        self.subjects = Subjects.of(problems, line)
        self.score = Scorer(metric, of_problems=not isinstance(problems, Twins | Pairs))
        pairs = self.subjects.pairs
        self.name = metric_name(metric, pairs, self.subjects.are_twins)
        self.positions: Int[np.ndarray, "n"] = pairs.readout
        if role is not None:
            pairs.check_role(role, needs_donor=False)
            self.positions = pairs.positions(role)
            self.name += f" at {role}"

    def values(
        self, work: Callable[[Run], Float[Tensor, "label batch"]], hooks: Collection[str]
    ) -> Float[np.ndarray, "label n"]:
        """Return what `work` finds in the runs, which keep `hooks` and are read at the token."""
        (found,) = in_runs(
            self.model,
            self.subjects.pairs,
            lambda run, at: [work(run).T],
            hooks,
            read=self.positions[:, None],
            # A pass that is read at a cell cannot end there, since cells see later cells.
            whole=bool((self.positions < N_CELLS).any()),
        )
        return self.subjects.paired(as_numpy(found).T)

    def require_the_output(self, method: str, logits: ReadLogits, run: Run) -> None:
        """Refuse logits that do not add up to what the model itself says."""
        error = logits - run.logits
        error = default_metric(error, run.pairs) if self.score.metric is None else error
        if not (error.abs() <= rounding_error(error) * (1 + run.logits.abs().max())).all():
            raise InputError(
                f"{method} cannot honour hooks or changed code here: it does not arrive at this "
                "model's own output."
            )


def logit_lens(
    model: HookedSudokuTransformer,
    problems: AnyProblems | Twins | Pairs,
    *,
    line: Line | None = None,
    role: str | None = None,
    metric: Metric | None = None,
) -> LensResult:
    """Return no minus yes at the read-out, had the model stopped after each attention and MLP.

    For twins it is the twin difference, and for minimal pairs their token difference. The last
    point is the model's own output. `role` reads another token, and `metric` measures something
    else in that token's logits.
    """
    check_model(model)
    reading = Reading(model, problems, line, role, metric)
    points = stream_points(model)
    hooks = [site.hook for site in points.values()]

    def work(run: Run) -> Float[Tensor, "point batch"]:
        streams = torch.stack([run.at(hook, run.read[:, 0]) for hook in hooks], dim=1)
        logits = model.unembed(model.ln_final(streams)).transpose(0, 1)[:, :, None]
        reading.require_the_output("the logit lens", logits[-1], run)
        return reading.score(logits, run)

    values = reading.values(work, hooks)
    return LensResult("logit lens", reading.name, list(points), values, reading.subjects.puzzles)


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
