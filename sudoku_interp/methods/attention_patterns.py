"""Where each head looks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sudoku_interp.engine import statistics
from sudoku_interp.engine.grouping import by_group
from sudoku_interp.engine.metrics import default_metric
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.reuse import once
from sudoku_interp.engine.runner import Run, as_numpy, in_runs
from sudoku_interp.engine.sites import hook_name
from sudoku_interp.errors import InputError, check_int, check_type, listed
from sudoku_interp.methods.attention_widget import Widget, attention_widget
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.model.record import held_out_digits
from sudoku_interp.plotting import style
from sudoku_interp.plotting.board import add_legend, draw_board
from sudoku_interp.sudoku.geometry import (
    BOX_COLUMNS,
    BOX_ROWS,
    COLUMN_OF,
    DIGITS,
    N_CELLS,
    ROW_OF,
    SIZE,
)
from sudoku_interp.sudoku.puzzles import puzzle_ids
from sudoku_interp.tasks import roles
from sudoku_interp.tasks.batch import AnyProblems, Problem, Problems
from sudoku_interp.tasks.formats import LINE_ROLES
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.problems_or_twins import Subjects
from sudoku_interp.tasks.roles import CELL_ROLES, Line
from sudoku_interp.tasks.twins import Twins
from sudoku_interp.tasks.vocabulary import token_labels

#: Whole patterns are large, so only this many problems keep theirs for circuitsvis.
KEPT_PATTERNS = 6
_QUERIED = CELL_ROLES.index("queried_cell")


@dataclass(frozen=True, eq=False, repr=False)
class AttentionResult(Result):
    """Every head's attention from one role's tokens, as `attention_patterns` returns it."""

    #: The role of the tokens that attend.
    role: str
    #: Their attention to every token, averaged where the role has several.
    weights: Float[np.ndarray, "n layer head key"]
    tokens: Int[np.ndarray, "n key"]
    #: Each token's index into `role_names`.
    key_roles: Int[np.ndarray, "n key"]
    role_names: list[str]
    digits: Int[np.ndarray, "n"]
    #: No minus yes at the read-out, and whether the right answer there is yes. For minimal
    #: pairs they are the token difference and True, so a negative difference is still right.
    logit_difference: Float[np.ndarray, "n"]
    truth: Bool[np.ndarray, "n"]
    held_out_digits: list[int]
    patterns: Float[np.ndarray, "kept layer head query key"]
    #: Which of the given problems have the role. The others are left out of the arrays above.
    has_role: Bool[np.ndarray, "given"] | None = None
    #: The roles that were asked for with `to`, and their tokens. They may overlap.
    to: list[str] | None = None
    to_tokens: Bool[np.ndarray, "n key role"] | None = None

    _not_in_table = ("patterns", "has_role")

    @property
    def _kept_examples(self) -> np.ndarray | None:
        return self.has_role

    @property
    def attended_roles(self) -> list[str]:
        """The roles in `by_role` and in the table: those of `to`, or else `role_names`."""
        return self.to or self.role_names

    def by_role(self) -> Float[np.ndarray, "layer head role n"]:
        """The attention that each role of token receives in all."""
        has_role = self.to_tokens
        if has_role is None:
            has_role = self.key_roles[..., None] == np.arange(len(self.role_names))
        return einsum(self.weights, has_role.astype(np.float32), "n l h key, n key r -> l h r n")

    def to_frame(self, *, by: Any = None) -> pd.DataFrame:
        """Mean attention by layer, head and the role attended to, with 95% intervals."""
        if by is not None:
            return by_group(self, by)
        puzzles = puzzle_ids(self.tokens[:, :N_CELLS])
        mean, low, high = statistics.mean_interval(self.by_role(), puzzles)
        axes: list[Any] = [range(mean.shape[0]), range(mean.shape[1]), self.attended_roles]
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

    def plot(
        self, layer: int | None = None, head: int | None = None, *, ax: Axes | None = None
    ) -> Figure:
        """Boards for one problem. For many, mean attention by role and on a board."""
        return plot_attention(self, None if layer is None else self._layer(layer), head, ax)

    def circuitsvis(self, layer: int = -1, problem: int = 0) -> Widget:
        """Whole patterns in circuitsvis, offline, for one of the first six problems.

        It opens on `layer`, and a menu offers the others.
        """
        check_int("problem", problem, 0, len(self.patterns) - 1)
        labels = token_labels(self.tokens[problem].tolist())
        return attention_widget(self.patterns[problem], labels, self._layer(layer))


@dataclass(frozen=True, eq=False, repr=False)
class RotatedAttention(AttentionResult):
    """One problem's six rotations, in the order of their candidate digits."""

    #: For twins, no minus yes at the read-out of the twin without the blocker.
    without_blocker: Float[np.ndarray, "n"] | None = None

    def to_frame(self, *, by: Any = None) -> pd.DataFrame:
        """Attention by candidate digit, layer, head and the role attended to."""
        if by is not None:
            return by_group(self, by)
        values = self.by_role().transpose(3, 0, 1, 2)
        axes: list[Any] = [
            self.digits,
            range(values.shape[1]),
            range(values.shape[2]),
            self.role_names,
        ]
        index = pd.MultiIndex.from_product(axes, names=["digit", "layer", "head", "to"])
        return pd.DataFrame({"attention": values.ravel()}, index=index).reset_index()

    def plot(
        self, layer: int | None = None, head: int | None = None, *, ax: Axes | None = None
    ) -> Figure:
        """The paper's Figure 2: by default the last layer, and the maximum over its heads."""
        return plot_rotations(self, self._layer(-1 if layer is None else layer), head, ax)


def attention_patterns(
    model: HookedSudokuTransformer,
    problems: AnyProblems | Twins | Pairs,
    role: str | None = None,
    *,
    line: Line | None = None,
    to: str | Sequence[str] | None = None,
) -> AttentionResult:
    """Return every head's attention from one role's tokens: by default line 1's read-out.

    Twins stand for their blocked problems at their own lines, and pairs for their recipients.
    Problems without the role are left out. `to` lists the roles to report on, such as "row_peers"
    or "line2.row". By default each token has one role, and the other lines share one. On minimal
    pairs, every word has its own.
    """
    if isinstance(problems, Pairs):
        pairs = Subjects.of(problems, line).pairs
    else:
        batch, lines = _with_lines(problems, line)
        pairs = Pairs(batch, batch, lines)
    return AttentionResult(**_attend(model, pairs, role, to))


def figure_2(
    model: HookedSudokuTransformer,
    problem: Problem | Twins,
    role: str | None = None,
    *,
    line: int | None = None,
) -> RotatedAttention:
    """Return the attention of one problem under all six rotations of its digits."""
    one, lines = _with_lines(problem, line)
    if len(one) != 1:
        raise InputError(f"figure_2 draws one problem, not {len(one)}; see attention_patterns.")
    rotations = Problems.of([one.with_digit(digit) for digit in DIGITS])
    free = None
    if isinstance(problem, Twins) and lines == problem.line:
        free = figure_2(model, problem.free[0], line=int(lines[0])).logit_difference
    fields = _attend(model, Pairs(rotations, rotations, lines.repeat(len(DIGITS))), role)
    return RotatedAttention(**fields, without_blocker=free)


def _with_lines(problems: AnyProblems | Twins, line: Line | None) -> tuple[Problems, roles.Lines]:
    if isinstance(problems, Twins):
        line = problems.line if line is None else line
        problems = problems.blocked
    batch = Problems.of(problems)
    return batch, roles.lines_of(batch, 1 if line is None else line)


def _key_roles(pairs: Pairs) -> tuple[Int[np.ndarray, "n key"], list[str]]:
    """Roles for every token, with the line under study told apart from the other lines."""
    problems, lines = pairs._sides[0]
    form = problems.format
    text = list(form.roles)
    in_line = LINE_ROLES if form.lines and not pairs.differ_next else ()
    if not pairs.differ_next:
        text = [
            roles.OTHER_LINES if "." in role else roles.PADS if word == "<PAD>" else role
            for role, word in form.slots
        ]
    names = list(dict.fromkeys([*CELL_ROLES, *text, *in_line]))
    words = np.tile([names.index(role) for role in text], (len(problems), 1))
    codes = np.concatenate([roles.cell_roles(problems, lines), words], axis=1)
    for role in in_line:
        codes[np.arange(len(lines)), roles.text_positions(form, lines, role)] = names.index(role)
    return codes, names


def _attend(
    model: HookedSudokuTransformer,
    given: Pairs,
    role: str | None,
    to: str | Sequence[str] | None = None,
) -> dict[str, Any]:
    check_model(model)
    # Nothing is patched, so the recipients alone give the tokens their roles.
    given = given._with_sides(given._sides[:1])
    form = given._sides[0][0].format
    role = role or ("readout" if given.differ_next else roles.readout_role(form))
    targets = [] if to is None else listed(to)
    if to is not None and not (targets and len(set(map(str, targets))) == len(targets)):
        raise InputError(f"to needs at least one role, each with a name of its own; got {targets}.")
    for each in (role, *targets):
        check_type("a role", each, str, 'It is a name such as "readout", or a Role.')
        given.check_role(each, needs_donor=False)
    mask = given.tokens_with(role)
    present = np.asarray(mask.any(axis=1))
    mask = mask[present]
    pairs = given[present]
    hooks = [hook_name("pattern", layer) for layer in range(model.cfg.n_layers)]

    def attend() -> list[np.ndarray]:
        kept: list[np.ndarray] = []

        def work(run: Run, at: slice) -> list[Tensor]:
            patterns = [run.cache[hook].float() for hook in hooks]
            first = torch.stack([each[: KEPT_PATTERNS - len(kept)] for each in patterns], dim=1)
            kept.extend(first.half().cpu().numpy())
            even = (mask[at] / mask[at].sum(axis=1, keepdims=True)).astype(np.float32)
            shares = send(even, model.device)[:, None, None]
            weights = torch.stack([(shares @ each)[:, :, 0] for each in patterns], dim=1)
            return [weights, default_metric(run.logits, run.pairs)[:, 0]]

        return [*map(as_numpy, in_runs(model, pairs, work, hooks, whole=True)), np.stack(kept)]

    weights, differences, patterns = once(model, pairs, ("attention", role), attend)
    key_roles, names = _key_roles(pairs)
    return {
        "role": role,
        "weights": weights,
        "tokens": pairs.tokens(),
        "key_roles": key_roles,
        "role_names": names,
        "digits": pairs._sides[0][0].digits,
        "logit_difference": differences,
        "truth": np.ones(len(pairs), dtype=bool) if pairs.differ_next else pairs.answers,
        "held_out_digits": held_out_digits(model),
        "patterns": patterns,
        "has_role": present,
        "to": targets or None,
        "to_tokens": np.stack(list(map(pairs.tokens_with, targets)), axis=-1) if targets else None,
    }


def plot_attention(
    result: AttentionResult, layer: int | None, head: int | None, ax: Axes | None = None
) -> Figure:
    n, n_layers, n_heads, _ = result.weights.shape
    layers = list(range(n_layers)) if layer is None else [layer]
    heads = list(range(n_heads)) if head is None else [check_int("head", head, 0, n_heads - 1)]
    return (_one if n == 1 and not result.to else _many)(result, layers, heads, ax)


def _one(
    result: AttentionResult, layers: list[int], heads: list[int], ax: Axes | None = None
) -> Figure:
    figure = style.new_figure(max(4.6, 2.1 * len(heads) + 0.9), 2.2 * len(layers) + 0.9, ax)
    grid = figure.subplots(len(layers), len(heads), squeeze=False)
    for row, layer in zip(grid, layers, strict=True):
        for axes, head in zip(row, heads, strict=True):
            shade = result.on_cells(layer, head)[0]
            image = draw_board(
                axes, result.tokens[0, :N_CELLS], shade, result.key_roles[0, :N_CELLS]
            )
            axes.set_title(f"L{layer}H{head}: {shade.sum():.0%} on cells", size=9)
    figure.colorbar(image, ax=grid, shrink=min(0.8, 1.2 / len(layers)), label="attention")
    figure.suptitle(f"Attention from {result.role}, digit {result.digits[0]}", size=11)
    add_legend(figure)
    return style.whole(figure)


def _many(
    result: AttentionResult, layers: list[int], heads: list[int], ax: Axes | None = None
) -> Figure:
    means = (
        result.by_role().mean(axis=-1)[np.ix_(layers, heads)].reshape(len(layers) * len(heads), -1)
    )
    seen = np.flatnonzero(means.max(axis=0) > 0)
    labels = [f"L{layer}H{head}" for layer in layers for head in heads]
    figure = style.new_figure(10.5, max(3.4, 1.8 + 0.2 * len(labels)), ax)
    table, board = figure.subplots(1, 2, width_ratios=[2.6, 1])
    names = [result.attended_roles[index] for index in seen]
    image = style.heat_map(table, means[:, seen], labels, names, cmap=style.AMOUNT, vmin=0, vmax=1)
    table.set_title(
        f"Mean attention from {result.role}, over {len(result.weights)} problems", size=10
    )
    figure.colorbar(image, ax=table, pad=0.01, label="attention")

    shown = layers[0] if len(layers) == 1 else result.blocker_layer
    head = heads[0] if len(heads) == 1 else None
    queried = (result.key_roles[:, :N_CELLS] == _QUERIED).argmax(axis=1)
    shade = np.take_along_axis(result.on_cells(shown, head), _to_corner(queried), axis=1).mean(
        axis=0
    )
    roles = np.where(np.arange(N_CELLS) == 0, _QUERIED, len(CELL_ROLES))
    image = draw_board(board, np.zeros(N_CELLS, int), shade, roles, top=max(shade.max(), 0.1))
    who = f"Layer {shown}, maximum over heads" if head is None else f"L{shown}H{head}"
    board.set_title(f"{who},\nqueried cell moved to the corner", size=9)
    figure.colorbar(image, ax=board, shrink=0.6, label="attention")
    return style.whole(figure)


def _to_corner(cells: Int[np.ndarray, "n"]) -> Int[np.ndarray, "n 36"]:
    """For each cell, an order of the board that puts it first and keeps every house together."""

    def lines(first: np.ndarray, group: int) -> np.ndarray:
        block, within = np.divmod(np.arange(SIZE), group)
        return (block + first[:, None] // group) * group % SIZE + (within + first[:, None]) % group

    rows = lines(ROW_OF[cells], BOX_ROWS)
    columns = lines(COLUMN_OF[cells], BOX_COLUMNS)
    return (rows[:, :, None] * SIZE + columns[:, None, :]).reshape(-1, N_CELLS)


def plot_rotations(
    result: RotatedAttention, layer: int, head: int | None, ax: Axes | None = None
) -> Figure:
    figure = style.new_figure(12, 3.3, ax)
    grid = figure.subplots(1, len(result.digits))
    shades = result.on_cells(layer, head)
    for index, axes in enumerate(grid):
        digit = int(result.digits[index])
        top = max(0.25, shades.max())
        image = draw_board(
            axes,
            result.tokens[index, :N_CELLS],
            shades[index],
            result.key_roles[index, :N_CELLS],
            top,
        )
        held_out = digit in result.held_out_digits
        weight = "bold" if held_out else "normal"
        axes.set_title(f"digit {digit}{', held out' * held_out}", size=10, weight=weight)
        answers = [("says", result.logit_difference[index], result.truth[index])]
        if result.without_blocker is not None:
            answers.append(("blocker replaced:", result.without_blocker[index], True))
        for row, (label, difference, truth) in enumerate(answers):
            right = (difference < 0) == truth
            text = f"{label} {'yes' if difference < 0 else 'no'} {'✓' if right else '✗'}"
            colour = style.INK if right else style.WRONG
            axes.annotate(
                text,
                (0.5, 0),
                (0, -24 - 13 * row),
                "axes fraction",
                "offset points",
                ha="center",
                color=colour,
                size=9.5,
            )
    figure.colorbar(image, ax=grid, shrink=0.7, pad=0.01, label="attention")
    who = f"layer {layer}, maximum over heads" if head is None else f"L{layer}H{head}"
    title = f"Attention from {result.role} to the cells ({who})"
    figure.suptitle(f"{title}. The model was fed the right text up to each yes or no.", size=11)
    add_legend(figure)
    return style.whole(figure)
