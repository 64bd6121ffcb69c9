"""Tables as CSV, in which text stays text."""

import pandas as pd

from sudoku_interp.storage.files import PathLike, write_bytes


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def write_csv(path: PathLike, table: pd.DataFrame) -> None:
    cells = [[_inert(value) for value in row] for row in table.astype(object).to_numpy()]
    safe = pd.DataFrame(cells, columns=list(map(_inert, table.columns)), dtype=object)
    write_bytes(path, safe.to_csv(index=False, lineterminator="\n").encode())
