"""The algorithm as eight variables: five to judge a cell, and three to list the next one."""

import numpy as np
from jaxtyping import Bool, Int

import sudoku_interp as si

Numbers = Int[np.ndarray, "n"]
Truths = Bool[np.ndarray, "n"]
ROW, COLUMN = np.divmod(np.arange(36), 6)
BOX = ROW // 2 * 2 + COLUMN // 3
#: Whether two different cells share a row, a column or a box.
PEERS = np.any([each[:, None] == each for each in (ROW, COLUMN, BOX)], axis=0)
np.fill_diagonal(PEERS, False)
#: The values of `Problems.houses`.
IN_ROW, IN_COLUMN, IN_BOX = range(3)


def _cells(problems: si.Problems, lines: Numbers) -> Numbers:
    return problems.cells[np.arange(len(lines)), lines - 1]


def _filled(problems: si.Problems, row: Numbers, column: Numbers) -> Truths:
    return problems.grids[np.arange(len(row)), 6 * row + column] > 0


def _taken(problems: si.Problems, row: Numbers, column: Numbers) -> Bool[np.ndarray, "n 6"]:
    """Return which digits the cell's row, column or box holds."""
    holds = problems.grids[..., None] == np.arange(1, 7)
    return (PEERS[6 * row + column][..., None] & holds).any(axis=1)


def _can_contain(digit: Numbers, filled: Truths, taken: Bool[np.ndarray, "n 6"]) -> Truths:
    return ~filled & ~taken[np.arange(len(digit)), digit - 1]


JUDGE = si.CausalModel(
    digit=lambda problems: problems.digits,
    row=lambda problems, lines: ROW[_cells(problems, lines)],
    column=lambda problems, lines: COLUMN[_cells(problems, lines)],
    filled=_filled,
    taken=_taken,
    answer=_can_contain,
)
#: The digit and the taken digits matter only at an empty cell.
JUDGE_EMPTY = JUDGE.where(lambda filled: ~filled)


def listing(coordinate: Int[np.ndarray, "36"], counts_in: int) -> si.CausalModel:
    """Return the rule for the next cell's row or column number, from line 2 of a row or a column.

    Along the house, line n has the number n, or n + 1 once the goal is reached. Across it, every
    line has the goal's number.
    """

    def number(
        problems: si.Problems, lines: Numbers, house: Numbers, at_goal: Truths, skipped: Truths
    ) -> Numbers:
        across = coordinate[problems.goals] + 1
        return np.where(house == counts_in, lines + (at_goal | skipped), across)

    return si.CausalModel(
        house=lambda problems: problems.houses,
        at_goal=lambda problems, lines: coordinate[problems.goals] + 1 == lines,
        skipped=lambda problems, lines: coordinate[_cells(problems, lines - 1)] + 1 == lines,
        number=number,
    ).where(lambda house: house != IN_BOX)
