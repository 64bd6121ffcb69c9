"""A diagnosis, and its folder."""

import html
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Self

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from sudoku_interp.diagnosis.figures import plot_repair, plot_shift
from sudoku_interp.diagnosis.finding import percent, rate
from sudoku_interp.engine.result import Result
from sudoku_interp.errors import InputError
from sudoku_interp.methods.attention_patterns import AttentionResult
from sudoku_interp.plotting.style import figure_html
from sudoku_interp.storage import files

REPORT_FILES = ("report.json", "report.html")


def _check_folder(folder: files.PathLike, overwrite: bool) -> None:
    if Path(folder).exists() and not Path(folder).is_dir():
        raise InputError(f"{folder} is a file; a report needs a folder.")
    if not overwrite and any((Path(folder) / name).exists() for name in REPORT_FILES):
        raise InputError(
            f"{folder} already holds a report. Name another folder, or pass --overwrite "
            "(overwrite=True in Python)."
        )


@contextmanager
def claim_report_folder(folder: Path, overwrite: bool) -> Iterator[None]:
    """Make the folder and keep other diagnoses out, so that no work is done for nothing."""
    _check_folder(folder, overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    # An old lock file can be opened even in a folder that takes no new files.
    with files.lock_folder(folder, "writing a report"), TemporaryFile(dir=folder):
        _check_folder(folder, overwrite)
        yield


@dataclass(frozen=True, repr=False)
class Diagnosis:
    #: The content of `report.json`.
    report: dict[str, Any]
    #: Each probe's full result, by name.
    results: dict[str, Result]

    @property
    def finding(self) -> str:
        return "\n\n".join(self.report["finding"])

    @property
    def verdict(self) -> str:
        return str(self.report["verdict"])

    def to_html(self) -> str:
        """The whole report as one page that needs no network."""
        return render_report(self)

    def save(self, folder: files.PathLike, *, overwrite: bool = False) -> None:
        """Write `report.json`, `report.html`, and each probe's result under `probes/`."""
        path = Path(folder).expanduser()
        _check_folder(path, overwrite)
        page = self.to_html()
        for name, result in self.results.items():
            result.save(path / "probes" / f"{name}.safetensors", overwrite=True)
        files.write_bytes(path / "report.html", page.encode())
        files.write_json(
            path / "report.json", "report", {**self.report, "probes": list(self.results)}
        )

    @classmethod
    def load(cls, folder: files.PathLike) -> Self:
        path = Path(folder).expanduser()
        report = files.read_json(path / "report.json", "report")
        names = [Path(name).name for name in report.pop("probes", [])]
        return cls(report, {n: Result.load(path / "probes" / f"{n}.safetensors") for n in names})

    def __repr__(self) -> str:
        return self.finding

    def _repr_html_(self) -> str:
        text = "".join(f"<p>{html.escape(paragraph)}</p>" for paragraph in self.report["finding"])
        return text + (self.results["figure-2"]._repr_html_() if "figure-2" in self.results else "")


def _picture(figure: Figure, description: str) -> Markup:
    return Markup(figure_html(figure, description))


def render_report(diagnosis: Diagnosis) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters.update(percent=percent, rate=rate)
    template = environment.from_string(
        (resources.files(__package__) / "report.html.jinja").read_text("utf-8")
    )
    shown, many, widget = (
        diagnosis.results.get("figure-2"),
        diagnosis.results.get("attention"),
        None,
    )
    if isinstance(shown, AttentionResult) and isinstance(many, AttentionResult):
        digit = next((case["digit"] for case in diagnosis.report["cases"] if case["digit"]), 1)
        widget = {
            "digit": digit,
            "html": Markup(shown.circuitsvis(many.blocker_layer, digit - 1).html),
        }
    explorer = diagnosis.results.get("explorer")
    return template.render(
        **diagnosis.report,
        results=diagnosis.results,
        picture=_picture,
        plot_repair=plot_repair,
        plot_shift=plot_shift,
        widget=widget,
        explorer=explorer and Markup(explorer._repr_html_()),
    )
