"""The 6x6 board. Arrays index cells from 0 in reading order; a `Cell` counts from 1."""

from typing import Literal

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.errors import InputError, check_int

Cell = tuple[int, int]
House = Literal["row", "column", "box"]
Grids = Int[np.ndarray, "n 36"]

SIZE = 6
N_CELLS = SIZE * SIZE
BOX_ROWS, BOX_COLUMNS = 2, 3
DIGITS = tuple(range(1, SIZE + 1))
HOUSES: tuple[House, ...] = ("row", "column", "box")

ROW_OF, COLUMN_OF = np.divmod(np.arange(N_CELLS), SIZE)
BOX_OF = ROW_OF // BOX_ROWS * (SIZE // BOX_COLUMNS) + COLUMN_OF // BOX_COLUMNS
HOUSE_OF: Int[np.ndarray, "3 36"] = np.stack([ROW_OF, COLUMN_OF, BOX_OF])

_SHARES_HOUSE = (HOUSE_OF[:, :, None] == HOUSE_OF[:, None, :]) & ~np.eye(N_CELLS, dtype=bool)
PEERS: Bool[np.ndarray, "36 36"] = _SHARES_HOUSE.any(axis=0)
#: For each kind of house and each cell, the house's other five cells in reading order.
HOUSEMATES: Int[np.ndarray, "3 36 5"] = np.nonzero(_SHARES_HOUSE)[2].reshape(3, N_CELLS, SIZE - 1)


def cell_index(cell: Cell) -> int:
    try:
        row, column = cell
    except (TypeError, ValueError):
        raise InputError(f"a cell is a (row, column) pair, not {cell!r}.") from None
    return (check_int("row", row, 1, SIZE) - 1) * SIZE + check_int("column", column, 1, SIZE) - 1


def cell_at(index: int) -> Cell:
    return int(ROW_OF[index]) + 1, int(COLUMN_OF[index]) + 1


def cell_name(index: int) -> str:
    return "row {}, column {}".format(*cell_at(index))
