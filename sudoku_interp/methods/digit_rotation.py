"""Digit rotation: the same problems with each candidate digit, and each head ablated at each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Bool, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sudoku_interp.engine import statistics
from sudoku_interp.engine.grouping import by_group
from sudoku_interp.engine.interventions import Mean, Resample, Zero
from sudoku_interp.engine.measure import Item, measure
from sudoku_interp.engine.metrics import logit_difference
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.runner import Run
from sudoku_interp.engine.sites import Site, make_sites
from sudoku_interp.errors import InputError, check_choice, listed
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.model.record import held_out_digits
from sudoku_interp.plotting import style
from sudoku_interp.sudoku.geometry import DIGITS, N_CELLS, SIZE
from sudoku_interp.sudoku.puzzles import puzzle_ids
from sudoku_interp.tasks.batch import AnyProblems, Problems
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.vocabulary import NO

ABLATIONS = ("resample", "mean", "zero")


@dataclass(frozen=True, eq=False, repr=False)
class RotationResult(Result):
    """`correct` is whether every yes and no is right, given the right text before it.

    `margin` is the right answer's logit minus the wrong one's, averaged over the lines on empty
    cells (or the final answer, where there are none).
    """

    ablations: list[str]
    role: str
    held_out_digits: list[int]
    correct: Bool[np.ndarray, "digit n"]
    margin: Float[np.ndarray, "digit n"]
    ablated_correct: Bool[np.ndarray, "ablation layer head digit n"]
    ablated_margin: Float[np.ndarray, "ablation layer head digit n"]
    puzzles: statistics.Puzzles

    def to_frame(self, *, by: Any = None) -> pd.DataFrame:
        """A row for each ablation, head and candidate digit, after six rows for no ablation."""
        if by is not None:
            return by_group(self, by)
        n = self.correct.shape[1]
        layers, heads = map(range, self.ablated_correct.shape[1:3])
        labels = [
            *product(["none"], [None], [None], DIGITS),
            *product(self.ablations, layers, heads, DIGITS),
        ]
        frame = pd.DataFrame(labels, columns=["ablation", "layer", "head", "digit"])
        frame = frame.astype({"layer": "Int64", "head": "Int64"})
        frame["held_out"] = frame["digit"].isin(self.held_out_digits)
        for name, plain, ablated in (
            ("accuracy", self.correct.astype(float), self.ablated_correct),
            ("margin", self.margin, self.ablated_margin),
        ):
            values = np.concatenate([plain[None], ablated.reshape(-1, SIZE, n)])
            change = statistics.mean_interval((values - plain).reshape(-1, n), self.puzzles)
            frame[name] = values.mean(axis=-1).ravel()
            frame[f"{name}_change"], frame[f"{name}_change_low"], frame[f"{name}_change_high"] = (
                change
            )
        return frame

    def plot(self, measure: str = "accuracy", *, ax: Axes | None = None) -> Figure:
        """A heat map of heads by digit for each ablation, of "accuracy" or "margin"."""
        check_choice("measure", measure, ("accuracy", "margin"))
        return plot_rotation(self, measure, ax)


def digit_rotation(
    model: HookedSudokuTransformer,
    problems: AnyProblems,
    ablations: Sequence[str] = ABLATIONS,
    *,
    role: str = "all",
    line: int = 1,
    seed: int = 0,
) -> RotationResult:
    """Return accuracy under all six digit rotations, with each head ablated at `role`.

    The mean is taken at each position over all problems and rotations, and a resample comes from
    another puzzle at a random rotation. So neither keeps the identity of the candidate digit.
    """
    check_model(model)
    base = Problems.of(problems)
    ablations = listed(ablations)
    for ablation in ablations:
        check_choice("ablation", ablation, ABLATIONS)

    # A problem's rotations stand together, so that a batch needs the means of few puzzles.
    repeated = base[np.arange(len(base)).repeat(SIZE)]
    rotated = repeated.rotate(np.tile(DIGITS, len(base)) - repeated.digits)
    verdicts = N_CELLS + np.flatnonzero(rotated.format.verdicts)
    pairs = Pairs(rotated, rotated, line)
    if not pairs.tokens_with(role)[:, : verdicts[-1]].any():
        raise InputError(f"no token before the last answer has the role {role!r}.")
    layers = range(model.cfg.n_layers)
    heads = range(model.cfg.n_heads)
    ablate: dict[str, Callable[[Site], Item]] = {
        "zero": Zero,
        "mean": Mean,
        "resample": partial(Resample, seed=seed),
    }
    groups = [(ablate[name](site),) for name in ablations for site in make_sites(model, role, "z")]
    read = np.tile(verdicts - 1, (len(rotated), 1))
    marks = measure(model, pairs, groups, _mark, read=read)
    correct, margin = rearrange(marks, "row (n digit) mark -> mark row digit n", digit=SIZE)
    shape = (len(ablations), len(layers), len(heads), SIZE, len(base))
    return RotationResult(
        ablations=ablations,
        role=role,
        held_out_digits=held_out_digits(model),
        correct=correct[0] > 0,
        margin=margin[0],
        ablated_correct=correct[1:].reshape(shape) > 0,
        ablated_margin=margin[1:].reshape(shape),
        puzzles=puzzle_ids(base.grids),
    )


def _mark(
    logits: Float[Tensor, "variant batch read d_vocab"], run: Run
) -> Float[Tensor, "variant batch 2"]:
    """Return whether every answer is right, and the right answers' mean lead."""
    problems = run.pairs.recipient
    form = run.pairs.recipient.format
    counted = np.zeros((len(problems), form.verdicts.sum()), dtype=np.float32)
    counted[:, : form.lines] = problems.empty[:, : form.lines]
    counted[~counted.any(axis=1), -1] = 1
    targets = problems.text[:, form.verdicts]
    shares = np.where(targets == NO, counted, -counted) / counted.sum(axis=1, keepdims=True)
    correct = (logits.argmax(dim=-1) == send(targets, logits.device)).all(dim=-1)
    margin = (logit_difference(logits) * send(shares, logits.device)).sum(dim=-1)
    return torch.stack([correct.float(), margin.float()], dim=-1)


def plot_rotation(result: RotationResult, measure: str, ax: Axes | None = None) -> Figure:
    if measure == "accuracy":
        plain = 100 * result.correct.mean(axis=-1)
        ablated = 100 * result.ablated_correct.mean(axis=-1)
        limit = 100.0
        title = "Problems with every yes and no right (%)"
    else:
        plain = result.margin.mean(axis=-1)
        ablated = result.ablated_margin.mean(axis=-1)
        limit = max(1.0, np.abs(plain).max())
        title = "Logit margin of the right answer"
    n_layers, n_heads = ablated.shape[1:3]
    rows = [
        "no ablation",
        *(style.head_labels(range(n_layers), n_heads) if result.ablations else []),
    ]
    columns = [f"{digit}{'*' * (digit in result.held_out_digits)}" for digit in DIGITS]
    names = result.ablations or ["no"]
    figure = style.new_figure(2.4 + 2.7 * len(names), 1.3 + 0.24 * len(rows), ax)
    grid = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for index, (axes, name) in enumerate(zip(grid, names, strict=True)):
        values = np.vstack([plain, ablated[index : index + 1].reshape(-1, SIZE)])
        change = values - plain
        image = style.heat_map(
            axes, change, rows, columns, cmap=style.SIGNED, vmin=-limit, vmax=limit
        )
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if abs(change[row, column]) > 0.6 * limit else style.INK
            text = f"{value:.0f}" if measure == "accuracy" else f"{value:.1f}"
            axes.text(column, row, text, ha="center", va="center", size=7.5, color=colour)
        axes.axhline(0.5, color=style.INK, lw=1)
        axes.set_title(f"{name} ablation", size=10)
        axes.set_xlabel("candidate digit" + " (* held out)" * bool(result.held_out_digits), size=9)
    figure.colorbar(image, ax=grid, pad=0.01, label=f"change in {measure} from the ablation")
    figure.suptitle(title, size=11)
    return style.whole(figure)
