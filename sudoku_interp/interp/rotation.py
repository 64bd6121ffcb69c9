"""Digit rotation: the same problems with each candidate digit, and each head ablated at each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from sudoku_interp.errors import InputError, check_choice
from sudoku_interp.interp import roles, statistics
from sudoku_interp.interp.edits import Edit
from sudoku_interp.interp.engine import (
    Baseline,
    ReadLogits,
    activations,
    logit_difference,
)
from sudoku_interp.interp.evaluation import condition_of
from sudoku_interp.interp.result import Result
from sudoku_interp.interp.sites import Site, hook_name
from sudoku_interp.model.hooked import AnyProblems, HookedSudokuTransformer
from sudoku_interp.model.memory import chunks
from sudoku_interp.sudoku.geometry import DIGITS, N_CELLS, SIZE
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.generate import make_rng
from sudoku_interp.tasks.vocabulary import NO

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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

    def to_frame(self) -> pd.DataFrame:
        """A row for each ablation, head and candidate digit, after six rows for no ablation."""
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

    def plot(self, measure: str = "accuracy") -> Figure:
        """A heat map of heads by digit for each ablation, of "accuracy" or "margin"."""
        from sudoku_interp.views.rotation import plot_rotation

        check_choice("measure", measure, ("accuracy", "margin"))
        return plot_rotation(self, measure)


def digit_rotation(
    model: HookedSudokuTransformer,
    problems: AnyProblems,
    ablations: Sequence[str] = ABLATIONS,
    *,
    role: str = "all",
    line: int = 1,
    seed: int = 0,
) -> RotationResult:
    """Rotate grid and prompt through all six digits, and ablate each head's output at `role`.

    The mean is taken at each position over all problems and rotations, and a resample comes from
    another puzzle at a random rotation. So neither keeps the identity of the candidate digit.
    """
    base, rng = Problems.of(problems), make_rng(seed)
    ablations = [ablations] if isinstance(ablations, str) else list(ablations)
    for ablation in ablations:
        check_choice("ablation", ablation, ABLATIONS)
    puzzles = statistics.puzzle_ids(base.grids)
    if "resample" in ablations and len(base) < 2:
        raise InputError("resample ablation needs at least two problems; or pick 'zero' or 'mean'.")

    rotated = Problems.of([base.with_digit(digit) for digit in DIGITS])
    form, lines = rotated.format, roles.lines_of(rotated, line)
    verdicts = N_CELLS + np.flatnonzero(form.verdicts)
    tokens = rotated.tokens[:, : verdicts[-1]]
    where = roles.role_mask(form, lines, roles.cell_roles(rotated, lines), role)[:, : verdicts[-1]]
    if not where.any():
        raise InputError(f"no token before the last answer has the role {role!r}.")
    others = _other_problems(puzzles, rng) + len(base) * rng.integers(SIZE, size=len(rotated))
    layers, heads = range(model.cfg.n_layers), range(model.cfg.n_heads)
    hooks = [hook_name("z", layer) for layer in layers]
    means = _mean_activations(model, tokens, hooks) if "mean" in ablations else {}

    columns = []
    for at in chunks(model, len(rotated)):
        marker = _Marker(rotated[at], model.device)
        baseline = Baseline(model, tokens[at], np.tile(verdicts - 1, (len(tokens[at]), 1)))
        zeros = baseline.logits.new_zeros(1, tokens.shape[1], len(heads), model.cfg.d_head)
        values = {"zero": dict.fromkeys(hooks, zeros), "mean": means}
        if "resample" in ablations:
            values["resample"] = activations(model, tokens[others[at]], hooks)[1]
        variants = [
            [Edit(Site("z", layer, role, head), where[at], values[ablation][hooks[layer]])]
            for ablation, layer, head in product(ablations, layers, heads)
        ]
        runs = chain([baseline.logits], chain.from_iterable(baseline.rerun(variants)))
        columns.append(torch.stack([marker.mark(logits) for logits in runs], dim=1))
    correct, margin = torch.cat(columns, dim=2).cpu().numpy().reshape(2, -1, SIZE, len(base))
    shape = (len(ablations), len(layers), len(heads), SIZE, len(base))
    return RotationResult(
        ablations=ablations,
        role=role,
        held_out_digits=list(condition_of(model).split.held_out_digits),
        correct=correct[0] > 0,
        margin=margin[0],
        ablated_correct=correct[1:].reshape(shape) > 0,
        ablated_margin=margin[1:].reshape(shape),
        puzzles=puzzles,
    )


def _other_problems(puzzles: statistics.Puzzles, rng: np.random.Generator) -> np.ndarray:
    """For each problem at each rotation, another problem: on another puzzle, if there is one."""
    groups = puzzles if len(np.unique(puzzles)) > 1 else np.arange(len(puzzles))
    own = np.tile(groups, SIZE)
    chosen = rng.integers(len(groups), size=len(own))
    while len(groups) > 1 and (same := groups[chosen] == own).any():
        chosen[same] = rng.integers(len(groups), size=same.sum())
    return chosen


def _mean_activations(
    model: HookedSudokuTransformer, tokens: np.ndarray, hooks: list[str]
) -> dict[str, Tensor]:
    sums: dict[str, Tensor] = {}
    for at in chunks(model, len(tokens)):
        for hook, value in activations(model, tokens[at], hooks)[1].items():
            sums[hook] = sums.get(hook, 0) + value.sum(dim=0, keepdim=True)
    return {hook: total / len(tokens) for hook, total in sums.items()}


class _Marker:
    def __init__(self, problems: Problems, device: torch.device) -> None:
        form = problems.format
        counted = np.zeros((len(problems), form.verdicts.sum()))
        counted[:, : form.lines] = problems.empty[:, : form.lines]
        counted[~counted.any(axis=1), -1] = 1
        self.targets = torch.as_tensor(problems.text[:, form.verdicts], device=device)
        shares = torch.as_tensor(counted / counted.sum(axis=1, keepdims=True), dtype=torch.float32)
        self.signed_shares = shares.to(device) * torch.where(self.targets == NO, 1, -1)

    def mark(self, logits: ReadLogits) -> Float[Tensor, "2 batch"]:
        correct = (logits.argmax(dim=-1) == self.targets).all(dim=1).float()
        return torch.stack(
            [correct, (logit_difference(logits) * self.signed_shares).sum(dim=1).float()]
        )
