"""Random grids, drawn from pools that cannot overlap."""

from functools import cache
from itertools import permutations
from typing import Literal

import numpy as np
from jaxtyping import Bool

from sudoku_interp.errors import InputError, check_choice, check_float, check_int
from sudoku_interp.sudoku.geometry import (
    BOX_COLUMNS,
    BOX_ROWS,
    COLUMN_OF,
    DIGITS,
    N_CELLS,
    ROW_OF,
    SIZE,
    Grids,
)
from sudoku_interp.sudoku.symmetry import random_names, relabel

Pool = Literal["train", "validation", "test"]
POOLS: tuple[Pool, ...] = ("train", "validation", "test")
CLUES = (8, 20)
MOST_CLUMPING = 20
#: Row k marks the first k cells. NumPy shuffles numbers of a pointer's size fastest.
_FIRST_CELLS = np.tri(N_CELLS + 1, N_CELLS, -1, dtype=np.intp)
_SHUFFLED_AT_ONCE = 2048
#: NumPy multiplies floats faster than integers, and float64 holds any sum of these exactly.
_CELL_BITS = (1 << np.arange(N_CELLS)).astype(np.float64)


@cache
def solutions() -> Grids:
    """Every solved grid whose first row is 1 to 6. Renaming digits gives all the others."""
    rows = np.array(list(permutations(DIGITS)), dtype=np.int8)
    no_column_repeat = (rows[:, None] != rows[None]).all(axis=-1)
    left_digits = (1 << rows[:, :BOX_COLUMNS].astype(int)).sum(axis=1)
    no_box_repeat = (left_digits[:, None] & left_digits[None]) == 0
    chosen = np.zeros((1, 1), dtype=np.intp)
    for row in range(1, SIZE):
        fits = no_column_repeat[chosen[:, 0]]
        for earlier in range(1, row):
            fits &= no_column_repeat[chosen[:, earlier]]
        if row % BOX_ROWS:
            fits &= no_box_repeat[chosen[:, -1]]
        parent, following = np.nonzero(fits)
        chosen = np.column_stack([chosen[parent], following])
    return rows[chosen].reshape(-1, N_CELLS)


def in_pool(grids: Grids, pool: Pool) -> Bool[np.ndarray, "n"]:
    """Whether grids belong to a pool: 1/16 each for test and validation, the rest for training.

    The pool is a hash of which cells are filled, so a test grid's rotations and twins are test
    grids too.
    """
    check_choice("pool", pool, POOLS)
    key = ((grids > 0) @ _CELL_BITS).astype(np.uint64)
    for _ in range(2):
        key = (key ^ (key >> np.uint64(29))) * np.uint64(0x9E3779B97F4A7C15)
    bucket = key >> np.uint64(60)
    return {"test": bucket == 0, "validation": bucket == 1, "train": bucket > 1}[pool]


def random_grids(
    n: int,
    rng: np.random.Generator,
    pool: Pool,
    clues: tuple[int, int] = CLUES,
    clumping: float = 0,
) -> Grids:
    """Uniformly drawn solutions with a uniformly drawn number of clues left showing.

    With `clumping`, each grid favours some rows, columns and digits for its clues.
    """
    check_float("clumping", clumping, 0, MOST_CLUMPING)
    fewest, most = (check_int("the number of clues", count, 4, 30) for count in clues)
    if fewest > most:
        raise InputError(f"clues must be (fewest, most), not {clues}.")
    if clumping:
        grids = np.zeros((0, N_CELLS), dtype=np.int8)
        while len(grids) < n:
            more = _clumped(max(n, 256), rng, fewest, most, clumping)
            grids = np.concatenate([grids, more[in_pool(more, pool)]])
        return grids[:n]
    shown: list[Grids] = [np.zeros((0, N_CELLS), dtype=np.int8)]
    while sum(map(len, shown)) < n:
        counts = rng.integers(fewest, most + 1, size=max(n, 256))
        for start in range(0, len(counts), _SHUFFLED_AT_ONCE):
            masks = _FIRST_CELLS.take(counts[start : start + _SHUFFLED_AT_ONCE], axis=0)
            rng.permuted(masks, axis=1, out=masks)
            shown.append(masks[in_pool(masks, pool)].astype(np.int8))
    return _solved(n, rng) * np.concatenate(shown)[:n]


def _solved(n: int, rng: np.random.Generator) -> Grids:
    return relabel(solutions()[rng.integers(len(solutions()), size=n)], random_names(n, rng))


def _clumped(n: int, rng: np.random.Generator, fewest: int, most: int, clumping: float) -> Grids:
    """A cell's log odds of being a clue add one normal draw each for its row, column and digit.

    Their spread is drawn for each grid, from 0 to `clumping`, so that even grids stay common.
    """
    solved = _solved(n, rng)
    rows, columns, digits = rng.normal(size=(3, n, SIZE)) * rng.uniform(0, clumping, (n, 1))
    odds = rows[:, ROW_OF] + columns[:, COLUMN_OF] + np.take_along_axis(digits, solved - 1, axis=1)
    ranks = (rng.exponential(size=odds.shape) / np.exp(odds)).argsort(axis=1).argsort(axis=1)
    return solved * (ranks < rng.integers(fewest, most + 1, size=(n, 1)))
