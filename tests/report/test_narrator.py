"""The sentences of a report."""

import copy
import html
import json
import re

import pytest
from conftest import ROOT

import sudoku_interp as si
from sudoku_interp.report.narrator import narrate, write_finding, write_headline, write_paragraphs

Model = si.HookedSudokuTransformer


@pytest.fixture(scope="module")
def stored():
    return si.Diagnosis.load(ROOT / "tests/stored/version-3/report").report


@pytest.mark.slow
def test_the_headline_comes_early_and_follows_the_attention_that_is_measured():
    model, heard = Model.from_pretrained("digits-unpadded", 3, recipe="fast-2"), []
    found = si.localise(model, n_twins=4, progress=heard.append, announce=heard.append)
    assert heard.index(found.headline) < heard.index("digit rotation")
    assert len(found.headline.split()) <= 90
    assert re.findall(r"L\dH\d", found.headline)[0] == "L0H1"
    assert "carries trained digits" in found.headline
    assert "L2H0 then misses" in found.finding
    assert "word 2: the digit in Naked Singles" in found.headline
    assert "but goal_cell in Hidden Singles" in found.headline
    for prompt in found.report["mechanism"]["prompts"]:
        total = sum(prompt["attention"]) + prompt["on_grid"] + prompt["on_reply"]
        assert total == pytest.approx(1, abs=1e-4)
    loss = found.report["cases"][0]["attention"]["blocker"]["loss"]
    steps = {step["name"]: step for step in found.report["circuit"]["steps"]}
    assert steps["L2H0 at readout"]["within"] == pytest.approx(loss["within"], abs=1e-5)


def test_the_headline_says_what_the_numbers_say(stored):
    report = copy.deepcopy(stored)
    assert "The cause is head L0H0." in write_headline(report)
    assert "L1H0 then misses" in write_headline(report)
    report["mechanism"]["symptom"] = None
    assert "Digit 4 has the same cause." in write_headline(report)
    report["cases"][1]["repair"]["components"][0]["head"] = 4
    assert "symptom" not in write_headline(report)
    assert "Digit 4 is traced to L0H4." in write_headline(report)
    report["cases"][0]["verdict"] = "distributed"
    assert "The cause is distributed" in write_headline(report)
    report["cases"][0]["verdict"] = "not localised"
    assert "could not trace" in write_headline(report)


@pytest.mark.parametrize("version", [1, 2, 3, 5])
def test_the_headline_the_finding_and_the_page_have_the_same_sentences(version):
    diagnosis = si.Diagnosis.load(ROOT / f"tests/stored/version-{version}/report")
    report = diagnosis.report
    finding = " ".join(write_finding(report))
    assert all(each in finding for each in re.split(r"(?<=\.) ", write_headline(report)))
    page = html.unescape(si.Diagnosis(report, {}).to_html())
    # The page draws the intervals as bars, and tells a case that agrees with another in brief.
    topics = {"Accuracy", "Patching", "Cause", "Circuit", "Edit", "Method"}
    told = [text for (topic, _), text in write_paragraphs(report).items() if topic in topics]
    assert len(told) >= 2
    assert [text for text in told if text not in page] == []


def test_a_sentence_changes_with_its_record_and_no_other_does(stored):
    report = copy.deepcopy(stored)
    report["cases"][1]["repair"]["recovery"] = {"value": 0.81, "low": 0.72, "high": 0.93}
    (changed,) = set(narrate(report)) - set(narrate(stored))
    assert (changed.topic, changed.case, changed.rank) == ("Patching", "digit 4", None)
    assert "closes 81% (95% interval: 72 to 93) of digit 4's" in changed.text
    assert changed.text.endswith("-logit gap.")


def test_a_version_1_report_is_told_with_the_verdict_that_it_kept(tmp_path):
    old = json.loads((ROOT / "tests/stored/version-2/report/report.json").read_text())
    for case in old["cases"]:
        case["repair"]["verdict"] = case.pop("verdict")
    del old["circuit"], old["edit"]
    (tmp_path / "report.json").write_text(json.dumps(old | {"format_version": 1, "probes": []}))
    assert "The cause is in L0H7 and L2H3." in si.Diagnosis.load(tmp_path).headline


def test_a_long_headline_drops_the_other_cases_first(stored):
    report = copy.deepcopy(stored)
    report["cases"] *= 2
    headline = write_headline(report)
    assert len(headline.split()) <= 90
    assert all(part in headline for part in ("Sudoku", "The cause is", "95% interval"))
    assert headline.count("same cause") < 3
