import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer

from sudoku_interp.cli import shared
from sudoku_interp.errors import printable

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
        typer.Option(
            min=2,
            max=100_000,
            help="Twins in each sweep, 32 unless given. More narrow the intervals.",
        ),
    ] = None,
    seed: shared.Seed = None,
    recipe: shared.Recipe = None,
    sample_seed: shared.SampleSeed = 0,
    transpose: shared.Transpose = False,
    device: shared.Device = None,
    json: shared.Json = False,
    thorough: Annotated[
        bool,
        typer.Option(
            "--thorough",
            help="Patch every head everywhere, and search longer for the circuit and the edit.",
        ),
    ] = False,
    plugin: shared.Plugin = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Print the whole finding after the headline.")
    ] = False,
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
    from sudoku_interp.report.diagnosis import claim_report_folder
    from sudoku_interp.report.localise import localise as diagnose

    folder = out.expanduser() if out else _new_folder(str(loaded.provenance or "model"))
    with claim_report_folder(folder, overwrite), _steps_shown(verbose) as progress:
        diagnosis = diagnose(
            loaded,
            grids,
            n_twins=twins,
            sample_seed=sample_seed,
            thorough=thorough,
            progress=progress,
            announce=None if json else _print_paragraph,
        )
        if choice:
            diagnosis.report["finding"].insert(0, choice)
        progress("the report")
        try:
            diagnosis.save(folder, overwrite=overwrite)
        except OSError:
            shared.note(repr(diagnosis))
            raise
    where = f"Report: {folder / 'report.html'}, with report.json beside it."
    if json:
        print((folder / "report.json").read_text("utf-8"), end="")
        return shared.note(where)
    _print_table(diagnosis.report)
    for paragraph in diagnosis.report["finding"] if verbose else filter(None, [choice]):
        _print_paragraph(paragraph)
    return shared.say(where + ("" if verbose else " --verbose prints more."))


@contextmanager
def _steps_shown(verbose: bool) -> Iterator[Callable[[str], None]]:
    """On a terminal each step replaces the last, so that the headline stays at the top."""
    from rich.console import Console
    from rich.text import Text

    if verbose or not (console := Console(stderr=True)).is_terminal or not sys.stdout.isatty():
        yield lambda step: shared.note(f"... {step}")
    else:
        with console.status("starting") as status:
            yield lambda step: status.update(Text(printable(step)))


def _print_paragraph(text: str) -> None:
    width = min(100, shutil.get_terminal_size((100, 24)).columns)
    shared.say(textwrap.fill(text, width, break_on_hyphens=False) + "\n")


def _print_table(report: Any) -> None:
    from sudoku_interp.diagnosis.components import evidence_of
    from sudoku_interp.report.sentences.cause import units_of
    from sudoku_interp.report.wording import percent, rate

    shared.say(f"{report['model']['name']}: {report['verdict']}")
    rows = [
        [
            "held out",
            "strict answers",
            "whole replies",
            "verdict",
            "components",
            "share (95% interval)",
        ]
    ]
    for case in report["cases"]:
        share = (evidence := evidence_of(case)) and evidence["recovery"]
        scores = (case[name] for name in ("final_answer", "whole_sequence"))
        accuracies = [rate(score["value"], 0) if score else "-" for score in scores]
        units = ", ".join(units_of(case))
        found = [case.get("verdict", "-"), units or "-", percent(share) if share else "-"]
        rows.append([case["name"], *accuracies, *found])
    if report["cases"]:
        shared.print_table(rows)
    print()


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
