"""One problem at a time, as a person states it: rows, columns and digits count from 1."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from sudoku_interp.errors import InputError, check_choice, check_int
from sudoku_interp.sudoku import rules
from sudoku_interp.sudoku.geometry import (
    HOUSEMATES,
    HOUSES,
    SIZE,
    Cell,
    House,
    cell_at,
    cell_index,
    cell_name,
)
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.tasks import formats
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import Format, Layout
from sudoku_interp.tasks.vocabulary import to_words

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Problem:
    """What the three tasks share."""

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
        return " ".join(to_words(self.batch.text[0]))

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

    def plot(self) -> Figure:
        from sudoku_interp.views.board import plot_problem

        return plot_problem(self)

    def _repr_html_(self) -> str:
        from sudoku_interp.views.style import figure_html

        return figure_html(self.plot(), self.text)


@dataclass(frozen=True)
class _GoalProblem(Problem):
    grid: Grid
    cell: Cell
    digit: int
    house: House

    def __post_init__(self) -> None:
        check_choice("house", self.house, HOUSES)
        self._settle(cell=cell_at(cell_index(self.cell)))
        if held := self.grid[self.cell]:
            raise InputError(
                f"the goal cell must be empty, but {cell_name(cell_index(self.cell))} holds {held}."
            )

    def _in_format(self, form: Format) -> Problems:
        fields = [self.digit, cell_index(self.cell), HOUSES.index(self.house)]
        return Problems.about_goals(form, self.grid.array[None], *np.array(fields)[:, None])


@dataclass(frozen=True)
class HiddenSingle(_GoalProblem):
    """Is `cell` the only place for `digit` in its `house`? `steps=False` omits the five lines."""

    steps: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        goal, one = cell_index(self.cell), self.batch
        blocking = np.flatnonzero(rules.blockers(one.grids, one.goals, one.digits)[0])
        if len(blocking):
            in_house = np.intersect1d(blocking, HOUSEMATES[one.houses[0], goal])
            where = f"its {self.house} already has one" if len(in_house) else "it sees the one"
            allowed = ", ".join(map(str, self.grid.candidates(self.cell))) or "no digit"
            raise InputError(
                f"the goal cell, {cell_name(goal)}, cannot take a {self.digit}: {where} at "
                f"{cell_name([*in_house, *blocking][0])}. It can take {allowed}."
            )

    def _as_batch(self) -> Problems:
        return self._in_format(
            formats.HIDDEN_SINGLE if self.steps else formats.DIRECT_HIDDEN_SINGLE
        )


@dataclass(frozen=True)
class FullHouse(_GoalProblem):
    """Are the other five cells of the `house` filled, with `digit` the one that is missing?"""

    def _as_batch(self) -> Problems:
        return self._in_format(formats.FULL_HOUSE)


@dataclass(frozen=True)
class NakedSingle(Problem):
    """Can each of one to five `cells` contain `digit`? Padding aligns with a Hidden Single."""

    grid: Grid
    digit: int
    cells: Sequence[Cell]
    layout: Layout = "unpadded"

    def __post_init__(self) -> None:
        self._settle(cells=tuple(cell_at(cell_index(cell)) for cell in self.cells))
        formats.naked_single_format(len(self.cells), self.layout)

    def _as_batch(self) -> Problems:
        cells = np.array([[cell_index(cell) for cell in self.cells]])
        return Problems.about_cells(
            self.layout, self.grid.array[None], np.array([self.digit]), cells
        )


def problem_at(problems: Problems, index: int) -> Problem:
    form, grid, digit = problems.format, Grid(problems.grids[index]), int(problems.digits[index])
    if form.task == "naked_single":
        cells = [cell_at(cell) for cell in problems.cells[index]]
        return NakedSingle(grid, digit, cells, form.layout)
    cell, house = cell_at(problems.goals[index]), HOUSES[problems.houses[index]]
    if form.task == "full_house":
        return FullHouse(grid, cell, digit, house)
    return HiddenSingle(grid, cell, digit, house, steps=bool(form.lines))
