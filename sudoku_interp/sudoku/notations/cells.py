"""Cells, and whole grids written as one word."""

import re
from typing import Any

from sudoku_interp.errors import InputError
from sudoku_interp.sudoku.geometry import N_CELLS

#: A digit, 0 for an empty cell, or the text itself where it is neither, for `Grid` to refuse.
Value = int | str

BLANKS = ".0_-*?xX·•\N{EN DASH}\N{EM DASH}"
#: The names of a table's column, or a JSON key, that hold the puzzle.
PUZZLE_NAMES = {
    *("grid", "puzzle", "quiz", "board", "sudoku", "question"),
    *("grids", "puzzles", "quizzes", "boards", "clues", "givens"),
}

_SOLO_ID = re.compile(r"(\d)x(\d)[a-z]*:(\S+)")
_SIZE_PREFIX = re.compile(r"(\d)_(\d)_([0-9.]{36,})")


def is_cell(character: str) -> bool:
    return character in BLANKS or character in "123456789"


def value_of(field: str) -> Value:
    field = field.strip()
    if not field or field.lower() in (*BLANKS, "null", "none", "nan", "na", "n/a"):
        return 0
    whole = re.fullmatch(r"0*([0-9]{1,3})(?:[.,]0+)?(?:[eE]\+?0+)?", field)
    return int(whole[1]) if whole else field


def flat_cells(cells: list[Any]) -> list[Any]:
    """Return a grid's cells in reading order, whether or not they are in rows."""
    return [cell for part in cells for cell in (part if isinstance(part, list) else [part])]


def other_size(cells: list[Any]) -> int | None:
    """Return the side of a grid that is plainly of another usual size than ours."""
    flat = flat_cells(cells)
    side = next((side for side in (4, 8, 9, 10, 12, 16) if side**2 == len(flat)), None)
    return side if side and all(cell in (None, *range(side + 1)) for cell in flat) else None


def looks_like_grid(word: str) -> bool:
    """Whether a word was meant as a grid, even if it is a faulty one."""
    if _SOLO_ID.fullmatch(word):
        return True
    return len(word) >= 20 and sum(map(is_cell, word)) >= 0.85 * len(word)


def cells_of_word(word: str) -> list[Value]:
    """The cells of "..2.1", of "2_3_00201" or of the Solo game ID "2x3:b2a1"."""
    if solo := _SOLO_ID.fullmatch(word):
        return _solo_cells(solo[3])
    if sized := _SIZE_PREFIX.fullmatch(word):
        word = sized[3]
    if re.fullmatch(r"[0-9][.,][0-9]+[eE]\+?[0-9]+", word):
        raise InputError(
            f"a spreadsheet has rounded this grid to {word}; store the column as text."
        )
    if word.isdigit() and word[0] != "0" and 20 <= len(word) < N_CELLS:
        raise InputError(
            f"found {len(word)} cells, but a grid needs {N_CELLS}. "
            "If a spreadsheet dropped its leading zeros, store the column as text."
        )
    return [value_of(character) for character in word]


def _solo_cells(description: str) -> list[Value]:
    """In a Solo ID a letter is a run of empty cells (a is one), and _ parts adjacent clues."""
    if not re.fullmatch(r"[a-z0-9_]+", description):
        raise InputError("this Solo ID is of a variant with more than clues, which cannot be read.")
    cells: list[Value] = []
    for piece in re.findall(r"[a-z]|[0-9]+", description):
        cells += [0] * (ord(piece) - ord("a") + 1) if piece.isalpha() else [value_of(piece)]
    return cells
