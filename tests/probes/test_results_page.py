import shutil
import sys

import pandas as pd
import pytest
import tables
from conftest import ROOT

PAGE, RESULTS = ROOT / "probes/reproduction/README.md", ROOT / "probes/reproduction/results"


def test_the_page_shows_the_results_as_they_are():
    page = PAGE.read_text()
    assert tables.updated(page, RESULTS) == page
    recorded = {path.stem for path in (RESULTS / "study/records").glob("*.json")}
    assert set(pd.read_csv(RESULTS / "study/table.csv")["job"]) == recorded


def test_a_changed_score_changes_its_row_alone(tmp_path):
    for name in ("study", "stand-in", "figures"):
        shutil.copytree(RESULTS / name, tmp_path / name)
    page, table = PAGE.read_text(), pd.read_csv(RESULTS / "study/table.csv")
    changed = table["condition"] == "all-direct"
    table.loc[changed, ["final_answer", "whole_sequence", "updates"]] = 0.5, 0.25, 1200
    table.to_csv(tmp_path / "study/table.csv")
    pairs = zip(page.splitlines(), tables.updated(page, tmp_path).splitlines(), strict=True)
    expected = "| `all-direct` | 50.0 | 50.0 | 25.0 | 25.0 | 1,200 |"
    assert [new for old, new in pairs if old != new] == [expected]


def test_a_page_that_lacks_a_table_is_refused_and_kept(tmp_path, monkeypatch, capsys):
    page, text = tmp_path / "page.md", PAGE.read_text().replace("| condition | final", "| final")
    page.write_text(text)
    monkeypatch.setattr(sys, "argv", ["tables.py", "--page", str(page)])
    with pytest.raises(SystemExit):
        tables.main()
    assert "no table headed | condition" in capsys.readouterr().err
    assert page.read_text() == text
