"""Reading a file of grids."""

import codecs
import os
import sys
from pathlib import Path

from sudoku_interp.errors import InputError
from sudoku_interp.sudoku.grid import Grid, parse_grids

#: Room for about half a million grids, one to a line.
MAX_BYTES = 20_000_000
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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
    encodings = [name for bom, name in _BOMS if data.startswith(bom)][:1]
    if not encodings and b"\0" in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            if "\0" not in (text := data.decode(encoding)):
                return text
        except UnicodeDecodeError:
            continue
    raise InputError("this is not a text file in UTF-8, UTF-16 or Windows-1252.")
