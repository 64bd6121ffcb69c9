"""Grids as people write them. What is ambiguous gets an error with its line, never a guess."""

import codecs
import os
import re
import sys
from pathlib import Path

from sudoku_interp.errors import InputError
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.sudoku.notations.lines import grids_in_lines
from sudoku_interp.sudoku.notations.nested import grids_in_json

#: Room for about half a million grids, one to a line.
MAX_BYTES = 20_000_000
#: Only Solo game IDs are short enough for a file to hold more.
MAX_GRIDS = 1_000_000

_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_PLAIN = {**_FULL_WIDTH, 0xFEFF: None, 0x200B: None, 0xA0: " ", 0x2026: "..."}
_FENCE = re.compile(r"(?m)^```\w*")
_COMMENT_LINE = re.compile(r"(?m)^[ \t]*(#|//).*")
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def parse_grids(text: str, *, transpose: bool = False) -> list[Grid]:
    """Every grid in a text."""
    text = _FENCE.sub("", text.translate(_PLAIN).rstrip("\x1a"))
    if sum(map(text.count, ("2x3", "3x2"))) > MAX_GRIDS:
        raise InputError(f"it is over the limit of {MAX_GRIDS:,} grids; split it.")
    found = grids_in_json(_COMMENT_LINE.sub("", text))
    grids = []
    for place, cells in grids_in_lines(text) if found is None else found:
        try:
            grids.append(Grid(cells, transpose=transpose))
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    if not grids:
        start = text.strip()[:40]
        raise InputError(
            f"found no grid{f' in {start!r}' if start else ''}. "
            "Write 36 cells on one line, or 6 rows of 6, with . or 0 for an empty cell."
        )
    return grids


def read_grids(path: str | os.PathLike[str], *, transpose: bool = False) -> list[Grid]:
    """Every grid in a file of any known notation and encoding. "-" is standard input."""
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
