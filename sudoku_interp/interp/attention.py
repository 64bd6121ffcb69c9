"""Where each head looks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float, Int

from sudoku_interp.errors import InputError, check_int
from sudoku_interp.interp import roles, statistics
from sudoku_interp.interp.engine import activations, logit_difference
from sudoku_interp.interp.evaluation import condition_of
from sudoku_interp.interp.result import Result
from sudoku_interp.interp.roles import CELL_ROLES, Line
from sudoku_interp.interp.sites import hook_name
from sudoku_interp.interp.twins import Twins
from sudoku_interp.model.hooked import AnyProblems, HookedSudokuTransformer
from sudoku_interp.model.memory import chunks
from sudoku_interp.sudoku.geometry import DIGITS, N_CELLS
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import LINE_ROLES
from sudoku_interp.tasks.problems import Problem

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from sudoku_interp.views.widgets import Widget

#: Whole patterns are large, so only this many problems keep theirs for circuitsvis.
KEPT_PATTERNS = 6


@dataclass(frozen=True, eq=False, repr=False)
class AttentionResult(Result):
    #: The role of the tokens that attend.
    role: str
    #: Their attention to every token, averaged where the role has several.
    weights: Float[np.ndarray, "n layer head key"]
    tokens: Int[np.ndarray, "n key"]
    #: Each token's index into `role_names`.
    key_roles: Int[np.ndarray, "n key"]
    role_names: list[str]
    digits: Int[np.ndarray, "n"]
    #: No minus yes at the read-out, and whether the right answer there is yes.
    logit_difference: Float[np.ndarray, "n"]
    truth: np.ndarray
    held_out_digits: list[int]
    patterns: Float[np.ndarray, "kept layer head query key"]

    def by_role(self) -> Float[np.ndarray, "layer head role n"]:
        """The attention that each role of token receives in all."""
        has_role = self.key_roles[..., None] == np.arange(len(self.role_names))
        return einsum(self.weights, has_role.astype(np.float32), "n l h key, n key r -> l h r n")

    def to_frame(self) -> pd.DataFrame:
        """Mean attention by layer, head and the role attended to, with 95% intervals."""
        puzzles = statistics.puzzle_ids(self.tokens[:, :N_CELLS])
        mean, low, high = statistics.mean_interval(self.by_role(), puzzles)
        axes: list[Any] = [range(mean.shape[0]), range(mean.shape[1]), self.role_names]
        index = pd.MultiIndex.from_product(axes, names=["layer", "head", "to"])
        columns = {"attention": mean.ravel(), "low": low.ravel(), "high": high.ravel()}
        return pd.DataFrame(columns, index=index).reset_index()

    def on_cells(self, layer: int = -1, head: int | None = None) -> Float[np.ndarray, "n 36"]:
        """Attention to each cell: from one head, or as in the paper the maximum over heads."""
        weights = self.weights[:, self._layer(layer), :, :N_CELLS]
        if head is None:
            return weights.max(axis=1)
        return weights[:, check_int("head", head, 0, weights.shape[1] - 1)]

    def on_blockers(self, layer: int = -1) -> Float[np.ndarray, "n"]:
        """A layer's maximum over heads, summed over each problem's blockers."""
        is_blocker = self.key_roles[:, :N_CELLS] == CELL_ROLES.index("blocker")
        return np.sum(self.on_cells(layer) * is_blocker, axis=1)

    @property
    def blocker_layer(self) -> int:
        """The layer that attends most to blockers; the last, if there are none."""
        layers = range(self.weights.shape[1])
        return max(layers, key=lambda layer: (self.on_blockers(layer).mean(), layer))

    def _layer(self, layer: int) -> int:
        count = self.weights.shape[1]
        return check_int("layer", layer, -count, count - 1) % count

    def plot(self, layer: int | None = None, head: int | None = None) -> Figure:
        """Boards for one problem. For many, mean attention by role and on a board."""
        from sudoku_interp.views.attention import plot_attention

        return plot_attention(self, None if layer is None else self._layer(layer), head)

    def circuitsvis(self, layer: int = -1, problem: int = 0) -> Widget:
        """One layer's whole patterns in circuitsvis, offline, for one of the first six problems."""
        from sudoku_interp.views.widgets import attention_widget

        check_int("problem", problem, 0, len(self.patterns) - 1)
        layer = self._layer(layer)
        return attention_widget(self.patterns[problem, layer], self.tokens[problem].tolist(), layer)


@dataclass(frozen=True, eq=False, repr=False)
class RotatedAttention(AttentionResult):
    """One problem's six rotations, in the order of their candidate digits."""

    #: For twins, no minus yes at the read-out of the twin without the blocker.
    without_blocker: Float[np.ndarray, "n"] | None = None

    def to_frame(self) -> pd.DataFrame:
        """Attention by candidate digit, layer, head and the role attended to."""
        values = self.by_role().transpose(3, 0, 1, 2)
        axes: list[Any] = [
            self.digits,
            range(values.shape[1]),
            range(values.shape[2]),
            self.role_names,
        ]
        index = pd.MultiIndex.from_product(axes, names=["digit", "layer", "head", "to"])
        return pd.DataFrame({"attention": values.ravel()}, index=index).reset_index()

    def plot(self, layer: int | None = None, head: int | None = None) -> Figure:
        """The paper's Figure 2: by default the last layer, and the maximum over its heads."""
        from sudoku_interp.views.attention import plot_rotations

        return plot_rotations(self, self._layer(-1 if layer is None else layer), head)


def attention_patterns(
    model: HookedSudokuTransformer,
    problems: AnyProblems | Twins,
    role: str | None = None,
    *,
    line: Line | None = None,
) -> AttentionResult:
    """Every head's attention from the tokens of one role: by default the read-out of line 1.

    Twins stand for their blocked problems at their own lines. Problems without the role are left
    out.
    """
    return AttentionResult(**_attend(model, *_with_lines(problems, line), role))


def figure_2(
    model: HookedSudokuTransformer,
    problem: Problem | Twins,
    role: str | None = None,
    *,
    line: int | None = None,
) -> RotatedAttention:
    """The attention of one problem under all six rotations of its digits."""
    one, lines = _with_lines(problem, line)
    if len(one) != 1:
        raise InputError(f"figure_2 draws one problem, not {len(one)}; see attention_patterns.")
    rotations = Problems.of([one.with_digit(digit) for digit in DIGITS])
    free = None
    if isinstance(problem, Twins) and lines == problem.line:
        free = figure_2(model, problem.free[0], line=int(lines[0])).logit_difference
    fields = _attend(model, rotations, lines.repeat(len(DIGITS)), role)
    return RotatedAttention(**fields, without_blocker=free)


def _with_lines(problems: AnyProblems | Twins, line: Line | None) -> tuple[Problems, roles.Lines]:
    if isinstance(problems, Twins):
        line = problems.line if line is None else line
        problems = problems.blocked
    batch = Problems.of(problems)
    return batch, roles.lines_of(batch, 1 if line is None else line)


def _key_roles(
    problems: Problems, lines: roles.Lines
) -> tuple[Int[np.ndarray, "n key"], list[str]]:
    """Roles for every token, with the line under study told apart from the other lines."""
    form = problems.format
    text = [
        "other_lines" if "." in role else "pad" if word == "<PAD>" else role
        for role, word in form.slots
    ]
    names = list(dict.fromkeys([*CELL_ROLES, *text, *(LINE_ROLES if form.lines else ())]))
    words = np.tile([names.index(role) for role in text], (len(problems), 1))
    codes = np.concatenate([roles.cell_roles(problems, lines), words], axis=1)
    for role in LINE_ROLES if form.lines else ():
        codes[np.arange(len(lines)), roles.text_positions(form, lines, role)] = names.index(role)
    return codes, names


def _attend(
    model: HookedSudokuTransformer, problems: Problems, lines: roles.Lines, role: str | None
) -> dict[str, Any]:
    form = problems.format
    role = role or roles.readout_role(form)
    mask = roles.role_mask(form, lines, roles.cell_roles(problems, lines), role)
    present = np.flatnonzero(mask.any(axis=1))
    if not len(present):
        raise InputError(f"no token of these problems has the role {role!r}.")
    problems, lines, mask = problems[present], lines[present], mask[present]
    tokens, read = problems.tokens, roles.text_positions(form, lines, roles.readout_role(form))
    hooks = [hook_name("pattern", layer) for layer in range(model.cfg.n_layers)]
    weights, differences = [], []
    for at in chunks(model, len(problems)):
        logits, cache = activations(model, tokens[at], hooks)
        patterns = torch.stack([cache[hook] for hook in hooks], dim=1).float()
        shares = torch.as_tensor(mask[at] / mask[at].sum(axis=1, keepdims=True)).to(patterns)
        weights.append((shares[:, None, None, None] @ patterns)[:, :, :, 0])
        differences.append(logit_difference(logits[np.arange(len(logits)), read[at]]))
        if at.start == 0:
            kept = patterns[:KEPT_PATTERNS].half().cpu().numpy()
    key_roles, names = _key_roles(problems, lines)
    split = condition_of(model).split
    each = np.arange(len(problems))
    return {
        "role": role,
        "weights": torch.cat(weights).cpu().numpy(),
        "tokens": tokens,
        "key_roles": key_roles,
        "role_names": names,
        "digits": problems.digits,
        "logit_difference": torch.cat(differences).float().cpu().numpy(),
        "truth": problems.line_answers[each, lines - 1] if form.lines else problems.answers,
        "held_out_digits": list(split.held_out_digits),
        "patterns": kept,
    }
