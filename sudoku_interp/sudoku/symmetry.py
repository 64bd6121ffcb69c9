"""Changes to a grid that keep every deduction: renaming digits, and moving whole lines."""

import numpy as np
from jaxtyping import Int

from sudoku_interp.sudoku.geometry import BOX_COLUMNS, BOX_ROWS, SIZE, Grids


def rotate_digits(values: Int[np.ndarray, "*n"], by: int | np.ndarray) -> Int[np.ndarray, "*n"]:
    """Add `by` to every digit, wrapping 6 round to 1. Empty cells stay empty."""
    return np.where(values > 0, (values - 1 + by % SIZE) % SIZE + 1, 0).astype(values.dtype)


def relabel(grids: Grids, names: Int[np.ndarray, "n 6"]) -> Grids:
    """Write `names[i, d - 1]` for each digit d of grid i."""
    table = np.pad(names, ((0, 0), (1, 0))).astype(grids.dtype)
    return np.take_along_axis(table, grids.astype(np.intp), axis=1)


def random_names(n: int, rng: np.random.Generator) -> Int[np.ndarray, "n 6"]:
    return rng.random((n, SIZE)).argsort(axis=1) + 1


def random_cell_order(rng: np.random.Generator) -> Int[np.ndarray, "36"]:
    """A shuffle of bands, stacks and the lines within them: `grid[order]` is an equivalent grid."""

    def lines(group: int) -> np.ndarray:
        starts = rng.permutation(SIZE // group) * group
        return np.concatenate([start + rng.permutation(group) for start in starts])

    return (lines(BOX_ROWS)[:, None] * SIZE + lines(BOX_COLUMNS)).ravel()
