import os
import re
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sudoku_interp.cli import shared
from sudoku_interp.errors import InputError

if TYPE_CHECKING:
    from sudoku_interp.sudoku.grid import Grid


def ask(
    model: shared.Model,
    grid: Annotated[str, typer.Option(metavar="TEXT_OR_FILE", help="One grid, in any notation.")],
    cell: Annotated[
        str, typer.Option(metavar="ROW,COLUMN", help="The goal cell, counting from 1.")
    ],
    digit: Annotated[int, typer.Option(help="The candidate digit.")],
    house: Annotated[str, typer.Option(help="row, column or box.")],
    seed: shared.Seed = None,
    recipe: shared.Recipe = None,
    transpose: shared.Transpose = False,
    device: shared.Device = None,
    json: shared.Json = False,
    plugin: shared.Plugin = None,
) -> None:
    """Show a model's reasoning on one Hidden Single, beside the solver's."""
    from dataclasses import replace

    from sudoku_interp.tasks.singles import HiddenSingle
    from sudoku_interp.tasks.vocabulary import text_lines

    numbers = re.fullmatch(r"\(?\s*r?([0-9]+)\s*[,c ]\s*([0-9]+)\s*\)?", cell.strip().lower())
    if not numbers:
        raise InputError(f"--cell takes a row and a column, such as 6,2; got {cell!r}.")
    kind: Any = house.lower()
    problem = HiddenSingle(
        _one_grid(grid, transpose), (int(numbers[1]), int(numbers[2])), digit, kind
    )
    loaded = shared.load_model(model, seed, recipe, device)
    from sudoku_interp.model.record import condition_of

    condition = condition_of(loaded)
    problem = replace(problem, steps=condition.stepwise)
    reply, held_out = loaded.solve(problem), not condition.split.trained.contains(problem.batch)[0]
    if json:
        return shared.print_json(
            {
                "grid": str(problem.grid),
                "held_out": bool(held_out),
                "model": {"text": reply.text, "answer": reply.answer},
                "solver": {"text": problem.text, "answer": problem.answer},
                "correct": reply.correct,
            }
        )
    print(_board(problem.grid, problem.cell), end="\n\n")
    pairs = [
        ("model", "solver"),
        *zip_longest(text_lines(reply.text), text_lines(problem.text), fillvalue=""),
    ]
    width = max(len(written) for written, _ in pairs)
    for index, (written, right) in enumerate(pairs):
        flag = "   <- differs" if index and written != right else ""
        print(f"{written:{width}}   {right:{width}}{flag}".rstrip())
    outcome = "right in every token"
    if reply.answer is None:
        outcome = "malformed"
    elif not reply.correct:
        outcome = "right in its final answer only" if reply.answer == problem.answer else "wrong"
    shared.say(
        f"\nThe reply is {outcome}.{f' Training held out {condition.split}.' * bool(held_out)}"
    )
    return None


def _one_grid(source: str, transpose: bool) -> "Grid":
    from sudoku_interp.sudoku.grid import Grid

    # Unlike Path.exists, os.path.exists takes text that is too long for a file name.
    is_file = source == "-" or os.path.exists(source)  # noqa: PTH110
    if not is_file and not re.search(r"\.[a-zA-Z]{3,4}$", source):
        return Grid.parse(source, transpose=transpose)
    grids = shared.load_puzzles(source, transpose) or []
    if len(grids) > 1:
        raise InputError(f"{source} holds {len(grids)} grids, and ask takes one.")
    return grids[0]


def _board(grid: "Grid", goal: tuple[int, int]) -> str:
    lines = []
    for row in range(1, 7):
        marks = [
            "?" if (row, column) == goal else str(grid[row, column] or ".")
            for column in range(1, 7)
        ]
        lines += [" ".join([*marks[:3], "|", *marks[3:]])] + ["------+------"] * (row in (2, 4))
    return "\n".join(lines)
