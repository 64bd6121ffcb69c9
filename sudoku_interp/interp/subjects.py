"""What an instrument measures on: problems at a line, or twins."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from sudoku_interp.errors import InputError
from sudoku_interp.interp import roles
from sudoku_interp.interp.roles import Line, Lines
from sudoku_interp.interp.statistics import Puzzles, puzzle_ids
from sudoku_interp.interp.twins import Twins
from sudoku_interp.model.hooked import AnyProblems
from sudoku_interp.tasks.batch import Problems


@dataclass(frozen=True)
class Subjects:
    """Twins become their blocked problems, followed by their free ones."""

    problems: Problems
    lines: Lines
    are_twins: bool

    @classmethod
    def of(cls, given: AnyProblems | Twins, line: Line | None = None) -> Self:
        if isinstance(given, Twins):
            if line is not None:
                raise InputError("twins have their own lines, so give no line.")
            subjects = cls(Problems.of([given.blocked, given.free]), np.tile(given.line, 2), True)
        else:
            problems = Problems.of(given)
            subjects = cls(problems, roles.lines_of(problems, 1 if line is None else line), False)
        if not len(subjects.problems):
            raise InputError("no problems were given.")
        return subjects

    def positions(self, role: str | None = None) -> Int[np.ndarray, "n"]:
        """Where the one token of a role stands; by default the read-out."""
        form = self.problems.format
        if role == "queried_cell":
            return roles.queried_cells(self.problems, self.lines)
        return roles.text_positions(form, self.lines, role or roles.readout_role(form))

    @property
    def metric(self) -> str:
        return "twin difference" if self.are_twins else "logit difference"

    def paired(self, values: Float[np.ndarray, "*lead n"]) -> Float[np.ndarray, "*lead m"]:
        """For twins, blocked minus free."""
        return np.subtract(*np.split(values, 2, axis=-1)) if self.are_twins else values

    @property
    def puzzles(self) -> Puzzles:
        ids = puzzle_ids(self.problems.grids)
        return ids[: len(ids) // 2] if self.are_twins else ids
