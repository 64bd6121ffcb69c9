"""The GPU job's bookkeeping. `make gpu-rehearsal` runs the job itself."""

import json
import time

import gpu_files
import numpy as np
import pytest
from gpu_collect import RESULTS, collect
from gpu_pack import copy_code, pack
from gpu_run import Part, run_parts

from sudoku_interp.storage.files import read_arrays, write_arrays

NAME = gpu_files.CONDITIONS[0]
GOOD, BAD = (["-c", f"print('ran'); raise SystemExit({status})"] for status in (0, 1))
LONG = ["-c", "import time; time.sleep(600)"]


def run(parts, folder, seconds=600, code="a"):
    about = {"code": code, "rehearsal": False}
    return run_parts(parts, folder / "work", folder / "out", time.monotonic() + seconds, about)


def test_a_check_gets_one_try_for_each_version_of_the_code_and_a_run_gets_more(tmp_path):
    parts = {"check": Part(BAD, 600), "slow": Part(LONG, 0.1), "bad": Part(BAD), "good": Part(GOOD)}
    for code in "aab":
        outcomes = run(parts, tmp_path, code=code)
    assert list(outcomes.values()) == ["failed", "too slow", "failed", "passed"]
    tries = [(tmp_path / f"work/{name}.log").read_text().count("ran") for name in parts]
    assert tries == [2, 0, 3, 1]


def test_the_deadline_stops_a_part_and_the_results_are_there(tmp_path):
    outcomes = run({"long": Part(LONG), "late": Part(GOOD, 600)}, tmp_path, seconds=0.5)
    assert outcomes == {"long": "unfinished", "late": "unfinished"}
    assert not (tmp_path / "work/late.log").exists()
    assert gpu_files.read_summary(tmp_path / "out")["parts"]["long"]["seconds"] > 0
    assert run({"late": Part(GOOD, 600)}, tmp_path) == {"late": "passed"}


def returned(folder, done, rehearsal=False):
    """What a command leaves when its run has had `done` updates."""
    work, arrays = folder / f"work-{done}", {"weights": np.arange(1000.0)}
    write_arrays(work / "runs" / NAME / "state.safetensors", "run-state", {"done": done}, arrays)
    parts = {NAME: {"outcome": "unfinished", "seconds": done}}
    gpu_files.write_summary(work, {"rehearsal": rehearsal, "parts": parts})
    gpu_files.export(work, folder / f"out-{done}")
    return folder / f"out-{done}"


def test_a_run_comes_back_in_pieces_and_never_goes_backwards(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_files, "MOST_BYTES_A_FILE", 3000)
    first, second, third = (returned(tmp_path, done) for done in (10, 20, 30))
    assert [piece.stat().st_size <= 3000 for piece in first.glob("weights.*")] == [True] * 3
    (third / "weights.zip.1").unlink()
    for out in (first, second, first, third):
        collect(out, tmp_path / "work", tmp_path / "results")
    header, arrays = read_arrays(tmp_path / "work/runs" / NAME / "state.safetensors", "run-state")
    assert (header["done"], arrays["weights"].tolist()) == (20, list(range(1000)))
    assert gpu_files.read_summary(tmp_path / "results")["parts"][NAME]["seconds"] == 20
    assert "missing or damaged" in capsys.readouterr().out


def test_a_rehearsal_is_kept_out_of_the_results(tmp_path):
    with pytest.raises(SystemExit, match="is from a rehearsal"):
        collect(returned(tmp_path, 10, rehearsal=True), tmp_path / "work", RESULTS)
    with pytest.raises(SystemExit, match=r"has no results\.zip"):
        collect(tmp_path, tmp_path / "work", tmp_path / "results")


def test_packing_keeps_progress_and_other_people_s_folders(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/notes.txt").write_text("mine")
    with pytest.raises(SystemExit, match="holds other files"):
        pack(tmp_path)
    copy_code(tmp_path)
    version = json.loads((tmp_path / "version.json").read_text())
    (tmp_path / "benchmarks/stale.py").touch()
    copy_code(tmp_path)
    assert json.loads((tmp_path / "version.json").read_text())["code"] == version["code"]
    assert not (tmp_path / "benchmarks/stale.py").exists()
    assert (tmp_path / "work/notes.txt").read_text() == "mine"
    assert len(list(tmp_path.rglob("*.safetensors"))) == 2
