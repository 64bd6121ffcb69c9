from json import loads
from pathlib import Path
from typing import Annotated

import typer

from sudoku_interp.cli import shared

_ROWS_SHOWN = 60


def sweep(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml", help="The trainings or probes.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The sweep's folder, in place of the file's.")
    ] = None,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster, such as HOST:6379 or auto.")
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Run at most this many at once.")] = None,
    retries: Annotated[int, typer.Option(min=0, help="Restarts of a killed worker.")] = 2,
    device: shared.Device = None,
    json: shared.Json = False,
    plugin: shared.Plugin = None,
    minutes: shared.Minutes = None,
) -> None:
    """Run a grid of trainings or probes. The same command again resumes."""
    with shared.importing_torch():
        from sudoku_interp.sweeps import run

    try:
        result = run.sweep(
            file,
            out,
            address=address,
            device=device,
            jobs=jobs,
            retries=retries,
            plugins=plugin or (),
            minutes=minutes,
        )
    except KeyboardInterrupt:
        shared.note("Stopped. The same command resumes.")
        raise typer.Exit(130) from None
    table, path = result.table, result.folder / "table.csv"
    if json:
        summary = {
            "ran": result.ran,
            "skipped": result.skipped,
            "failed": result.failed,
            "left_out": result.left_out,
            "unfinished": result.unfinished,
        }
        rows = loads(table.to_json(orient="records", double_precision=12))
        shared.print_json({"table": str(path), **summary, "rows": rows})
    else:
        shown = table[table["part"].fillna("all") == "all"] if "part" in table else table
        hidden = ["condition", "model", "probe", "seed", "part", "final_low", "final_high"]
        shown = shown.drop(columns=hidden + ["low", "high"] * ("part" in table), errors="ignore")
        if len(shown):
            options = {"index": False, "max_rows": _ROWS_SHOWN, "max_cols": 12, "na_rep": ""}
            shared.say(shown.to_string(float_format="{:.4g}".format, **options))  # type: ignore[call-overload]
        shared.say(
            f"{len(result.ran)} ran, {len(result.skipped)} were finished already and "
            f"{len(result.failed)} failed. All {len(table)} rows are in {path}."
        )
        for name, reason in result.failed.items():
            shared.say(f"{name} failed: {reason}")
    if result.failed:
        raise typer.Exit(1)
    if result.unfinished:
        shared.note(f"Time is up, with {len(result.unfinished)} to go. The same command resumes.")
        raise typer.Exit(shared.UNFINISHED)
