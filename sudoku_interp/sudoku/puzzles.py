"""Many grids at once: as one array, and grouped by the puzzle that they come from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from sudoku_interp.errors import InputError
from sudoku_interp.sudoku.geometry import N_CELLS, Grids
from sudoku_interp.sudoku.grid import Grid

Puzzles = Int[np.ndarray, "n"]
#: What each filled cell adds to its puzzle's key.
CELL_BITS = 1 << np.arange(N_CELLS, dtype=np.int64)[::-1]
#: Two sets that are drawn apart may still share a few puzzles.
_MOST_SHARED = 0.02


def stack_grids(puzzles: Sequence[Grid]) -> Grids:
    """Return the distinct grids as one array, sorted so that their order changes no sample."""
    items = [puzzles] if isinstance(puzzles, Grid | str) else puzzles
    grids = dict.fromkeys(item if isinstance(item, Grid) else Grid(item) for item in items)
    if not grids:
        raise InputError("no puzzles were given.")
    return np.array(sorted(grid.values for grid in grids), dtype=np.int8)


def puzzle_keys(grids: Grids) -> Int[np.ndarray, "n"]:
    """Return which cells each grid fills, as the bits of one number."""
    return (grids > 0) @ CELL_BITS


def puzzle_ids(grids: Grids) -> Puzzles:
    """Return a number for each puzzle. Rotations and twins fill the same cells, and share one."""
    return np.unique(puzzle_keys(grids), return_inverse=True)[1]


def scrambled(keys: Any) -> Any:
    """Return SplitMix64's hash of each int64 in an array or a tensor.

    A random choice that is made from a puzzle's key does not depend on the puzzles beside it.
    """

    def folded(x: Any, bits: int) -> Any:
        return x ^ ((x >> bits) & (2 ** (64 - bits) - 1))

    keys = folded(keys + (0x9E3779B97F4A7C15 - 2**64), 30) * (0xBF58476D1CE4E5B9 - 2**64)
    return folded(folded(keys, 27) * (0x94D049BB133111EB - 2**64), 31)


def require_fresh(known: Grids, fresh: Grids, names: tuple[str, str]) -> None:
    """Refuse to test on the puzzles that something was fitted to or chosen on."""
    shared = np.isin(puzzle_keys(fresh), puzzle_keys(known))
    if shared.mean() > _MOST_SHARED:
        raise InputError(
            f"{shared.mean():.0%} of the problems in {names[1]} are on puzzles that are also in "
            f"{names[0]}, which would flatter the result. Make them with another seed."
        )
