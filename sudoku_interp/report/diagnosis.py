"""A diagnosis, and its folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Self, cast

from sudoku_interp.diagnosis.records import Report
from sudoku_interp.engine.result import Result
from sudoku_interp.errors import InputError, printable
from sudoku_interp.report.narrator import write_headline
from sudoku_interp.report.page import render_report, render_summary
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
    """What `localise` found: the headline, the whole report, and each probe's result."""

    #: The content of `report.json`.
    report: dict[str, Any]
    #: Each probe's full result, by name.
    results: dict[str, Result]

    @property
    def headline(self) -> str:
        """At most 90 words on what fails, which component causes it, and how sure that is."""
        # Reports before format 3 stored none.
        return self.report.get("headline") or write_headline(cast(Report, self.report))

    @property
    def finding(self) -> str:
        return "\n\n".join(self.report["finding"])

    @property
    def verdict(self) -> str:
        return str(self.report["verdict"])

    def to_html(self) -> str:
        """The whole report as one page that needs no network."""
        return render_report(cast(Report, self.report), self.headline, self.results)

    def save(self, folder: files.PathLike, *, overwrite: bool = False) -> None:
        """Write `report.json`, `report.html`, and each probe's result under `probes/`."""
        path = Path(folder).expanduser()
        _check_folder(path, overwrite)
        page = self.to_html()
        for name, result in self.results.items():
            result.save(path / "probes" / f"{name}.safetensors", overwrite=True)
        files.write_bytes(path / "report.html", page.encode())
        content = {"headline": self.headline, **self.report, "probes": list(self.results)}
        files.write_json(path / "report.json", "report", content)

    @classmethod
    def load(cls, folder: files.PathLike) -> Self:
        path = Path(folder).expanduser()
        report = files.read_json(path / "report.json", "report")
        names = [Path(name).name for name in report.pop("probes", [])]
        return cls(report, {n: Result.load(path / "probes" / f"{n}.safetensors") for n in names})

    def __repr__(self) -> str:
        return printable(f"{self.headline}\n\n{self.finding}")

    def _repr_html_(self) -> str:
        return render_summary(self.headline, self.report["finding"], self.report.get("mechanism"))
