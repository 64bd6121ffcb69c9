"""The puzzles on which components are chosen, and the fresh ones on which they are confirmed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sudoku_interp.engine.statistics import MIN_PUZZLES
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.sudoku.puzzles import puzzle_ids, stack_grids
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.generate import every_hidden_single, hidden_singles, make_rng
from sudoku_interp.tasks.scored_sets import balanced
from sudoku_interp.tasks.splits import Scope
from sudoku_interp.tasks.twins import NoTwinsError, Twins, make_twins


@dataclass(frozen=True)
class Source:
    seed: tuple[int, ...]
    #: None for generated test grids.
    puzzles: list[Grid] | None = None

    def twins(self, n: int, scope: Scope | None, line: int | None) -> Twins:
        twins = make_twins(n, scope, line=line, puzzles=self.puzzles, seed=(*self.seed, line or 0))
        if len(twins) < 2:
            raise NoTwinsError("these grids hold fewer than two twins.")
        return twins

    def problems(self, n: int, scope: Scope | None, steps: bool) -> Problems:
        if self.puzzles is None:
            return hidden_singles(n, scope, seed=self.seed, steps=steps)
        rng, grids = make_rng(self.seed), stack_grids(self.puzzles)
        every = every_hidden_single(grids[rng.permutation(len(grids))[: 4 * n]], steps=steps)
        return balanced(every[(scope or Scope()).contains(every)], n, rng)


@dataclass(frozen=True)
class Sources:
    choose: Source
    confirm: Source
    #: Whether the user gave too few puzzles for an interval to say anything of others.
    are_few: bool = False


def make_sources(puzzles: Sequence[Grid] | None, seed: int) -> Sources:
    """Halve a user's puzzles. If they are too few, they all confirm, and generated ones choose."""
    first = Source((seed, 10))
    second = Source((seed, 11))
    if puzzles is None:
        return Sources(first, second)
    array = stack_grids(puzzles)
    grids = [Grid(grid) for grid in array]
    ids = puzzle_ids(array)
    count = int(ids.max()) + 1
    if count < 4 * MIN_PUZZLES:
        return Sources(first, Source(second.seed, grids), are_few=count < MIN_PUZZLES)
    side = make_rng(seed).permutation(count)[ids] % 2
    halves = [[grids[i] for i in np.flatnonzero(side == half)] for half in (0, 1)]
    return Sources(Source(first.seed, halves[0]), Source(second.seed, halves[1]))
