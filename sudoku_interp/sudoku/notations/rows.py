"""Grids written as six rows: plain, boxed or saved from a spreadsheet."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sudoku_interp.errors import InputError
from sudoku_interp.sudoku.geometry import SIZE
from sudoku_interp.sudoku.notations.cells import Value, is_cell


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[Value]
    #: A sheet's empty row may be part of a grid, or a spacer between grids.
    may_be_spacer: bool = False


def boxed_cells(line: str) -> str | None:
    """The six characters of a row between bars, where a space may stand for an empty cell."""
    line = line.strip()
    if not (line.startswith("|") and line.endswith("|")):
        return None
    segments = re.split(r"\|+", line.strip("|"))
    per_segment, uneven = divmod(SIZE, len(segments))
    cells = ""
    for segment in segments:
        if per_segment == 1:
            picked = segment.strip() or " "
        else:
            spacing = {per_segment: segment, 2 * per_segment + 1: segment[1::2]}
            picked = spacing.get(
                len(segment), segment[1::3] if len(segment) == 3 * per_segment else ""
            )
        if (
            uneven
            or len(picked) != per_segment
            or picked.replace(" ", "") != segment.replace(" ", "")
        ):
            return None
        cells += picked
    return cells if all(c == " " or is_cell(c) for c in cells) else None


def grids_in_rows(runs: list[list[Row]]) -> Iterator[tuple[str, list[Value]]]:
    """Cut runs of adjacent rows into grids. Short runs join up if they make exactly six rows."""
    pending: list[Row] = []
    for run in runs:
        if pending and len(pending) + len(run) > SIZE:
            yield from _cut(pending)
            pending = []
        pending += run
    if pending:
        yield from _cut(pending)


def _cut(rows: list[Row]) -> Iterator[tuple[str, list[Value]]]:
    if all(row.may_be_spacer for row in rows) and len(rows) != SIZE:
        return
    rows = _six_wide(rows)
    # readings[i] counts the ways to read rows[i:], up to two; taken[i] is whether a grid starts.
    readings, taken = [0] * len(rows) + [1], [False] * len(rows)
    for i in reversed(range(len(rows))):
        block = rows[i : i + SIZE]
        is_grid = len(block) == SIZE and (
            len(rows) == SIZE or not all(r.may_be_spacer for r in block)
        )
        as_grid = readings[i + SIZE] if is_grid else 0
        as_spacer = readings[i + 1] if rows[i].may_be_spacer and len(rows) != SIZE else 0
        readings[i], taken[i] = min(2, as_grid + as_spacer), as_grid > 0
    place = f"lines {rows[0].line} to {rows[-1].line}" if rows[1:] else f"line {rows[0].line}"
    if readings[0] == 0:
        raise InputError(
            f"{place}: found {len(rows)} row{'s' * (len(rows) > 1)} ({len(rows) * SIZE} cells), "
            f"but a grid needs {SIZE} rows ({SIZE * SIZE} cells)."
        )
    if readings[0] > 1:
        raise InputError(
            f"{place}: cannot tell which empty rows belong to a grid; write 0 in those that do."
        )
    i = 0
    while i < len(rows):
        if taken[i]:
            block = rows[i : i + SIZE]
            yield f"lines {block[0].line} to {block[-1].line}", [c for r in block for c in r.cells]
        i += SIZE if taken[i] else 1


def _end_in_separators(rows: list[Row]) -> bool:
    """Whether a seventh, empty cell is the spare one, rather than a margin or an index."""
    if not rows or any(row.cells[SIZE:] != [0] for row in rows):
        return False
    first = [row.cells[0] for row in rows[:SIZE]]
    return any(first) and first not in (list(range(SIZE)), list(range(1, SIZE + 1)))


def _six_wide(rows: list[Row]) -> list[Row]:
    filled = [row for row in rows if not row.may_be_spacer]
    if len(filled) >= 5 and all(len(row.cells) == 9 for row in rows) and len(rows) % 9 == 0:
        raise InputError(f"line {rows[0].line}: this is a 9x9 grid; only 6x6 grids can be read.")
    if _end_in_separators(filled):
        return _six_wide([replace(row, cells=row.cells[:SIZE]) for row in rows])
    for row in filled:
        if len(row.cells) != SIZE:
            raise InputError(
                f"line {row.line}: found {len(row.cells)} cells, but a row needs {SIZE} "
                f"and a whole grid {SIZE * SIZE}."
            )
    return [Row(row.line, [0] * SIZE, True) if row.may_be_spacer else row for row in rows]
