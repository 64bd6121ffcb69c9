import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from conftest import GRID, ROOT, tiny_model
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp import HookedSudokuTransformer, InputError
from sudoku_interp.storage import files
from sudoku_interp.storage.checkpoints import read_checkpoint

STORED = ROOT / "tests" / "stored" / "version-1"
PROBLEM = si.HiddenSingle(GRID, (1, 2), 3, "row")


def test_a_checkpoint_keeps_weights_and_config(tmp_path):
    model = tiny_model("pre", "alibi", alibi_scale=4.0, final_norm=False)
    model.save(tmp_path / "m")
    loaded = HookedSudokuTransformer.from_pretrained(tmp_path / "m", fold_ln=False, device="cpu")
    assert not loaded.training
    assert loaded.cfg == model.cfg
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    with pytest.raises(InputError, match="exists already"):
        model.save(tmp_path / "m")


def test_damaged_foreign_and_newer_checkpoints_are_refused(tmp_path, model, monkeypatch):
    model.save(tmp_path / "good")
    (tmp_path / "truncated").write_bytes((tmp_path / "good").read_bytes()[:-40])
    safetensors.numpy.save_file({"w": np.zeros(3)}, tmp_path / "foreign")
    torch.save({}, tmp_path / "pickled")
    checkpoint = read_checkpoint(tmp_path / "good")
    checkpoint.config["d_mlp"] = 7
    checkpoint.write(tmp_path / "misfit")
    with monkeypatch.context() as patch:
        patch.setitem(files.VERSIONS, "checkpoint", 99)
        model.save(tmp_path / "newer")
    messages = {
        "truncated": "truncated",
        "foreign": "not a sudoku-interp checkpoint",
        "pickled": "not a safetensors file",
        "misfit": "do not fit",
        "newer": "version 99.*Upgrade",
        "absent": "no model at",
        "": "holds no model.safetensors",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            HookedSudokuTransformer.from_pretrained(tmp_path / name)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    files.write_bytes(tmp_path / "f", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        files.write_bytes(tmp_path / "f", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


RESULTS = {
    "evaluation": lambda m: si.evaluate(m, n=6),
    "one attention": lambda m: si.attention_patterns(m, PROBLEM),
    "many attention": lambda m: si.attention_patterns(m, si.hidden_singles(4, steps=False)),
    "figure 2": lambda m: si.figure_2(m, PROBLEM),
    "twin patching": lambda m: si.patch_layouts(m, si.make_twins(2), si.make_sites(m, "row")),
    "group patching": lambda m: si.patch(
        m, si.Pairs(PROBLEM.rotate(), PROBLEM), [si.make_sites(m, "row")]
    ),
    "paths": lambda m: si.patch_paths(m, si.Pairs(PROBLEM.rotate(), PROBLEM)),
    "rotation": lambda m: si.digit_rotation(m, si.naked_singles(2)),
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_save_load_and_draw_themselves(tmp_path, model, name):
    with si.allow_unseen_formats():
        result = RESULTS[name](model.declare_training("digits-unpadded"))
    result.save(tmp_path / "r")
    loaded = type(result).load(tmp_path / "r")
    pd.testing.assert_frame_equal(loaded.to_frame(), result.to_frame())
    assert loaded._repr_html_() == result._repr_html_()
    assert "data:image/png;base64,iVBOR" in loaded._repr_html_()
    other = si.Evaluation if name != "evaluation" else si.PatchResult
    with pytest.raises(InputError, match=f"not a {other.__name__}"):
        other.load(tmp_path / "r")


def test_grids_problems_and_replies_draw_themselves(model):
    for thing in (GRID, PROBLEM, si.naked_singles(1)[0], model.solve(PROBLEM)):
        page = thing._repr_html_()
        assert "data:image/png" in page
        assert "<SOS>" not in page


def test_a_version_1_checkpoint_gives_the_logits_that_it_gave():
    model = HookedSudokuTransformer.from_pretrained(STORED / "run", device="cpu")
    expected = torch.tensor(np.loadtxt(STORED / "logits.txt"), dtype=torch.float32)
    assert_close(model(model.to_tokens(PROBLEM))[0, 51], expected, atol=1e-4, rtol=0)
    assert model.provenance.condition == si.CONDITIONS["digits-unpadded"]


def test_a_version_2_checkpoint_keeps_its_own_digits_and_edits():
    folder = STORED.parent / "version-2"
    model = HookedSudokuTransformer.from_pretrained(folder / "edited.safetensors", device="cpu")
    expected = torch.tensor(np.loadtxt(folder / "logits.txt"), dtype=torch.float32)
    assert_close(model(model.to_tokens(PROBLEM))[0, 51], expected, atol=1e-4, rtol=0)
    assert str(model.provenance) == "digits-own-tokens seed 0, edited"


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"d_mlp": 10**12}, "the limit is 500,000,000"),
        ({"d_mlp": 5_000_000}, "too few weights"),
        ({"n_layers": 10**9}, "n_layers must be"),
        ({"n_heads": 10**6, "d_head": 1}, "n_heads must be"),
        ({"srl_labels": 10**12}, "srl_labels must be"),
    ],
)
def test_a_header_cannot_ask_for_a_huge_model(tmp_path, model, sizes, message):
    model.save(tmp_path / "m")
    checkpoint = read_checkpoint(tmp_path / "m")
    checkpoint.config.update(sizes)
    checkpoint.write(tmp_path / "m")
    with pytest.raises(InputError, match=message):
        HookedSudokuTransformer.from_pretrained(tmp_path / "m")


def test_huge_files_are_refused_unread(tmp_path):
    with (tmp_path / "report.json").open("wb") as sparse:
        sparse.truncate(9_000_000_000)
    with pytest.raises(InputError, match="9,000 MB; the limit is 200 MB"):
        si.Diagnosis.load(tmp_path)
    with pytest.raises(InputError, match="the limit is 8,000 MB"):
        HookedSudokuTransformer.from_pretrained(tmp_path / "report.json")
    (tmp_path / "report.json").unlink()


def test_a_report_opens_in_a_process_that_has_run_no_probe():
    code = "import sys, sudoku_interp as si; print(len(si.Diagnosis.load(sys.argv[1]).results))"
    done = subprocess.run(
        [sys.executable, "-c", code, STORED / "report"], capture_output=True, text=True
    )
    assert done.stdout == f"{len(list((STORED / 'report' / 'probes').iterdir()))}\n", done.stderr


ROTARY = replace(
    si.CONDITIONS["digits-unpadded"], name="rotary", positions="rotary", grid_sees_prompt=True
)


@pytest.mark.parametrize(
    ("version", "condition"),
    [(1, "digits-unpadded"), (2, "digits-unpadded"), (3, "digits-own-tokens"), (4, ROTARY)],
)
def test_a_stored_run_trains_on(tmp_path, version, condition):
    folder = shutil.copytree(STORED.parent / f"version-{version}" / "run", tmp_path / "run")
    model = si.train(condition, folder, recipe="tiny", steps=6, progress=False)
    assert model.provenance.updates == 6


def test_a_version_3_checkpoint_keeps_its_positions_and_its_mask():
    folder = STORED.parent / "version-4"
    model = HookedSudokuTransformer.from_pretrained(folder / "run", device="cpu")
    expected = torch.tensor(np.loadtxt(folder / "logits.txt"), dtype=torch.float32)
    assert_close(model(model.to_tokens(PROBLEM))[0, 51], expected, atol=1e-4, rtol=0)
    assert model.provenance.condition == ROTARY


def test_a_version_2_result_keeps_its_interventions():
    result = si.PatchResult.load(STORED.parent / "version-4" / "patching.safetensors")
    assert len(result.to_frame()) == 2
    assert "N3" in str(result.to_frame()["site"][0])


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_sweep_is_still_finished(tmp_path, version):
    stored = STORED.parent / f"version-{version}" / "sweep"
    folder = shutil.copytree(stored, tmp_path / "sweep")
    result, table = si.sweep(folder / "grid.toml", progress=False), "grid-results/table.csv"
    assert (result.ran, result.skipped) == ([], ["digits-srl-seed0"])
    before, now = (pd.read_csv(each / table) for each in (stored, folder))
    pd.testing.assert_frame_equal(
        now[before.columns].drop(columns="set"), before.drop(columns="set")
    )
    assert now["set"].unique().tolist()[:2] == ["usual_within", "usual_held_out"]


@pytest.mark.parametrize(
    ("name", "kind", "rows"),
    [
        ("lens", si.LensResult, 3),
        ("probe", si.ProbeResult, 3),
        ("exploration", si.Exploration, 6),
        ("circuit", si.CircuitResult, 4),
        ("contexts", si.ContextResult, 8),
        ("matches", si.MatchResult, 12),
        ("split", si.SplitResult, 6),
    ],
)
def test_version_1_results_open_and_draw(name, kind, rows):
    result = kind.load(STORED / "results" / f"{name}.safetensors")
    assert len(result.to_frame()) == rows
    assert len(result._repr_html_()) > 1000


def test_a_version_2_report_opens_with_its_hypotheses_circuit_and_edit():
    diagnosis = si.Diagnosis.load(STORED.parent / "version-2" / "report")
    assert len(diagnosis.results["hypotheses-digit-5"].to_frame()) == 4
    page = diagnosis.to_html()
    assert all(title in page for title in ("Addressing", "The circuit", "The edit"))
    assert "headline" not in diagnosis.report
    assert "L0H7" in diagnosis.headline


def test_a_version_3_report_opens_with_its_headline_mechanism_and_explorer():
    diagnosis = si.Diagnosis.load(STORED.parent / "version-3" / "report")
    assert diagnosis.headline == diagnosis.report["headline"]
    assert diagnosis.results["explorer"].patches[0][0]["layer"] == 0
    assert all(part in diagnosis.to_html() for part in ('id="mechanism"', "si-explorer"))


def test_a_version_1_report_opens_with_every_kind_of_result():
    diagnosis = si.Diagnosis.load(STORED / "report")
    kinds = {
        si.Evaluation,
        si.AttentionResult,
        si.RotatedAttention,
        si.PatchResult,
        si.RotationResult,
    }
    assert {type(result) for result in diagnosis.results.values()} == kinds
    assert all(len(result.to_frame()) for result in diagnosis.results.values())
    assert diagnosis.verdict in diagnosis.to_html()
    assert len(si.PathResult.load(STORED / "paths.safetensors").to_frame()) == 12


def test_a_write_waits_for_a_reader_as_windows_requires(tmp_path, monkeypatch):
    replace, refusals = Path.replace, [PermissionError("in use")] * 2

    def locked_at_first(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", locked_at_first)
    files.write_bytes(tmp_path / "metrics.jsonl", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]
