import sys

import pandas as pd
import pytest
import tables
from claims import with_strict_scores
from conftest import ROOT

PAGE = ROOT / "docs/results.md"
CLAIMS = ROOT / "probes/results/reproduction/claims.csv"
STUDY, STRICT = (ROOT / "probes/results" / name for name in ("study", "strict"))


def scores():
    return with_strict_scores(pd.read_csv(STUDY / "table.csv"), pd.read_csv(STRICT / "table.csv"))


def test_the_page_shows_the_results_as_they_are():
    page = PAGE.read_text()
    assert tables.updated(page, pd.read_csv(CLAIMS), scores()) == page
    for folder in (STUDY, STRICT):
        recorded = {path.stem for path in (folder / "records").glob("*.json")}
        assert set(pd.read_csv(folder / "table.csv")["job"]) == recorded


def test_a_changed_score_changes_its_row_alone():
    page, table = PAGE.read_text(), scores()
    changed = table["condition"] == "all-direct"
    table.loc[changed, "whole_sequence"] = 0.25
    table.loc[changed, "final_answer"] = 0.5 + table["seed"] / 10
    table.loc[changed & (table["set"] == "within"), "final_answer"] = 0.125
    after = tables.updated(page, pd.read_csv(CLAIMS), table)
    pairs = zip(page.splitlines(), after.splitlines(), strict=True)
    expected = "| `all-direct` | 5 | 70.0 | 25.0 | 1 | 50.0 | 12.5 |"
    assert [new for old, new in pairs if old != new] == [expected]


def test_a_page_that_lacks_a_table_is_refused_and_kept(tmp_path, monkeypatch, capsys):
    page, text = tmp_path / "page.md", PAGE.read_text().replace("| condition | seeds", "| seeds")
    page.write_text(text)
    monkeypatch.setattr(sys, "argv", ["tables.py", "--page", str(page)])
    with pytest.raises(SystemExit):
        tables.main()
    assert "no table headed | condition" in capsys.readouterr().err
    assert page.read_text() == text
