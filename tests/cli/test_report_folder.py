"""The folder into which the command `localise` writes."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from sudoku_interp.cli.app import app
from sudoku_interp.cli.localise import _new_folder
from sudoku_interp.report.diagnosis import claim_report_folder


def test_localise_claims_its_folder_before_any_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert _new_folder("a b") != _new_folder("a b")
    monkeypatch.setattr("sudoku_interp.report.localise.localise", pytest.fail)
    with claim_report_folder(tmp_path / "out", overwrite=False):
        done = CliRunner().invoke(app, ["localise", "--recipe", "fast-2", "--out", "out"])
    assert "another process is writing a report" in str(done.exception)

    def read_only(path):
        raise PermissionError(13, "Permission denied", str(path))

    monkeypatch.setattr(Path, "touch", read_only)
    assert isinstance(
        CliRunner().invoke(app, ["localise", "--recipe", "fast-2", "--out", "out"]).exception,
        PermissionError,
    )
