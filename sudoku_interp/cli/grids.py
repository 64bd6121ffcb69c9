from typing import Annotated

import typer

from sudoku_interp.cli import shared


def grids(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A file of grids; - is standard input.")
    ],
    transpose: shared.Transpose = False,
    json: shared.Json = False,
    plugin: shared.Plugin = None,
) -> None:
    """Read grids in any notation, and print one 36-character line each."""
    lines = [str(grid) for grid in shared.load_puzzles(file, transpose) or []]
    if json:
        shared.print_json(lines)
    else:
        print("\n".join(lines))
