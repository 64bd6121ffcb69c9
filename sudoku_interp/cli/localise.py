import re
import shutil
import textwrap
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from sudoku_interp.cli import shared

_DEFAULT = "digits-unpadded"


def localise(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="[MODEL]",
            help=f"A shipped name, a run folder or a checkpoint; "
            f"the {_DEFAULT} seed that fails most unless given.",
        ),
    ] = None,
    puzzles: shared.Puzzles = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where the report goes; a new folder in reports/ unless given."
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a report in DIR.")
    ] = False,
    twins: Annotated[
        int | None,
        typer.Option(min=2, max=100_000, help="Twins in each sweep. More narrow the intervals."),
    ] = None,
    seed: shared.Seed = None,
    recipe: shared.Recipe = None,
    sample_seed: shared.SampleSeed = 0,
    transpose: shared.Transpose = False,
    device: shared.Device = None,
    json: shared.Json = False,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Take several minutes, for larger samples.")
    ] = False,
    plugin: shared.Plugin = None,
) -> None:
    """Diagnose one model, and write report.html and report.json."""
    from sudoku_interp.storage.shipped import most_failing

    grids, choice = shared.load_puzzles(puzzles, transpose), None
    if model is None and seed is None:
        seed = most_failing(_DEFAULT, recipe).provenance.seed
        choice = (
            f"No model was named, so this is {_DEFAULT} seed {seed}, "
            "the shipped unpadded seed that fails most."
        )
    loaded = shared.load_model(model or _DEFAULT, seed, recipe, device)
    from sudoku_interp.diagnosis.localise import localise as diagnose
    from sudoku_interp.diagnosis.report import claim_report_folder

    folder = out.expanduser() if out else _new_folder(str(loaded.provenance or "model"))
    with claim_report_folder(folder, overwrite):
        diagnosis = diagnose(
            loaded,
            grids,
            n_twins=twins,
            sample_seed=sample_seed,
            thorough=thorough,
            progress=lambda step: shared.note(f"... {step}"),
        )
        if choice:
            diagnosis.report["finding"].insert(0, choice)
        shared.note("... the report")
        try:
            diagnosis.save(folder, overwrite=overwrite)
        except OSError:
            shared.note(diagnosis.finding)
            raise
    where = f"Report: {folder / 'report.html'}, with report.json beside it."
    if json:
        print((folder / "report.json").read_text("utf-8"), end="")
        return shared.note(where)
    title = (
        f"{diagnosis.report['model']['name']}: {diagnosis.verdict}. Brackets hold 95% intervals."
    )
    width = min(100, shutil.get_terminal_size((100, 24)).columns)
    for paragraph in (title, *diagnosis.report["finding"]):
        print(textwrap.fill(paragraph, width, break_on_hyphens=False), end="\n\n")
    return print(where)


def _new_folder(name: str) -> Path:
    """Making the folder claims it, even against another command that starts at the same time."""
    stem, parent = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:80], Path("reports")
    parent.mkdir(exist_ok=True)
    for number in count(1):
        folder = parent / (f"{stem}-run-{number}" if number > 1 else stem)
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
