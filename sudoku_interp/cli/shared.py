"""The options and output that commands have in common."""

from __future__ import annotations

import gc
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sudoku_interp.errors import printable

if TYPE_CHECKING:
    from sudoku_interp.model.hooked import HookedSudokuTransformer
    from sudoku_interp.sudoku.grid import Grid

Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A shipped name, a run folder or a checkpoint.")
]
Seed = Annotated[int | None, typer.Option(help="Which shipped seed to load; 0 unless given.")]
Recipe = Annotated[
    str | None, typer.Option(help="Which recipe's shipped model; fast unless given.")
]
SampleSeed = Annotated[int, typer.Option(min=0, help="Picks the puzzles.")]
Puzzles = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Your own grids, in any notation; - is standard input."),
]
Transpose = Annotated[
    bool,
    typer.Option(
        "--transpose", help="Swap rows and columns, for grids whose boxes are 3 rows by 2 columns."
    ),
]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N; CUDA where there is one.")]
Minutes = Annotated[
    float | None,
    typer.Option(min=0, help="Stop after this long, with status 75. The same command resumes."),
]
#: The usual exit status for work that is unfinished and should be tried again.
UNFINISHED = 75
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _load_plugins(paths: list[str] | None) -> list[str]:
    from sudoku_interp.registry import load_plugin

    for path in paths or ():
        load_plugin(path)
    return paths or []


Plugin = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE.py",
        callback=_load_plugins,
        help="Run this file first, for the names that it registers. May repeat.",
    ),
]


@contextmanager
def importing_torch() -> Iterator[None]:
    """Keep the garbage collector from going over the libraries' objects, now and at exit.

    They are never garbage, and searching them would take a third of a short command's time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def load_model(
    model: str, seed: int | None, recipe: str | None, device: str | None
) -> HookedSudokuTransformer:
    from sudoku_interp.storage.shipped import locate

    # A wrong name should be refused before torch is imported.
    path = locate(model, seed, recipe)
    with importing_torch():
        from sudoku_interp.model.hooked import HookedSudokuTransformer

    return HookedSudokuTransformer.from_pretrained(path, device=device)


def load_puzzles(path: str | None, transpose: bool) -> list[Grid] | None:
    from sudoku_interp.sudoku.files import read_grids

    with warnings.catch_warnings(record=True, action="always") as notes:
        grids = None if path is None else read_grids(path, transpose=transpose)
    for each in notes:
        note(str(each.message))
    return grids


def say(text: str = "") -> None:
    """Print a text that may hold a user's own words."""
    print(printable(text), flush=True)


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=1))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column goes to the left, and the others to the right."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = [cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)]
        print("  ".join([first.ljust(widths[0]), *cells]).rstrip())


def print_scores(scores: dict[str, dict[str, float]]) -> None:
    names = {
        "within": "Strict Hidden Singles, within distribution",
        "held_out": "Strict Hidden Singles, held out",
        "usual_within": "Usual Hidden Singles, within distribution",
        "usual_held_out": "Usual Hidden Singles, held out",
        "full_house": "Full Houses",
        "naked_single": "Naked Singles",
    }
    rows = [["", "problems", "final answer", "whole sequence"]]
    for key, score in scores.items():
        name, _, part = key.partition("/")
        label = f"  {part}" if part else names.get(name, name)
        rows.append(
            [
                label,
                str(score["n"]),
                f"{score['final_answer']:.2%}",
                f"{score['whole_sequence']:.2%}",
            ]
        )
    print_table(rows)
    if "usual_within" in scores:
        print("A shortcut answers most usual Hidden Singles. On strict ones, chance is 50%.")
