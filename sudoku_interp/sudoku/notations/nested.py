"""Grids in JSON, JSON Lines and Python literals."""

import ast
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from sudoku_interp.errors import InputError
from sudoku_interp.sudoku.geometry import N_CELLS, SIZE
from sudoku_interp.sudoku.notations.cells import (
    PUZZLE_NAMES,
    cells_of_word,
    flat_cells,
    looks_like_grid,
    value_of,
)

#: A 4x4 grid has this many cells.
_SMALLEST = 16
_FAULTS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def grids_in_json(text: str) -> list[tuple[str, Any]] | None:
    """Each grid's place and cells, or None if the text is not of this kind."""
    text = text.strip()
    if not text.startswith(("[", "{")):
        return None
    try:
        content = _load(text)
    except _FAULTS as error:
        try:
            content = [_load(line) for line in text.splitlines() if line.strip()]
        except _FAULTS:
            if text.startswith("{") or "," in text:
                raise InputError(f"this starts like JSON, but is not: {error}.") from None
            return None
    return [(f"grid {number}", cells) for number, cells in enumerate(_walk(content, 0), start=1)]


def _load(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(text)
        except _FAULTS:
            raise error from None


def _is_flat(item: Any) -> bool:
    scalars = isinstance(item, list | tuple) and not any(
        isinstance(x, list | tuple | dict) for x in item
    )
    return scalars and not any(isinstance(x, str) and len(x) >= SIZE - 1 for x in item)


def _is_row(item: Any) -> bool:
    return (isinstance(item, str) or _is_flat(item)) and len(item) < N_CELLS // 2


def _values(flat: Any) -> list[Any]:
    return [value_of(item) if isinstance(item, str) else item for item in flat]


def _beside_its_solution(item: dict[Any, Any], depth: int) -> list[Any]:
    """Return the key of the one grid with empty cells, if every other grid here completes it."""
    grids = {}
    for key, value in item.items():
        with suppress(InputError):
            found = [] if isinstance(value, dict) else list(islice(_walk(value, depth + 1), 2))
            if len(found) == 1:
                grids[key] = flat_cells(found[0])
    grids = {key: cells for key, cells in grids.items() if len(cells) >= _SMALLEST}
    keys = [key for key, cells in grids.items() if not all(cells)]
    if len(keys) != 1 or len(grids) < 2:
        return []
    puzzle = grids[keys[0]]
    is_solved = all(
        len(cells) == len(puzzle)
        and all(a in (b, 0, None) for a, b in zip(puzzle, cells, strict=True))
        for cells in grids.values()
    )
    return keys if is_solved else []


def _walk(item: Any, depth: int) -> Iterator[Any]:
    if depth > 8:
        raise InputError("this JSON is nested too deeply to hold grids.")
    if isinstance(item, dict):
        keys = [key for key in item if str(key).strip().lower() in PUZZLE_NAMES]
        keys = [key for key in keys if not isinstance(item[key], int | float)]
        keys = keys or [key for key in item if isinstance(item[key], list | dict)]
        if len(keys) != 1 or str(keys[0]).strip().lower() not in PUZZLE_NAMES:
            keys = _beside_its_solution(item, depth) or keys
        if len(keys) != 1:
            raise InputError(
                f"cannot tell which of {list(item)[:8]} holds the grid; name it 'grid'."
            )
        yield from _walk(item[keys[0]], depth + 1)
    elif isinstance(item, str) and looks_like_grid(item.strip()):
        yield cells_of_word(item.strip())
    elif not isinstance(item, list | tuple):
        raise InputError(f"expected a grid in this JSON, but found {item!r:.50}.")
    elif _is_flat(item):
        yield _values(item)
    elif all(map(_is_row, item)):
        yield [_values(row) for row in item]
    else:
        for part in item:
            yield from _walk(part, depth + 1)
