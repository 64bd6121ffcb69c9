"""Whole diagnoses, and the reports that they write."""

import html
import json
import re
from dataclasses import replace

import numpy as np
import pytest
from conftest import GRID, outside_data, tiny_recipe
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp import Grid, InputError
from sudoku_interp.diagnosis.cases import Case
from sudoku_interp.diagnosis.sources import make_sources
from sudoku_interp.diagnosis.steps import measure_accuracy, score_other_tasks
from sudoku_interp.diagnosis.study import Study
from sudoku_interp.report.narrator import write_headline
from sudoku_interp.report.wording import describe_component, describe_site
from sudoku_interp.storage.shipped import most_failing


def load(shipped):
    return si.HookedSudokuTransformer.from_pretrained(shipped.path, device="cpu")


@pytest.fixture(scope="module")
def failing():
    return load(most_failing("digits-unpadded", "fast-1"))


@pytest.fixture(scope="module")
def diagnosis(failing):
    return si.localise(failing, n_twins=6)


def test_it_finds_the_failing_digit_and_measures_a_repair(failing, diagnosis):
    case, scores = diagnosis.report["cases"][0], failing.provenance.scores
    assert case["falls"]
    assert scores[f"held_out/{case['name']}"]["whole_sequence"] < 0.85
    repair = case["repair"]
    assert 1 <= len(repair["components"]) <= 3
    assert repair["recovery"]["low"] < repair["recovery"]["value"] < repair["recovery"]["high"]
    assert repair["recovery"]["value"] > np.median(repair["random_sets"]["recoveries"]) + 0.1
    assert all(describe_component(part) in diagnosis.finding for part in repair["components"])


def test_the_later_steps_fill_in_the_records_and_leave_the_headline_true(diagnosis):
    assert write_headline(diagnosis.report) == diagnosis.headline
    for case in filter(lambda case: case["falls"], diagnosis.report["cases"]):
        sweep = diagnosis.results[case["sweep"]]
        assert sweep.directions == ["naked into hidden", "hidden into naked"]
        assert "Single heads were patched only" in sweep.notes[-1]
        assert case["hypotheses"]
        for check in ("random_sets", "recovery_on_all_lines", "loss_in_reverse", "with_strangers"):
            assert case["repair"][check]


@pytest.mark.slow
def test_its_scores_are_those_of_evaluate_in_their_order(failing):
    study = Study(failing, None, 2, 0, False, lambda step: None)
    measure_accuracy(study)
    score_other_tasks(study)
    expected = list(si.evaluate(failing, n=125).scores.items())
    assert list(study.report["accuracy"].items()) == expected
    assert list(study.results["accuracy"].scores.items()) == expected


def test_the_stored_sweep_is_exact_in_both_directions(failing, diagnosis):
    case = diagnosis.report["cases"][0]
    stored = diagnosis.results[case["sweep"]]
    twins = make_sources(None, 0).choose.twins(6, None, 1).with_digit(case["digit"])
    exact = si.patch_naked_into_hidden(failing, twins, stored.groups[::10])
    assert_allclose(stored.gap, exact.gap, atol=1e-3)
    assert_allclose(stored.effect[:, ::10], exact.effect, atol=1e-3)
    assert_allclose(stored.leakage[:, ::10], exact.leakage, atol=1e-3)


def test_the_default_is_32_twins_even_for_the_papers_network_on_a_cpu(monkeypatch):
    def stop(study):
        raise InterruptedError(study.n)

    monkeypatch.setattr("sudoku_interp.report.localise.FIRST_STEPS", [stop])
    with pytest.raises(InterruptedError, match=r"^32$"):
        si.localise(load(most_failing("digits-unpadded", "fast-3")))


@pytest.mark.slow
def test_it_weighs_hypotheses_traces_a_circuit_and_tries_an_edit(diagnosis):
    report, page = diagnosis.report, diagnosis.to_html()
    rows = report["cases"][0]["hypotheses"]
    assert [row["hypothesis"] for row in rows] == ["addressing", "transport", "matching", "context"]
    assert report["circuit"]["faithfulness"]["value"] > 0.3
    assert all(
        describe_site(step["name"]) in html.unescape(page) for step in report["circuit"]["steps"]
    )
    assert all(f"\n{part}" in diagnosis.finding for part in ("Cause, digit", "Circuit:", "Edit:"))
    before, after = (
        scores["held_out"] for scores in (report["accuracy"], report["edit"]["accuracy"])
    )
    assert report["edit"]["edits"]
    assert after["whole_sequence"] > before["whole_sequence"] + 0.1
    assert report["edit"]["accuracy"]["within"]["whole_sequence"] > 0.9


@pytest.mark.slow
def test_the_finding_follows_the_model_when_its_heads_are_renumbered(diagnosis):
    model = load(most_failing("digits-unpadded", "fast-1"))
    for name, weight in model.named_parameters():
        if ".attn." in name and not name.endswith("b_O"):
            weight.data = weight.data.roll(1, dims=0)
    before, after = diagnosis.report["cases"][0], si.localise(model, n_twins=6).report["cases"][0]
    assert after["attention"]["blocker"]["head"] == (before["attention"]["blocker"]["head"] + 1) % 4
    for old, new in zip(before["repair"]["components"], after["repair"]["components"], strict=True):
        assert new["head"] == (None if old["head"] is None else (old["head"] + 1) % 4)
        assert (new["layer"], new["role"], new["kind"]) == (old["layer"], old["role"], old["kind"])


def test_a_model_that_generalises_gets_no_failure():
    small = [m for m in si.shipped_models() if m.recipe in ("fast-1", "fast-2")]
    digits = [m for m in small if m.provenance.condition.split.kind == "digits"]
    best = max(digits, key=lambda m: m.provenance.scores["held_out"]["whole_sequence"])
    found = si.localise(load(best), n_twins=3)
    assert found.verdict == "no failure"
    assert not re.search(r"L\dH\d", found.headline + found.finding)
    assert "No failure was found" in found.headline


def test_the_report_saves_loads_and_needs_no_network(tmp_path, diagnosis):
    hostile = {**diagnosis.report["model"], "name": "<script>alert(1)</script>"}
    replace(diagnosis, report={**diagnosis.report, "model": hostile}).save(tmp_path)
    page, stored = (
        (tmp_path / "report.html").read_text(),
        json.loads((tmp_path / "report.json").read_text()),
    )
    assert "<script>alert" not in page
    assert "&lt;script&gt;alert" in page
    assert page.count("<figure") >= 6
    assert not re.search(
        r"""(src|href)=["']?(https?:)?//""", re.sub(r"(?s)<script.*</script>", "", page)
    )
    assert stored["format_version"] == 5
    assert stored["headline"] == diagnosis.headline
    assert si.Diagnosis.load(tmp_path).report["cases"] == diagnosis.report["cases"]
    with pytest.raises(InputError, match="already holds a report"):
        diagnosis.save(tmp_path)


QUICK = ["all-direct", "rows-hs-only", "columns-curriculum", "digits-simultaneous"]


@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in si.CONDITIONS
    ],
)
def test_it_runs_what_applies_to_any_condition(tmp_path, name):
    model = si.train(name, tmp_path, recipe=tiny_recipe(n_layers=1), steps=1, progress=False)
    found, condition = si.localise(model, n_twins=2), si.CONDITIONS[name]
    assert found.verdict == "not learned"
    assert ("held_out" in found.report["accuracy"]) != name.startswith("all")
    assert {"accuracy", "figure-2", "rotation"} <= set(found.results)
    assert any(key.startswith("patching") for key in found.results) == condition.has_subtasks
    assert ("never trained on Naked Singles" in found.finding) != condition.has_subtasks
    assert "si-explorer" in found.to_html()
    assert "has not learned" in found.headline


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rows-simultaneous", "columns-hs-only"])
def test_a_fall_on_rows_or_columns_with_no_gap_names_no_component(name, monkeypatch):
    """The model has learned every row and house; only its reported accuracy is made to fall."""
    model = si.HookedSudokuTransformer.from_pretrained("digits-unpadded", 1, recipe="fast-1")
    split = si.CONDITIONS[name].split
    model.declare_training(name)
    accuracy, trained = Case.accuracy, replace(split.trained, digits=(1, 2, 3, 6))
    monkeypatch.setattr(si.Split, "trained", trained)
    monkeypatch.setattr(Case, "accuracy", lambda *args: {**accuracy(*args), "falls": True})
    found = si.localise(model, n_twins=4)
    (case,) = found.report["cases"]
    assert case["name"] == str(split)
    assert case["attention"]["n"] == 16
    assert found.verdict in ("inconclusive", "not localised")
    assert case["name"] in found.to_html()


@pytest.mark.slow
def test_one_grid_is_enough_and_a_grid_without_twins_skips_them(failing):
    assert (
        "too few of your grids" in si.localise(failing, [GRID], n_twins=2).report["puzzles"]["use"]
    )
    found = si.localise(failing, [Grid([0] * 36)], n_twins=2)
    assert "exactly one blocker" in found.finding
    assert "Accuracy" in found.to_html()
    with pytest.raises(InputError, match="nothing to ask"):
        si.localise(failing, [Grid("123456456123231564564231312645645312")])


@pytest.mark.slow
def test_on_the_solo_puzzles(failing):
    found = si.localise(failing, si.read_grids(outside_data("solo") / "puzzles.tsv"))
    assert found.report["puzzles"]["given"] == 200
    assert found.report["cases"][0]["repair"]["random_sets"]["beaten"] >= 0.95
