"""A diagnosis, and its folder."""

import html
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from sudoku_interp.errors import InputError
from sudoku_interp.interp.result import Result
from sudoku_interp.storage import files

REPORT_FILES = ("report.json", "report.html")


def check_report_folder(folder: files.PathLike, overwrite: bool) -> None:
    if Path(folder).exists() and not Path(folder).is_dir():
        raise InputError(f"{folder} is a file; a report needs a folder.")
    if not overwrite and any((Path(folder) / name).exists() for name in REPORT_FILES):
        raise InputError(
            f"{folder} already holds a report. Name another folder, or pass --overwrite "
            "(overwrite=True in Python)."
        )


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
        from sudoku_interp.views.report import render_report

        return render_report(self)

    def save(self, folder: files.PathLike, *, overwrite: bool = False) -> None:
        """Write `report.json`, `report.html`, and each probe's result under `probes/`."""
        path = Path(folder).expanduser()
        check_report_folder(path, overwrite)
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
