"""What a method measures on, where it needs no donor: problems at a line, or twins."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Float

from sudoku_interp.errors import InputError
from sudoku_interp.sudoku.puzzles import Puzzles
from sudoku_interp.tasks.batch import AnyProblems, Problems
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.roles import Line
from sudoku_interp.tasks.twins import Twins, check_twins


def both_twins(twins: Twins) -> Pairs:
    """Return the blocked twins and then the free ones, each with the other as its donor.

    A cell then has the same role in both, so no intervention by role gives the answer away.
    """
    sides = [check_twins(twins).blocked, twins.free]
    return Pairs(Problems.of(sides[::-1]), Problems.of(sides), np.tile(twins.line, 2))


def blocked_minus_free(values: Float[np.ndarray, "*lead both"]) -> Float[np.ndarray, "*lead n"]:
    return np.subtract(*np.split(values, 2, axis=-1))


@dataclass(frozen=True)
class Subjects:
    #: The problems are the recipients. Each is its own donor, unless it has a twin.
    pairs: Pairs
    are_twins: bool

    @classmethod
    def of(cls, given: AnyProblems | Twins | Pairs, line: Line | None = None) -> Self:
        if isinstance(given, Twins | Pairs) and line is not None:
            raise InputError("twins and pairs have their own lines, so give no line.")
        if isinstance(given, Twins | Pairs):
            return cls(given, False) if isinstance(given, Pairs) else cls(both_twins(given), True)
        if not len(problems := Problems.of(given)):
            raise InputError("no problems were given.")
        return cls(Pairs(problems, problems, 1 if line is None else line), False)

    def paired(self, values: Float[np.ndarray, "*lead n"]) -> Float[np.ndarray, "*lead m"]:
        """Return the values, or for twins those of the blocked ones minus those of the free."""
        return blocked_minus_free(values) if self.are_twins else values

    @property
    def puzzles(self) -> Puzzles:
        return self.pairs.puzzles[: len(self.pairs) // (1 + self.are_twins)]
