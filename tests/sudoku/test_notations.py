import contextlib
import csv
import json
import re

import numpy as np
import pytest
from conftest import GRID, outside_data
from hypothesis import given, settings
from hypothesis import strategies as st

from sudoku_interp import Grid, InputError, read_grids
from sudoku_interp.sudoku.grid import parse_grids

LINE = str(GRID)
ZEROS = LINE.replace(".", "0")
ROWS = [LINE[i : i + 6] for i in range(0, 36, 6)]
OTHER = GRID.rotate(1)
SOLUTION = "123456456123231564564231312645645312"


def sheet(delimiter, line=LINE, blank=""):
    cells = [blank if c == "." else c for c in line]
    return "\n".join(delimiter.join(cells[i : i + 6]) for i in range(0, 36, 6))


def boxed(blank):
    rows = ["| {} {} {} | {} {} {} |".format(*row.replace(".", blank)) for row in ROWS]
    rule = "+-------+-------+"
    return "\n".join([rule, *rows[:2], rule, *rows[2:4], rule, *rows[4:], rule])


ONE_GRID = {
    "dots": LINE,
    "zeros": ZEROS,
    "dashes": LINE.replace(".", "-"),
    "stars": LINE.replace(".", "*"),
    "remark": f"{LINE}  rated 1.5 # easy",
    "numbered": f"17,{LINE}",
    "with solution": f"{SOLUTION},{ZEROS}",
    "table": f"id\tsolution\tpuzzle\nno #1\t{SOLUTION}\t{LINE}",
    "quoted table": f'"puzzle";"note"\n="{ZEROS}";"a; b"\n;\n',
    "size prefix": f"2_3_{ZEROS}",
    "solo": "2x3:1b4c5b2c1b4_5b2c1d6b3a2",
    "commas": ",".join(ZEROS),
    "spaces": " ".join(LINE),
    "slashes": "/".join(ROWS),
    "groups": " ".join(ROWS),
    "rows": "\n".join(ROWS),
    "spaces for empty cells": "\n".join(ROWS).replace(".", " "),
    "the same, with more after": "   \n".join(ROWS).replace(".", " "),
    "the same, cut short": "Easy\n\n" + "\n".join(row.replace(".", " ").rstrip() for row in ROWS),
    "a note over three lines": f'id,note,puzzle\n1,"a ""b""\n\n{SOLUTION[::-1]}",{LINE}\n',
    "a header over two lines": f'"the\nnote";puzzle\nx;{LINE}',
    "titled": "Puzzle 12\r\n2024-01-02\r\n" + "\r\n".join(ROWS) + "\r\n",
    "bands": "\n\n".join("\n".join(ROWS[i : i + 2]) for i in (0, 2, 4)),
    "boxed": boxed("."),
    "boxed blanks": boxed(" "),
    "sheet": sheet(","),
    "trailing commas": sheet(",").replace("\n", ",\n") + ",",
    "stray blank line": sheet(",").replace("\n", "\n \n", 1),
    "fenced": f"```json\n// one grid\n{list(GRID.values)}\n```",
    "full width": "".join(chr(ord(c) + 0xFEE0) for c in ZEROS),
    "tabs": sheet("\t"),
    "lettered sheet": "A;B;C;D;E;F\n" + sheet(";") + "\n;;;;;\n",
    "float sheet": re.sub(r"(\d)", r"\1.0", sheet(",")),
    "json": json.dumps({"name": "x", "grid": np.reshape(GRID.values, (6, 6)).tolist()}),
    "json rows": json.dumps(ROWS),
    "python": repr([value or None for value in GRID.values]),
    "numpy": str(np.reshape(GRID.values, (6, 6))),
}


@pytest.mark.parametrize("name", ONE_GRID)
def test_notations(name):
    assert parse_grids(ONE_GRID[name]) == [GRID]


@pytest.mark.parametrize(
    "text",
    [
        f"# two\n{LINE}\n\n{OTHER}\n",
        sheet(" ", blank=".") + "\n\n" + sheet(" ", str(OTHER), "."),
        sheet(",") + "\n,,,,,\n" + sheet(",", str(OTHER)),
        json.dumps([LINE, str(OTHER)]),
        "\n".join(json.dumps({"puzzle": str(grid)}) for grid in (GRID, OTHER)),
    ],
)
def test_several_grids(text):
    assert parse_grids(text) == [GRID, OTHER]


@pytest.mark.parametrize("blank", ["", "-"])
def test_an_empty_row_keeps_its_place(blank):
    line = "......" + LINE[6:]
    assert str(Grid.parse(sheet("," if blank == "" else " ", line, blank))) == line


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found no grid"),
        (f"{LINE}\n{LINE[:-1]}", "line 2: found 35 cells"),
        (f"{LINE}\n{LINE[:-1]}z", "line 2: row 6, column 6 holds 'z'"),
        (f"{LINE}\n{LINE[:10]}", "line 2: found 10 cells"),
        (f"{LINE[1:]},{SOLUTION}", "found 35 cells"),
        (f"{LINE},{OTHER}", "different grids on one line"),
        (f"puzzle,solution\n,{SOLUTION}", "line 2: the puzzle column is empty"),
        (f"puzzle,solution\n1.004E+35,{SOLUTION}", "rounded"),
        ("\n".join(ROWS[:5]), "lines 1 to 5: found 5 rows"),
        ("\n".join(ROWS[:5]) + "\n\n" + "\n".join([*ROWS, ROWS[0]]), "found 5 rows"),
        ("\n".join([*ROWS[:5], ROWS[5][1:]]), "line 6: found 5 cells"),
        (sheet(",", "......" + LINE[6:]) + "\n,,,,,", "which empty rows"),
        ("\n".join(["........."] * 9), "9x9"),
        ('{"a": [1], "b": [2]}', "cannot tell which"),
        (sheet(",").replace("4", "#REF!", 1), "row 1, column 4 holds '#REF!'"),
        ("\n".join(f"{i + 1},,,,,," for i in range(6)), "found 7 cells"),
        ("[1, 2,", "starts like JSON"),
    ],
)
def test_faults_are_named_and_never_guessed(text, message):
    with pytest.raises(InputError, match=message):
        parse_grids(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_encodings(tmp_path, encoding):
    (tmp_path / "g").write_bytes(f"Énigme\n{sheet(';')}".encode(encoding))
    assert read_grids(tmp_path / "g") == [GRID]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_line_of_little_but_middle_dots_is_read(tmp_path, encoding):
    (tmp_path / "g").write_bytes(("····2" + "·" * 31).encode(encoding))
    assert read_grids(tmp_path / "g") == [Grid.parse("....2" + "." * 31)]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_its_byte_order_mark(tmp_path, encoding):
    (tmp_path / "g").write_bytes(f"\ufeff{GRID}".encode(encoding))
    assert read_grids(tmp_path / "g") == [GRID]
    (tmp_path / "g").write_bytes(str(GRID).encode(encoding))
    with pytest.raises(InputError, match="byte order mark"):
        read_grids(tmp_path / "g")


PUZZLE = SOLUTION[:7] + "0" * 20 + SOLUTION[27:]


@pytest.mark.parametrize("written", [str, lambda line: [int(c) or None for c in line]])
@pytest.mark.parametrize("order", [1, -1])
def test_beside_a_solution_the_grid_with_blanks_is_the_puzzle(written, order):
    entry = [("tags", ["easy"]), ("start", written(PUZZLE)), ("answer", list(map(int, SOLUTION)))]
    assert parse_grids(json.dumps([dict(entry[::order])])) == [Grid.parse(PUZZLE)]


def test_two_unrelated_grids_under_unknown_keys_are_refused():
    entry = {"a": list(map(int, ZEROS)), "b": list(map(int, SOLUTION[::-1]))}
    with pytest.raises(InputError, match="cannot tell which"):
        parse_grids(json.dumps(entry))


@pytest.mark.parametrize("written", [json.dumps, "\n".join])
def test_grids_of_other_sizes_are_skipped_and_counted(written):
    with pytest.warns(UserWarning, match="Skipped 2 of 3 grids.*8x8, 9x9"):
        assert parse_grids(written(["9" + "0" * 80, ZEROS, "." * 63 + "8"])) == [GRID]
    with pytest.raises(InputError, match="found 35 cells"):
        parse_grids(written([LINE, LINE[1:]]))
    with pytest.raises(InputError, match="this is a 4x4 grid"):
        parse_grids(json.dumps({"puzzle": [1, 0, 0, 4] + [0] * 12}))


@pytest.mark.parametrize(
    "text", ["6\n3\n1 5 2\n2 1 1\n2 5 5\n", "r,c,d\r\n0,4,2\r\n1,0,1\r\n1,4,5"]
)
def test_a_list_of_clues_is_refused_as_one(text):
    with pytest.raises(InputError, match="list of clues"):
        parse_grids(text)


def test_tall_boxes_are_recognised_and_transposed():
    tall = np.reshape(list(SOLUTION), (6, 6)).T
    text = "".join(tall.ravel())
    with pytest.raises(InputError, match="--transpose"):
        Grid.parse(text)
    assert str(Grid.parse(text, transpose=True)) == SOLUTION


@settings(max_examples=400)
@given(
    st.sampled_from(sorted(ONE_GRID)), st.integers(0, 400), st.integers(0, 3), st.text(max_size=4)
)
def test_damaged_text_is_read_or_refused_but_never_crashes(name, at, cut, insert):
    text = ONE_GRID[name]
    at %= len(text)
    with contextlib.suppress(InputError):
        assert all(
            len(str(grid)) == 36 for grid in parse_grids(text[:at] + insert + text[at + cut :])
        )


def test_outside_samples():
    folder = outside_data("notations")
    causes = {
        "bad-35-cells.txt": "35 cells.*36",
        "bad-nine-by-nine.txt": "9x9",
        "bad-digit-7.txt": "row 1, column 1 holds 7",
        "bad-repeat.txt": "row 1, column 1 and row 1, column 5.*share row 1",
        "bad-tall-boxes.txt": "3 rows by 2 columns.*--transpose",
    }
    rows = list(csv.DictReader((folder / "expected.tsv").read_text().splitlines(), delimiter="\t"))
    assert rows
    for row in rows:
        if row["expected"].startswith("error"):
            with pytest.raises(InputError, match=causes.get(row["file"], ".")):
                read_grids(folder / row["file"])
        else:
            assert [str(g) for g in read_grids(folder / row["file"])] == row["expected"].split()


def test_rows_with_spaces_are_refused_where_an_empty_row_could_be_a_gap():
    rows = [row.replace(".", " ").rstrip() for row in ROWS]
    with pytest.raises(InputError, match="line 2: found 2 cells"):
        parse_grids("\n".join(["", *rows[1:], "", ""]))


def test_outside_samples_with_spaces_and_line_breaks():
    assert [read_grids(path) for path in outside_data("unread").iterdir()] == [[GRID]] * 2


def test_a_huge_line_is_refused(tmp_path):
    (tmp_path / "line").write_text("1." * 9_500_000)
    with pytest.raises(InputError, match="line 1 is over 200,000 characters"):
        read_grids(tmp_path / "line")
