import sys

import pandas as pd
import pytest
import tables
from conftest import ROOT

PAGE = ROOT / "docs/results.md"
CLAIMS = ROOT / "probes/results/reproduction/claims.csv"
TABLE = ROOT / "probes/results/study/table.csv"


def test_the_page_shows_the_results_as_they_are():
    page, table = PAGE.read_text(), pd.read_csv(TABLE)
    assert tables.updated(page, pd.read_csv(CLAIMS), table) == page
    recorded = {path.stem for path in (ROOT / "probes/results/study/records").glob("*.json")}
    assert set(table["job"]) == recorded


def test_a_changed_score_changes_its_row_alone():
    page, table = PAGE.read_text(), pd.read_csv(TABLE)
    table.loc[table["job"] == "all-direct-seed0", ["updates", "whole_sequence"]] = 1234, 0.25
    after = tables.updated(page, pd.read_csv(CLAIMS), table)
    pairs = zip(page.splitlines(), after.splitlines(), strict=True)
    assert [new for old, new in pairs if old != new] == ["| `all-direct` | 0 | 1,234 | 25.0 | | |"]


def test_a_page_that_lacks_a_table_is_refused_and_kept(tmp_path, monkeypatch, capsys):
    page, text = tmp_path / "page.md", PAGE.read_text().replace("| updates | within", "| within")
    page.write_text(text)
    monkeypatch.setattr(sys, "argv", ["tables.py", "--page", str(page)])
    with pytest.raises(SystemExit):
        tables.main()
    assert "no table headed | condition" in capsys.readouterr().err
    assert page.read_text() == text
