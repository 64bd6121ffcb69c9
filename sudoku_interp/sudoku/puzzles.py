"""Many grids at once: as one array, and grouped by the puzzle that they come from."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from sudoku_interp.errors import InputError
from sudoku_interp.sudoku.geometry import Grids
from sudoku_interp.sudoku.grid import Grid

Puzzles = Int[np.ndarray, "n"]


def stack_grids(puzzles: Sequence[Grid]) -> Grids:
    """Return the distinct grids, as one array."""
    items = [puzzles] if isinstance(puzzles, Grid | str) else puzzles
    grids = dict.fromkeys(item if isinstance(item, Grid) else Grid(item) for item in items)
    if not grids:
        raise InputError("no puzzles were given.")
    return np.array([grid.values for grid in grids], dtype=np.int8)


def puzzle_ids(grids: Grids) -> Puzzles:
    """Return a number for each puzzle. Rotations and twins fill the same cells, and share one."""
    return np.unique(grids > 0, axis=0, return_inverse=True)[1].ravel()
