"""Pairs for interchange interventions, labelled by the solver."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.errors import InputError, check_choice
from sudoku_interp.sudoku import rules
from sudoku_interp.sudoku.geometry import COLUMN_OF, ROW_OF, SIZE
from sudoku_interp.sudoku.puzzles import puzzle_keys
from sudoku_interp.tasks.batch import AnyProblems, Problems
from sudoku_interp.tasks.formats import HIDDEN_SINGLE
from sudoku_interp.tasks.generate import Seed, how_many, make_rng
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.roles import lines_of, queried_cells

Variable = Literal["candidate", "row", "column", "blocked"]
#: How many random pairs are drawn for each one that is wanted, to find every kind among them.
_DRAWS = 200
#: The most that are drawn at once.
_ROUND = 1_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Counterfactuals:
    """Pairs, with what each recipient would answer if it had its donor's value of a variable."""

    variable: Variable
    pairs: Pairs
    #: The donor's value: a digit, a row or a column from 1 to 6, or 0 or 1 for "blocked".
    values: Int[np.ndarray, "n"]
    #: Whether the answer is yes with the donor's value, and whether it is with the recipient's own.
    answers: Bool[np.ndarray, "n"]
    own_answers: Bool[np.ndarray, "n"]

    def __len__(self) -> int:
        return len(self.pairs)

    def __repr__(self) -> str:
        return f"<counterfactuals for {self.variable}: {repr(self.pairs)[1:]}"


def make_counterfactuals(
    variable: Variable,
    problems: AnyProblems,
    n: int = 512,
    *,
    donors: AnyProblems | None = None,
    line: int = 1,
    seed: Seed = 0,
) -> Counterfactuals:
    """Return `n` pairs in which one of `problems` takes a variable's value from a donor.

    The variable is the "candidate" digit, the queried cell's "row" or "column", or whether that
    cell is "blocked". Donors come from `donors`, or else from `problems`, and are on other puzzles.
    Every cell in question is empty. The new answer is independent of the recipient's own, so doing
    nothing scores 50%. Except for "blocked", it is independent of the donor's answer as well, so
    copying that answer scores 50% too.
    """
    check_choice("variable", variable, get_args(Variable))
    n = how_many(n)
    rng = make_rng(seed)
    sides = [Problems.of(problems), Problems.of(problems if donors is None else donors)]
    for side in sides:
        if side.format.rules.question != HIDDEN_SINGLE.rules.question or not side.format.lines:
            raise InputError("counterfactuals need Hidden or Naked Singles that have lines.")
        if not len(side):
            raise InputError("no problems were given.")
    # A kind is a combination of answers, and the result has equally many pairs of each.
    n_kinds, draws = 4 if variable == "blocked" else 8, _DRAWS * (n + 8)
    wanted, found = -(-n // n_kinds), [np.empty((0, 5), dtype=int)] * n_kinds
    for done in range(0, draws, _ROUND):
        rows, kinds = _draw(variable, sides, line, min(_ROUND, draws - done), rng)
        found = [
            np.concatenate([known, rows[kinds == k]])[:wanted] for k, known in enumerate(found)
        ]
        if not all(map(len, found)):
            raise InputError(
                f"these problems are too few or too alike to balance the answers for {variable!r}. "
                "They need several values of it, and both answers at empty cells."
            )
        if min(map(len, found)) == wanted:
            break
    in_turns = np.stack([np.resize(rows, (wanted, 5)) for rows in found], axis=1)
    own, theirs, values, answers, own_answers = in_turns.reshape(-1, 5)[:n].T
    pairs = Pairs(sides[1][theirs], sides[0][own], line)
    return Counterfactuals(variable, pairs, values.copy(), answers > 0, own_answers > 0)


def _draw(
    variable: Variable, sides: list[Problems], line: int, size: int, rng: np.random.Generator
) -> tuple[Int[np.ndarray, "usable 5"], Int[np.ndarray, "usable"]]:
    """Return usable random pairs, and the kind of each.

    A row holds the recipient, the donor, the donor's value, the new answer and the old one.
    """
    own, theirs = (rng.integers(len(side), size=size) for side in sides)
    own_cells, their_cells = (queried_cells(side, lines_of(side, line)) for side in sides)
    own_cells, their_cells = own_cells[own], their_cells[theirs]
    own_answers, their_answers = (
        side.line_answers[at, line - 1] for side, at in zip(sides, (own, theirs), strict=True)
    )
    values = {
        "candidate": sides[1].digits[theirs],
        "row": ROW_OF[their_cells] + 1,
        "column": COLUMN_OF[their_cells] + 1,
        "blocked": ~their_answers,
    }
    digits = values["candidate"] if variable == "candidate" else sides[0].digits[own]
    rows = ROW_OF[their_cells if variable == "row" else own_cells]
    cells = SIZE * rows + COLUMN_OF[their_cells if variable == "column" else own_cells]
    answers = rules.candidates(sides[0].grids)[own, cells, digits - 1]
    answers = their_answers if variable == "blocked" else answers

    usable = puzzle_keys(sides[0].grids)[own] != puzzle_keys(sides[1].grids)[theirs]
    usable &= sides[0].empty[own, line - 1] & sides[1].empty[theirs, line - 1]
    usable &= sides[0].grids[own, cells] == 0
    kinds = answers + 2 * own_answers + 4 * their_answers * (variable != "blocked")
    drawn = np.column_stack([own, theirs, values[variable], answers, own_answers])
    return drawn[usable], kinds[usable]
