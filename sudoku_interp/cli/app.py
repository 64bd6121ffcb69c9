"""The `sudoku-interp` command."""

import sys
from typing import Annotated

import typer

from sudoku_interp import __version__
from sudoku_interp.cli import ask, evaluate, grids, localise, models, shared, sweep, train
from sudoku_interp.errors import InputError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    localise.localise,
    ask.ask,
    grids.grids,
    models.models,
    train.train,
    evaluate.evaluate,
    sweep.sweep,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Find out why a small transformer fails at 6x6 Sudoku on digits that it was not trained on."""
    if version:
        print(f"sudoku-interp {__version__}")
        raise typer.Exit


def main() -> None:
    try:
        app(prog_name="sudoku-interp")
    except InputError as error:
        shared.note(f"error: {error}")
        sys.exit(2)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        shared.note(f"error: {where}{error.strerror or error}.")
        sys.exit(2)
