"""One valid 6x6 grid."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Int

from sudoku_interp.errors import InputError
from sudoku_interp.sudoku import rules
from sudoku_interp.sudoku.geometry import (
    DIGITS,
    HOUSE_OF,
    HOUSES,
    N_CELLS,
    SIZE,
    Cell,
    cell_index,
    cell_name,
)
from sudoku_interp.sudoku.notations import cells_in_text
from sudoku_interp.sudoku.notations.cells import other_size
from sudoku_interp.sudoku.symmetry import rotate_digits

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, init=False)
class Grid:
    """A 6x6 Sudoku grid, with boxes of 2 rows by 3 columns and no repeat in any house.

    Build one from 36 or 6x6 values (a list, array or tensor, with 0 or None for an empty cell), or
    from text with `Grid.parse`. `transpose` swaps rows and columns first, for grids with tall
    boxes.
    """

    values: tuple[int, ...]

    def __init__(self, values: Any, *, transpose: bool = False) -> None:
        if isinstance(values, str):
            values = Grid.parse(values, transpose=transpose).values
            transpose = False
        cells = _digits(values.values if isinstance(values, Grid) else values)
        _check_repeats(cells, transpose)
        object.__setattr__(self, "values", tuple((_flip(cells) if transpose else cells).tolist()))

    @classmethod
    def parse(cls, text: str, *, transpose: bool = False) -> Grid:
        """Read one grid in any notation that `read_grids` knows."""
        if not isinstance(text, str):
            return cls(text, transpose=transpose)
        grids = parse_grids(text, transpose=transpose)
        if len(grids) > 1:
            raise InputError(f"expected one grid, but found {len(grids)}.")
        return grids[0]

    @property
    def array(self) -> Int[np.ndarray, "36"]:
        return np.array(self.values, dtype=np.int8)

    def __getitem__(self, cell: Cell) -> int:
        """The digit at (row, column), or 0."""
        return self.values[cell_index(cell)]

    def candidates(self, cell: Cell) -> tuple[int, ...]:
        """The digits that a cell can contain. A filled cell can contain none."""
        allowed = rules.candidates(self.array[None])[0, cell_index(cell)]
        return tuple(digit for digit in DIGITS if allowed[digit - 1])

    def rotate(self, by: int = 1) -> Grid:
        """The grid with `by` added to every digit, wrapping 6 round to 1."""
        return Grid(rotate_digits(self.array, by))

    def __str__(self) -> str:
        return "".join(str(value or ".") for value in self.values)

    def __repr__(self) -> str:
        return f"Grid.parse({str(self)!r})"

    def plot(self, *, ax: Axes | None = None) -> Figure:
        from sudoku_interp.plotting.board import plot_grid

        return plot_grid(self.array, ax)

    def _repr_html_(self) -> str:
        from sudoku_interp.plotting.style import figure_html

        return figure_html(self.plot(), str(self))


def parse_grids(text: str, *, transpose: bool = False) -> list[Grid]:
    """Return every 6x6 grid in a text. Grids of other sizes are skipped with a warning."""
    grids, skipped = [], []
    for place, cells in cells_in_text(text):
        try:
            grids.append(Grid(cells, transpose=transpose))
        except InputError as error:
            if not (side := other_size(cells)):
                raise InputError(f"{place}: {error}") from None
            skipped.append((place, f"{side}x{side}"))
    if skipped and not grids:
        raise InputError("{}: this is a {} grid; only 6x6 grids can be read.".format(*skipped[0]))
    if skipped:
        sizes = ", ".join(sorted({size for _, size in skipped}))
        warnings.warn(
            f"Skipped {len(skipped)} of {len(skipped) + len(grids)} grids, since only 6x6 grids "
            f"can be read. Sizes skipped: {sizes}, starting at {skipped[0][0]}.",
            stacklevel=2,
        )
    if not grids:
        start = text.strip()[:40]
        raise InputError(
            f"found no grid{f' in {start!r}' if start else ''}. "
            "Write 36 cells on one line, or 6 rows of 6, with . or 0 for an empty cell."
        )
    return grids


def _flip(cells: Int[np.ndarray, "36"]) -> Int[np.ndarray, "36"]:
    return cells.reshape(SIZE, SIZE).T.ravel()


def _digits(values: Any) -> Int[np.ndarray, "36"]:
    table = np.array(values.tolist() if hasattr(values, "tolist") else values, dtype=object)
    if table.shape in ((81,), (9, 9)):
        raise InputError("this is a 9x9 grid; only 6x6 grids can be read.")
    if table.ndim == 1 and any(isinstance(row, list | tuple) for row in table):
        raise InputError("the rows differ in length; a grid needs 6 rows of 6 cells.")
    if table.ndim == 1 and table.size != N_CELLS:
        raise InputError(f"found {table.size} cells, but a grid needs {N_CELLS}.")
    if table.shape not in ((N_CELLS,), (SIZE, SIZE)):
        found = f"shape {table.shape}" if table.ndim else repr(values)
        raise InputError(f"a grid needs {N_CELLS} cells, flat or 6 by 6; found {found}.")
    cells = np.zeros(N_CELLS, dtype=np.int8)
    for index, value in enumerate(table.ravel()):
        if value is None or value != value:
            continue
        if isinstance(value, bool) or value not in range(SIZE + 1):
            raise InputError(f"{cell_name(index)} holds {value!r}, but digits run from 1 to 6.")
        cells[index] = value
    return cells


def _check_repeats(written: Int[np.ndarray, "36"], transpose: bool) -> None:
    cells = _flip(written) if transpose else written
    repeat = rules.first_repeat(cells)
    if repeat is None:
        return
    first, second = repeat
    kind = int(np.argmax(HOUSE_OF[:, first] == HOUSE_OF[:, second]))
    message = (
        f"the digit {cells[first]} is at both {cell_name(first)} and {cell_name(second)}, "
        f"which share {HOUSES[kind]} {HOUSE_OF[kind, first] + 1}"
    )
    message += " (counted after transposing)." if transpose else "."
    if rules.first_repeat(_flip(cells)) is None:
        message += (
            " The grid is valid as written: leave out --transpose (transpose=True in Python)."
            if transpose
            else " The boxes seem to be 3 rows by 2 columns, where ours are 2 by 3:"
            " pass --transpose (transpose=True in Python)."
        )
    raise InputError(message)
