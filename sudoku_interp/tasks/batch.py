"""Many problems of one format as arrays, with the solver's labels, and one problem of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.errors import InputError, check_int
from sudoku_interp.sudoku.geometry import (
    COLUMN_OF,
    HOUSEMATES,
    HOUSES,
    N_CELLS,
    ROW_OF,
    SIZE,
    Grids,
)
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.sudoku.symmetry import rotate_digits
from sudoku_interp.tasks.derived import derived
from sudoku_interp.tasks.formats import Format, Layout, naked_single_format
from sudoku_interp.tasks.vocabulary import NO, NUMERAL, YES, text_lines, to_words, word_id

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ARRAYS = ("grids", "digits", "cells", "goals", "houses")


@dataclass(frozen=True, eq=False, repr=False)
class Problems:
    """Problems of one format. An index gives one problem; a slice or mask gives `Problems`.

    Labels are always computed from the grids, so an altered batch is labelled afresh.
    """

    format: Format
    grids: Grids
    digits: Int[np.ndarray, "n"]
    #: The cells asked about. A direct Hidden Single has its five, though its text omits them.
    cells: Int[np.ndarray, "n cell"]
    #: Goal cells and indices into `HOUSES`; -1 in a Naked Single.
    goals: Int[np.ndarray, "n"]
    houses: Int[np.ndarray, "n"]

    @classmethod
    def about_goals(
        cls, format: Format, grids: Grids, digits: np.ndarray, goals: np.ndarray, houses: np.ndarray
    ) -> Problems:
        return cls(format, grids, digits, HOUSEMATES[houses, goals], goals, houses)

    @classmethod
    def about_cells(
        cls, layout: Layout, grids: Grids, digits: np.ndarray, cells: np.ndarray
    ) -> Problems:
        none = np.full(len(grids), -1)
        return cls(naked_single_format(cells.shape[1], layout), grids, digits, cells, none, none)

    @classmethod
    def of(cls, problems: Problem | Problems | Sequence[Problem | Problems]) -> Problems:
        """Gather problems, or batches of them, into one batch. They must share a format."""
        parts = batches(problems)
        if not parts:
            raise InputError("no problems were given.")
        if len(parts) == 1:
            return parts[0]
        if len(formats := {part.format for part in parts}) > 1:
            raise InputError(f"these problems must share one format, but have {formats}.")
        arrays = [np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS]
        return cls(parts[0].format, *arrays)

    def _arrays(self) -> list[np.ndarray]:
        return [getattr(self, name) for name in _ARRAYS]

    def __len__(self) -> int:
        return len(self.grids)

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice | np.ndarray | list[int]) -> Problems: ...
    def __getitem__(self, index: Any) -> Problem | Problems:
        if isinstance(index, int | np.integer):
            return self.format.rules.problem(self, int(index))
        return Problems(self.format, *(array[index] for array in self._arrays()))

    def __iter__(self) -> Iterator[Problem]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<{len(self)} problems in {self.format}>"

    @derived
    def empty(self) -> Bool[np.ndarray, "n cell"]:
        return np.take_along_axis(self.grids, self.cells, axis=1) == 0

    @derived
    def line_answers(self) -> Bool[np.ndarray, "n cell"]:
        return self._checked(self.format.rules.line_answers(self), "line_answers", self.cells.shape)

    @derived
    def answers(self) -> Bool[np.ndarray, "n"]:
        """The last yes or no of each text."""
        return self._checked(self.format.rules.answers(self), "answers", (len(self),))

    def _checked(self, answers: Any, method: str, shape: tuple[int, ...]) -> np.ndarray:
        found = np.asarray(answers)
        if found.shape != shape or found.dtype != bool:
            raise InputError(
                f"{method} of the task {self.format.task!r} must return bools of shape {shape}, "
                f"not {found.dtype} of shape {found.shape}."
            )
        return found

    @derived
    def text(self) -> Int[np.ndarray, "n text"]:
        """The ids of each full correct sequence. A task's new words follow the built-in ones."""
        form = self.format
        text = np.tile(form.template(form.rules.new_words), (len(self), 1))
        text[:, form.position("candidate")] = NUMERAL + self.digits
        if form.lines:
            text[:, form.line_positions("row")] = NUMERAL + 1 + ROW_OF[self.cells]
            text[:, form.line_positions("readout")] = NUMERAL + 1 + COLUMN_OF[self.cells]
            text[:, form.line_positions("answer")] = np.where(self.line_answers, YES, NO)
        if form.rules.has_goal:
            text[:, form.position("goal_row")] = NUMERAL + 1 + ROW_OF[self.goals]
            text[:, form.position("goal_column")] = NUMERAL + 1 + COLUMN_OF[self.goals]
            text[:, form.position("house")] = np.array([word_id(h) for h in HOUSES])[self.houses]
            text[:, form.position("solution")] = np.where(self.answers, YES, NO)
        return text

    @property
    def tokens(self) -> Int[np.ndarray, "n pos"]:
        return np.concatenate([self.grids, self.text], axis=1, dtype=np.int64)

    def tokens_for(self, new_words: Sequence[str]) -> Int[np.ndarray, "n pos"]:
        """Return `tokens` as a model with these new words numbers them."""
        tokens, template = self.tokens, self.format.template(new_words)
        tokens[:, N_CELLS + np.flatnonzero(template >= 0)] = template[template >= 0]
        return tokens

    def rotate(self, by: int | Int[np.ndarray, "n"] = 1) -> Problems:
        """Add `by` to every digit of grid and prompt, wrapping 6 round to 1. No answer changes."""
        grids = rotate_digits(self.grids, np.reshape(by, (-1, 1)))
        return replace(self, grids=grids, digits=rotate_digits(self.digits, by))

    def with_digit(self, digit: int) -> Problems:
        """The rotation of each problem whose candidate is `digit`."""
        return self.rotate(check_int("digit", digit, 1, SIZE) - self.digits)

    def as_naked_singles(self, layout: Layout = "unpadded") -> Problems:
        """Naked Singles on the same grids, digits and cells."""
        return Problems.about_cells(layout, self.grids, self.digits, self.cells)


class Problem:
    """One problem of any task."""

    grid: Grid
    digit: int

    def _as_batch(self) -> Problems:
        raise NotImplementedError

    def _settle(self, **fields: object) -> None:
        grid = self.grid if isinstance(self.grid, Grid) else Grid(self.grid)
        digit = check_int("digit", self.digit, 1, SIZE)
        for name, value in {"grid": grid, "digit": digit, **fields}.items():
            object.__setattr__(self, name, value)

    @cached_property
    def batch(self) -> Problems:
        return self._as_batch()

    @property
    def text(self) -> str:
        """The full correct sequence, words joined by spaces."""
        return " ".join(to_words(self.batch.text[0], self.batch.format.rules.new_words))

    @property
    def answer(self) -> bool:
        """The last yes or no."""
        return bool(self.batch.answers[0])

    @property
    def roles(self) -> tuple[str, ...]:
        """The role of each word of `text`."""
        return self.batch.format.roles

    def rotate(self, by: int = 1) -> Self:
        """The same problem with `by` added to every digit, wrapping 6 round to 1."""
        digit = (self.digit - 1 + by) % SIZE + 1
        return replace(self, grid=self.grid.rotate(by), digit=digit)  # type: ignore[type-var]

    def plot(self, reply: str | None = None, *, ax: Axes | None = None) -> Figure:
        """Draw the board beside the solver's text, or beside a reply with its mistakes flagged."""
        from sudoku_interp.plotting.board import plot_problem

        asked = self.digit, self.batch.cells[0], self.batch.goals[0]
        return plot_problem(
            self.grid.array, *asked, text_lines(reply or self.text), text_lines(self.text), ax
        )

    def _repr_html_(self) -> str:
        from sudoku_interp.plotting.style import figure_html

        return figure_html(self.plot(), self.text)


AnyProblems = Problem | Problems | Sequence[Problem]


def batches(problems: Problem | Problems | Sequence[Problem | Problems]) -> list[Problems]:
    """One batch for each item given."""
    items = problems if isinstance(problems, list | tuple) else [problems]
    found: list[Any] = [getattr(item, "batch", item) for item in items]
    for item in found:
        if not isinstance(item, Problems):
            raise InputError(
                f"expected a HiddenSingle, FullHouse or NakedSingle, not a {type(item).__name__}."
            )
    return found
