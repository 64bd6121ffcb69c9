"""Reading a file of grids."""

import os
import sys
from pathlib import Path

from charset_normalizer import from_bytes

from sudoku_interp.errors import InputError
from sudoku_interp.sudoku.grid import Grid, parse_grids

#: Room for about half a million grids, one to a line.
MAX_BYTES = 20_000_000
#: A grid is mostly punctuation, which would fit many other encodings just as well.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def read_grids(path: str | os.PathLike[str], *, transpose: bool = False) -> list[Grid]:
    """Return every grid in a file of any known notation. "-" is standard input."""
    name = "standard input" if path == "-" else str(path)
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        return parse_grids(_decode(data), transpose=transpose)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _decode(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise InputError(f"it is over the limit of {MAX_BYTES // 10**6} MB; split it.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError("this is a workbook or an archive; save the sheet as CSV.")
    found = from_bytes(data, cp_isolation=_ENCODINGS, threshold=100.0).best()
    if found is None or "\0" in (text := str(found)):
        raise InputError(
            "this is not text in UTF-8, Windows-1252, or UTF-16 with a byte order mark."
        )
    return text
