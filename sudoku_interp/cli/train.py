import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from sudoku_interp.cli import shared
from sudoku_interp.errors import InputError


def train(
    condition: Annotated[
        str, typer.Argument(metavar="CONDITION", help="Such as digits-unpadded or rows-curriculum.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The run's folder, which then loads as a model.")
    ],
    recipe: Annotated[
        str,
        typer.Option(help="fast, fast-2 (a narrow network, for a CPU) or paper."),
    ] = "fast",
    seed: Annotated[int, typer.Option(min=0, help="Sets the first weights and the data.")] = 0,
    steps: Annotated[int | None, typer.Option(min=1, help="Exactly this many updates.")] = None,
    snapshot_every: Annotated[
        int | None, typer.Option(min=1, help="Keep a model every so many updates.")
    ] = None,
    held_out: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Hold out these digits or rows instead of the usual."),
    ] = None,
    precision: Annotated[
        str | None, typer.Option(help="float32 or bfloat16; what suits the hardware.")
    ] = None,
    compiled: Annotated[
        bool | None,
        typer.Option(
            "--compile/--no-compile", help="Compile the update; by default, long runs on a GPU."
        ),
    ] = None,
    device: shared.Device = None,
    json: shared.Json = False,
    start: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Begin from this model's weights.")
    ] = None,
    plugin: shared.Plugin = None,
    data_seed: Annotated[
        int | None, typer.Option(min=0, help="Sets the data, so that --seed sets only the weights.")
    ] = None,
    minutes: shared.Minutes = None,
) -> None:
    """Train a model. The same command again resumes."""
    from sudoku_interp.tasks.conditions import get_condition

    chosen = get_condition(condition)
    if held_out is not None:
        if not re.fullmatch(r"\s*[0-9]+([\s,]+[0-9]+)*\s*", held_out):
            raise InputError(f"--held-out takes numbers such as 4,5; got {held_out!r}.")
        values = tuple(map(int, re.findall(r"[0-9]+", held_out)))
        chosen = replace(chosen, split=replace(chosen.split, values=values))
    with shared.importing_torch():
        from sudoku_interp.training import run

    options: dict[str, Any] = {
        "recipe": recipe,
        "seed": seed,
        "steps": steps,
        "precision": precision,
        "compiled": compiled,
        "start": start,
        "data_seed": data_seed,
        "minutes": minutes,
    }
    try:
        record = run.train(
            chosen, out, snapshot_every=snapshot_every, device=device, **options
        ).provenance
    except KeyboardInterrupt:
        shared.note("Stopped. The same command resumes from the last save.")
        raise typer.Exit(130) from None
    assert record is not None
    if not record.scores:
        shared.note(f"Time is up at update {record.updates}. The same command resumes.")
        raise typer.Exit(shared.UNFINISHED)
    if json:
        shared.print_json(
            {
                "model": str(record),
                "out": str(out),
                "updates": record.updates,
                "scores": record.scores,
            }
        )
    else:
        shared.say(
            f"{record} is trained, after {record.updates} updates in {record.precision}: {out}"
        )
        shared.print_scores(record.scores)
