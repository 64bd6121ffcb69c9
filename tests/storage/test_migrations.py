"""`stored/version-4` was written before scores were strict, and `stored/version-5` after."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import GRID, ROOT
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp.storage import files
from sudoku_interp.training.folder import RunFolder

OLD, NEW, NEWEST = (ROOT / "tests" / "stored" / f"version-{number}" for number in (4, 5, 6))
load = si.HookedSudokuTransformer.from_pretrained


def test_each_format_has_a_sample_at_its_present_version():
    texts = [path.read_bytes() for folder in (NEW, NEWEST) for path in folder.rglob("*.*")]
    for kind, version in files.VERSIONS.items():
        stamp = f'"format":"sudoku-interp/{kind}","format_version":{version},'.encode()
        assert any(stamp in text.translate(None, b"\\ \n") for text in texts), kind


@pytest.mark.parametrize(
    ("run", "logits", "scale"),
    [(OLD / "scaled-run", OLD / "scaled-logits.txt", 8), (NEW / "run", NEW / "logits.txt", 2)],
)
def test_a_run_keeps_its_slopes_and_trains_on(tmp_path, run, logits, scale):
    model, problem = load(run, device="cpu"), si.HiddenSingle(GRID, (1, 2), 3, "row")
    expected = torch.tensor(np.loadtxt(logits), dtype=torch.float32)
    assert_close(model(model.to_tokens(problem))[0, 51], expected, atol=1e-4, rtol=0)
    assert model.cfg.alibi_scale == model.provenance.condition.alibi_scale == scale

    folder = shutil.copytree(run, tmp_path / "run")
    condition = replace(si.CONDITIONS["digits-alibi"], alibi_scale=scale)
    longer = si.train(condition, folder, recipe="tiny", steps=6, progress=False)
    assert longer.cfg == replace(model.cfg, device=longer.cfg.device)
    assert longer.provenance.experience == model.provenance.experience
    curve = RunFolder(folder).curve()
    assert None not in curve["usual_within"]
    assert (curve["within"][0] is None) == (scale == 8)


def test_old_scores_are_named_as_the_usual_ones():
    scores = load(OLD / "scaled-run").provenance.scores
    assert "usual_held_out/digit 4" in scores
    assert not {"within", "held_out"} & scores.keys()


def test_what_an_earlier_training_showed_a_model_is_kept_or_unknown():
    assert si.evaluate(load(NEW / "run"), n=2).held_out == "digit 5"
    tuned = load(OLD / "tuned.safetensors")
    with pytest.raises(si.InputError, match="declare_training"):
        si.evaluate(tuned, n=2)
    assert tuned.declare_training("all-stepwise").provenance.edits == ["fine-tuned * for 1 updates"]


@pytest.mark.parametrize("stored", [OLD, NEW])
def test_a_sweeps_rows_say_which_problems_they_are_of(tmp_path, stored):
    folder = shutil.copytree(stored / "sweep", tmp_path / "sweep")
    result = si.sweep(folder / "grid.toml", progress=False)
    assert (len(result.skipped), result.ran) == (3, [])
    rows = result.table.query("part == 'all'").dropna(subset="problems")
    sets = rows.groupby("job", sort=False)["set"].agg(set).tolist()
    assert sets[0] == {"within", "held_out", "usual_within", "usual_held_out"}
    assert sets[1:] == [{"usual_within", *["within"] * (stored == NEW)}, {"within"}]
    assert (rows["set"].str.startswith("usual") == (rows["problems"] == "usual")).all()


@pytest.mark.parametrize(("stored", "kind"), [(OLD, "not recorded"), (NEW, "strict")])
def test_results_open_and_draw(stored, kind):
    found = {path.stem: si.Result.load(path) for path in (stored / "results").iterdir()}
    assert found["evaluation"].to_frame()["problems"][0] == kind
    assert found["comparison"].to_frame()["control"].isna().all() == (stored == OLD)
    assert len(found["edges"].circuit(46)) == 46
    assert all("<img" in result._repr_html_() for result in found.values())


def test_a_reports_final_answers_are_strict_or_absent():
    old, new = (si.Diagnosis.load(path / "report") for path in (OLD.parent / "version-3", NEW))
    raw = json.loads((OLD.parent / "version-3/report/report.json").read_text())["cases"][0]
    case = old.report["cases"][0]
    assert (case["final_answer"], case["usual_final_answer"]) == (None, raw["final_answer"])
    assert "Strict Hidden Singles" not in old.to_html()
    assert new.report["cases"][0]["final_answer"]["value"] < 0.8
    assert "Strict Hidden Singles" in new.to_html()


def test_an_earlier_report_on_columns_keeps_its_numbers_but_compares_no_attention():
    diagnosis = si.Diagnosis.load(NEW / "report-columns")
    assert diagnosis.report["cases"][0]["attention"]["blocker"]["loss"]["clear"]
    assert "attention falls" in diagnosis.finding
    page = diagnosis.to_html()
    assert "attention falls" not in page
    assert "attention to the blocker" not in page
    assert "their attention is not compared" in page
    assert "unmatched" not in si.Diagnosis.load(NEW / "report").report["puzzles"]


def test_a_stored_explorer_keeps_its_trained_problem():
    found = si.Exploration.load(NEWEST / "explorer.safetensors")
    assert found.held_out_digits == [[1, 2, 3, 4, 5, 6]]
    assert "Nearest trained problem" in found._repr_html_()
