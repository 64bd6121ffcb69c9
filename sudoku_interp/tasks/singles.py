"""The paper's three tasks. In one problem of them, rows, columns and digits count from 1."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool

from sudoku_interp.errors import InputError, check_choice
from sudoku_interp.sudoku import rules
from sudoku_interp.sudoku.geometry import (
    HOUSEMATES,
    HOUSES,
    Cell,
    House,
    cell_at,
    cell_index,
    cell_name,
)
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.tasks import formats
from sudoku_interp.tasks.batch import Problem, Problems
from sudoku_interp.tasks.formats import Format, Layout
from sudoku_interp.tasks.task import Task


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


def _stated(problems: Problems, index: int) -> tuple[Grid, Cell, int, House]:
    grid, digit = Grid(problems.grids[index]), int(problems.digits[index])
    return grid, cell_at(problems.goals[index]), digit, HOUSES[problems.houses[index]]


class _NakedSingles(Task):
    def line_answers(self, problems: Problems) -> Bool[np.ndarray, "n cell"]:
        each = np.arange(len(problems))[:, None]
        return rules.candidates(problems.grids)[each, problems.cells, problems.digits[:, None] - 1]

    def problem(self, problems: Problems, index: int) -> Problem:
        grid, _, digit, _ = _stated(problems, index)
        cells = [cell_at(cell) for cell in problems.cells[index]]
        return NakedSingle(grid, digit, cells, problems.format.layout)


class _HiddenSingles(_NakedSingles):
    has_goal = True

    def answers(self, problems: Problems) -> Bool[np.ndarray, "n"]:
        return problems.line_answers.sum(axis=1) == 0

    def shapes(self, form: Format) -> list[Format]:
        """The prompt does not say whether to show the steps."""
        return [formats.HIDDEN_SINGLE, formats.DIRECT_HIDDEN_SINGLE]

    def problem(self, problems: Problems, index: int) -> Problem:
        return HiddenSingle(*_stated(problems, index), steps=bool(problems.format.lines))


class _FullHouses(Task):
    question, has_goal = "is_filled", True

    def line_answers(self, problems: Problems) -> Bool[np.ndarray, "n cell"]:
        return ~problems.empty

    def answers(self, problems: Problems) -> Bool[np.ndarray, "n"]:
        held = np.take_along_axis(problems.grids, problems.cells, axis=1)
        return np.asarray(((held > 0) & (held != problems.digits[:, None])).all(axis=1))

    def problem(self, problems: Problems, index: int) -> Problem:
        return FullHouse(*_stated(problems, index))


_HiddenSingles._register("hidden_single")
_FullHouses._register("full_house")
_NakedSingles._register("naked_single")
formats.TASKS.built_in.update(formats.TASKS)
