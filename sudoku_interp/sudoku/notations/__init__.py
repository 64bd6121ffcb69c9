"""Grids as people write them. What is ambiguous gets an error with its line, never a guess."""

import re
from collections.abc import Iterable
from typing import Any

from sudoku_interp.errors import InputError
from sudoku_interp.sudoku.notations.lines import grids_in_lines
from sudoku_interp.sudoku.notations.nested import grids_in_json

#: Only Solo game IDs are short enough for a file to hold more.
MAX_GRIDS = 1_000_000

_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_PLAIN = {**_FULL_WIDTH, 0xFEFF: None, 0x200B: None, 0xA0: " ", 0x2026: "..."}
_FENCE = re.compile(r"(?m)^```\w*")
_CLUE = re.compile(r"(?m)^ *[0-6](?: +|[,;\t] ?)[0-6](?: +|[,;\t] ?)[1-6] *\r?$")
_COMMENT_LINE = re.compile(r"(?m)^[ \t]*(#|//).*")


def cells_in_text(text: str) -> Iterable[tuple[str, Any]]:
    """Return the place and the cells of every grid in a text."""
    text = _FENCE.sub("", text.translate(_PLAIN).rstrip("\x1a"))
    if sum(map(text.count, ("2x3", "3x2"))) > MAX_GRIDS:
        raise InputError(f"it is over the limit of {MAX_GRIDS:,} grids; split it.")
    if len(_CLUE.findall(text)) > max(2, len(text.strip().splitlines()) / 2):
        raise InputError(
            "this is a list of clues (row, column and digit), which does not say whether it counts "
            "from 0 or from 1. Write 6 rows of 6 cells instead, with . or 0 for an empty cell."
        )
    found = grids_in_json(_COMMENT_LINE.sub("", text))
    return grids_in_lines(text) if found is None else found
