"""Sorting a text's lines into whole grids, rows of a grid, table headers, titles and rules."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice

from sudoku_interp.errors import InputError
from sudoku_interp.sudoku.geometry import N_CELLS, SIZE
from sudoku_interp.sudoku.notations.cells import (
    BLANKS,
    PUZZLE_NAMES,
    Value,
    cells_of_word,
    is_cell,
    looks_like_grid,
    value_of,
)
from sudoku_interp.sudoku.notations.rows import Row, boxed_cells, grids_in_rows

_LONGEST_LINE = 200_000
#: The most lines that one quoted field may span.
_LONGEST_FIELD = 1000
_SPACED = re.compile(r"[1-6 ]{0,5}[1-6] *| {6,}")
_BARS = str.maketrans(dict.fromkeys("│┃║¦", "|"))
_COMMENT = re.compile(r"(^|\s)(#|//).*")
_RULE = re.compile(r"[\s|+:*.'=\u2500-\u257f-]*")
_WORDY = re.compile(r"[^\W\d_xX]")


@dataclass(frozen=True)
class _Column:
    """Where a table's header says that the puzzles are."""

    delimiter: str
    index: int


def grids_in_lines(text: str) -> Iterator[tuple[str, list[Value]]]:
    lines = text.translate(_BARS).splitlines()
    for number, line in enumerate(lines, start=1):
        if len(line) > _LONGEST_LINE:
            raise InputError(
                f"line {number} is over {_LONGEST_LINE:,} characters. Give each grid its own line."
            )
    dash_is_blank = any(re.fullmatch(r"(?=.*-)(?=.*[1-9])[\s|1-9-]*", line) for line in lines)
    runs: list[list[Row]] = [[]]
    column, spaced = None, _rows_with_spaces(lines)
    numbered = enumerate(lines, start=1)
    for number, whole_line in numbered:
        whole_line = spaced.get(number) or _record(lines, number, numbered, column)
        header = _header(whole_line)
        line = (
            whole_line if column and whole_line.strip()[:1] != "#" else _COMMENT.sub("", whole_line)
        )
        if not header and (
            _is_rule(line, dash_is_blank) or (line != whole_line and not line.strip())
        ):
            continue
        try:
            cells = None if header else _grid_in(line, column)
            row = None if header or cells or column else _row_in(number, line)
        except (InputError, csv.Error) as error:
            raise InputError(f"line {number}: {error}") from None
        column = header or column
        if row:
            runs[-1].append(row)
        elif cells or line.strip():
            yield from grids_in_rows(runs)
            runs = [[]]
        else:
            runs.append([])
        if cells:
            yield f"line {number}", cells
    yield from grids_in_rows(runs)


def _record(
    lines: list[str], number: int, rest: Iterator[tuple[int, str]], column: _Column | None
) -> str:
    """Return a line, or a table's whole record if a quoted field runs on into the `rest`."""
    line = lines[number - 1]
    if '"' not in line or line.lstrip().startswith(("#", "//")):
        return line
    delimiter = column.delimiter if column else _delimiter(line)
    if not delimiter:
        return line
    later = (lines[i] for i in range(number - 1, min(len(lines), number + _LONGEST_FIELD)))
    reader = csv.reader(later, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        next(reader)
    except csv.Error:
        return line
    return " ".join([line, *(text for _, text in islice(rest, reader.line_num - 1))])


def _rows_with_spaces(lines: list[str]) -> dict[int, str]:
    """Return, by line number, the rows of grids that have a space for each empty cell.

    Such a grid is six lines of digits and spaces. A line may end early, unless it has no digit.
    """
    rows: dict[int, str] = {}
    for is_row, group in groupby(enumerate(lines, 1), lambda row: bool(_SPACED.fullmatch(row[1]))):
        run = dict(group)
        if is_row and len(run) % SIZE == 0 and any(" " in row.rstrip() for row in run.values()):
            rows |= {
                number: row[:SIZE].ljust(SIZE).replace(" ", ".") for number, row in run.items()
            }
    return rows


def _is_rule(line: str, dash_is_blank: bool) -> bool:
    if not _RULE.fullmatch(line):
        return False
    if set(line) <= set("-| \t") and line.count("-") in (SIZE, N_CELLS) and dash_is_blank:
        return False
    return bool(re.search(r"[-=]{3}|[+\u2500-\u257f]|- - -", line))


def _delimiter(line: str) -> str | None:
    unquoted = re.sub(r'"[^"]*"', "", line)
    return next((mark for mark in "\t;," if mark in unquoted), None)


def _fields(line: str, delimiter: str) -> list[str]:
    fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    # Spreadsheets keep leading zeros by writing '000 or ="000".
    return [field.strip().removeprefix("=").strip("\"'").strip() for field in fields]


def _header(line: str) -> _Column | None:
    delimiter = _delimiter(line)
    if not delimiter or len(line) > 10_000:
        return None
    names = [name.lower() for name in _fields(line, delimiter)]
    if sum(map(bool, names)) < 2 or any(looks_like_grid(n) or n.isdigit() for n in names):
        return None
    # "clues" is as often a count, so it never names the column here.
    matches = [i for i, name in enumerate(names) if name in PUZZLE_NAMES - {"clues", "givens"}]
    return _Column(delimiter, matches[0]) if len(matches) == 1 else None


def _grid_in(line: str, column: _Column | None) -> list[Value] | None:
    """The one grid that a line holds, perhaps beside its solution, an ID or a remark."""
    if column and column.delimiter in line:
        fields = _fields(line, column.delimiter)
        field = fields[column.index] if column.index < len(fields) else ""
        cells = _grid_in(field, None) if field else None
        if cells is None and (field or any(map(looks_like_grid, fields))):
            if not any(map(looks_like_grid, fields)) and _is_title(line):
                return None
            if not field:
                raise InputError("the puzzle column is empty.")
            cells = cells_of_word(field)
        return cells
    words = [word for word in re.split(r"[\s,;|\"'=]+", line) if looks_like_grid(word)]
    if words and not any("/" in word for word in words):
        return _the_puzzle([cells_of_word(word) for word in words])
    cells = None if _is_title(line) else _cells_in(line)
    return cells if cells and len(cells) >= N_CELLS // 2 and any(map(is_cell, line)) else None


def _the_puzzle(grids: list[list[Value]]) -> list[Value]:
    puzzle = min(grids, key=lambda cells: (len(cells) == N_CELLS, sum(map(bool, cells))))
    if len(puzzle) == N_CELLS:
        for other in grids:
            if any(mine and mine != theirs for mine, theirs in zip(puzzle, other, strict=True)):
                raise InputError(
                    "found different grids on one line; give each its own line, "
                    "or head the right column 'puzzle'."
                )
    return puzzle


def _is_title(line: str) -> bool:
    """Words, as opposed to cells with a slip among them."""
    delimiter = _delimiter(line)
    fields = _fields(line, delimiter) if delimiter else []
    if len(fields) == SIZE and isinstance(value_of(fields[0]), int):
        return False
    marks = re.sub(r"(?i)\b(null|none|nan|na|n/a)\b|[\s,;|]", "", line)
    letters = len(_WORDY.findall(marks))
    is_date = bool(re.fullmatch(r"\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4}", marks))
    return is_date or (letters > 1 and (letters > 0.25 * len(marks) or len(marks) < SIZE))


def _cells_in(line: str) -> list[Value]:
    if boxed := boxed_cells(line):
        return [value_of(character) for character in boxed]
    if delimiter := _delimiter(line):
        fields = _fields(line, delimiter)
        written = [field for field in fields if field]
        if len(fields) == N_CELLS + 1 and len(written) == N_CELLS:
            fields = written
        is_packed = any(len(field) >= SIZE for field in written) and all(
            map(is_cell, "".join(written).replace(" ", ""))
        )
        if not is_packed:
            return [value_of(field) for field in fields]
    marks = re.sub(r"[\s,;|/\[\]\"]", "", line)
    spaced = re.sub(r"[|\[\]]", " ", line).split()
    are_numbers = all(isinstance(value_of(word), int) and len(word) < SIZE - 1 for word in spaced)
    if are_numbers and len(spaced) in (SIZE, N_CELLS) and len(marks) != N_CELLS:
        return [value_of(word) for word in spaced]
    return [value_of(character) for character in marks]


def _row_in(number: int, line: str) -> Row | None:
    if _is_title(line) or not (line.strip() or line.count("\t") >= SIZE - 1):
        return None
    cells = _cells_in(line)
    is_spacer = not any(c in BLANKS or c.isalnum() or c == "|" for c in line) and not any(cells)
    return Row(number, cells, is_spacer) if cells else None
