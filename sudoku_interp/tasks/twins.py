"""Twins: two problems that differ in one cell, which blocks the candidate in one of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Int

from sudoku_interp.errors import InputError, check_int, check_type
from sudoku_interp.sudoku import rules
from sudoku_interp.sudoku.geometry import HOUSE_OF, HOUSES
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.sudoku.puzzles import Puzzles, puzzle_ids, stack_grids
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import N_LINES, Layout
from sudoku_interp.tasks.generate import (
    MOST_PROBLEMS,
    Seed,
    choose,
    every_hidden_single,
    hidden_singles,
    make_rng,
)
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.roles import Lines, queried_cells
from sudoku_interp.tasks.splits import Scope

_PROBLEMS_A_TWIN = 16


class NoTwinsError(InputError):
    """The given grids or twins cannot supply what a probe needs."""


@dataclass(frozen=True, eq=False, repr=False)
class Twins:
    """At `line`, `blocked` has one blocker and says no; `free` has another digit there: yes.

    Earlier lines have equal answers, so the two texts agree up to the read-out.
    """

    blocked: Problems
    free: Problems
    line: Lines
    #: Alterations dropped in making these, for want of a legal digit or equal earlier answers.
    dropped: int = 0

    def __len__(self) -> int:
        return len(self.line)

    def __getitem__(self, index: int | slice | np.ndarray) -> Twins:
        at = np.atleast_1d(np.arange(len(self))[index])
        return Twins(self.blocked[at], self.free[at], self.line[at], self.dropped)

    def __repr__(self) -> str:
        return f"<{len(self)} twins in {self.blocked.format}; {self.dropped} alterations dropped>"

    @property
    def puzzles(self) -> Puzzles:
        return puzzle_ids(self.blocked.grids)

    @property
    def order(self) -> Int[np.ndarray, "n"]:
        """An order of the twins that depends on their content alone, for a method that draws."""
        return Pairs(self.free, self.blocked, self.line).order

    @property
    def blocking_house(self) -> np.ndarray:
        """The house that each blocker shares with its queried cell: "row", "column" or "box".

        A blocker that shares both a line and the box counts for the line.
        """
        queried = queried_cells(self.blocked, self.line)
        blocker = rules.blockers(self.blocked.grids, queried, self.blocked.digits).argmax(axis=1)
        return np.array(HOUSES)[(HOUSE_OF[:, queried] == HOUSE_OF[:, blocker]).argmax(axis=0)]

    def with_digit(self, digit: int) -> Twins:
        """The rotation of each pair whose candidate is `digit`."""
        return replace(
            self, blocked=self.blocked.with_digit(digit), free=self.free.with_digit(digit)
        )

    def as_naked_singles(self, layout: Layout = "unpadded", lines: int = N_LINES) -> Twins:
        """Naked Singles on the same grids, digits and cells. The queried cell is always kept."""
        check_int("lines", lines, 1, self.blocked.cells.shape[1])
        first = np.maximum(self.line - lines, 0)
        cells = np.take_along_axis(self.blocked.cells, first[:, None] + np.arange(lines), axis=1)
        blocked, free = (
            replace(side, cells=cells).as_naked_singles(layout)
            for side in (self.blocked, self.free)
        )
        return Twins(blocked, free, self.line - first, self.dropped)


def check_twins(twins: Twins) -> Twins:
    check_type("twins", twins, Twins, "make_twins(n) makes them.")
    if not len(twins):
        raise InputError("no twins were given.")
    return twins


def make_twins(
    n: int,
    scope: Scope | None = None,
    *,
    line: int | None = 1,
    puzzles: Sequence[Grid] | None = None,
    seed: Seed = 0,
) -> Twins:
    """Return `n` Hidden Single twins on fresh test grids, or up to `n` from `puzzles`.

    `line=None` spreads them over all five lines.
    """
    n, rng = check_int("the number of twins", n, 1), make_rng(seed)
    if puzzles is None and n > MOST_PROBLEMS // _PROBLEMS_A_TWIN:
        raise InputError(
            f"{n:,} twins need {_PROBLEMS_A_TWIN * n:,} problems; the limit is {MOST_PROBLEMS:,}."
        )
    if line is not None:
        check_int("line", line, 1, N_LINES)
    if puzzles is not None:
        grids = stack_grids(puzzles)
        base = every_hidden_single(grids[rng.permutation(len(grids))[: 4 * n + 64]])
        base = base[(scope or Scope()).contains(base)]
        twins = _spread(_alter(base, line, rng), rng)
        if not len(twins):
            raise NoTwinsError("these grids hold no line whose empty cell has exactly one blocker.")
        return twins[:n]
    size = _PROBLEMS_A_TWIN * n + 64
    while True:
        twins = _alter(hidden_singles(size, scope, seed=rng), line, rng)
        spread = _spread(twins, rng)
        if len(np.unique(spread.puzzles)) >= n:
            return spread[:n]
        size *= 2


def _alter(base: Problems, line: int | None, rng: np.random.Generator) -> Twins:
    lines = np.full(len(base), line) if line else rng.integers(1, N_LINES + 1, len(base))
    queried = queried_cells(base, lines)
    blocking = rules.blockers(base.grids, queried, base.digits)
    usable = (blocking.sum(axis=1) == 1) & base.empty[np.arange(len(base)), lines - 1]
    base, lines, blocker = base[usable], lines[usable], blocking[usable].argmax(axis=1)

    each = np.arange(len(base))
    legal = rules.unblocked(base.grids)[each, blocker]
    legal[each, base.digits - 1] = False
    grids: Int[np.ndarray, "n 36"] = base.grids.copy()
    grids[each, blocker] = choose(legal, rng) + 1
    free = replace(base, grids=grids)
    earlier = np.arange(1, N_LINES + 1) < lines[:, None]
    valid = legal.any(axis=1) & ~((free.line_answers != base.line_answers) & earlier).any(axis=1)
    return Twins(base[valid], free[valid], lines[valid], int((~valid).sum()))


def _spread(twins: Twins, rng: np.random.Generator) -> Twins:
    """Shuffle, so that no puzzle comes up again until every other has."""
    twins = twins[rng.permutation(len(twins))]
    seen: dict[int, int] = {}
    turn = []
    for puzzle in twins.puzzles.tolist():
        seen[puzzle] = seen.get(puzzle, 0) + 1
        turn.append(seen[puzzle])
    return twins[np.argsort(turn, kind="stable")]
