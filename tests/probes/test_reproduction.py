import runpy
import sys

import figures
import pandas as pd
import pytest
from claims import difference_interval, judge
from conftest import ROOT

import sudoku_interp as si
from sudoku_interp import planted_model

MISTAKES = pd.DataFrame(
    {
        "problems": 100,
        "wrong": [50, 60, 2],
        "only_empty_cells": [50, 60, 0],
        "last_line_agrees": [10, 13, 2],
    }
)


def made_up(held_out, seeds=5):
    return pd.DataFrame(
        {"condition": name, "recipe": "fast-2", "seed": seed, "set": prefix + kind, "part": "all"}
        | dict.fromkeys(["final_answer", "whole_sequence"], value - 0.004 * seed)
        for name in si.CONDITIONS
        for seed in range(seeds)
        for prefix in ("", "usual_")
        for kind, value in (("within", 1), ("held_out", held_out.get(name, 0.5)))
    )


def test_a_verdict_follows_the_runs():
    table = made_up({"digits-padded": 0.944, "digits-alibi": 0.2, "rows-hs-only": 1})
    verdicts = judge(table, MISTAKES).set_index("claim")["verdict"]
    assert verdicts["Padding helps"] == verdicts["Extra lines alone do not help"] == "holds"
    assert verdicts["ALiBi helps"] == "does not hold"
    assert verdicts["Sorted random labels help"] == "does not reproduce"
    assert verdicts["The curriculum helps columns"] == "unclear"
    assert verdicts["Hidden Single alone does not generalise to rows"] == "does not hold"
    assert verdicts["Hidden Single alone does not generalise to digits"] == "holds"
    assert verdicts["Errors fall only on empty cells"] == "holds"
    assert verdicts["The last line agrees with the steps"] == "does not hold"


def test_a_single_seed_only_agrees_or_disagrees():
    table = made_up({"digits-padded": 0.944, "digits-alibi": 0.2}, seeds=1)
    verdicts = judge(table, MISTAKES[:1]).set_index("claim")["verdict"]
    assert verdicts["Padding helps"] == "one seed agrees"
    assert verdicts["ALiBi helps"] == "one seed disagrees"
    assert verdicts.str.startswith("one seed").all()


def test_whole_sequences_get_a_verdict_of_their_own():
    table = made_up({"digits-padded": 0.9})
    padded = (table["condition"] == "digits-padded") & (table["set"] == "held_out")
    table.loc[padded, "whole_sequence"] -= 0.6
    claims = judge(table, MISTAKES).set_index("claim")
    shown = ["value", "verdict", "whole_value", "whole_verdict"]
    expected = [40, "holds, at another size", -20, "does not hold"]
    assert list(claims.loc["Padding helps", shown]) == expected
    assert pd.isna(claims.loc["Errors fall only on empty cells", "whole_verdict"])


def test_the_usual_problems_get_a_verdict_of_their_own():
    table = made_up({"digits-padded": 0.944})
    padded = (table["condition"] == "digits-padded") & (table["set"] == "usual_held_out")
    table.loc[padded, "final_answer"] -= 0.6
    claims = judge(table, MISTAKES).set_index("claim")
    shown = ["value", "verdict", "usual_value", "usual_verdict"]
    assert list(claims.loc["Padding helps", shown]) == [44.4, "holds", -15.6, "does not hold"]


def test_the_interval_is_welch_s():
    # Equal variances of 1 and three a side: 4 degrees of freedom, whose t is 2.776.
    half = 2.776 * (2 / 3) ** 0.5
    expected = pytest.approx((3, 3 - half, 3 + half), abs=1e-3)
    assert difference_interval([4, 5, 6], [1, 2, 3]) == expected


def test_a_planted_fault_errs_as_the_paper_says():
    counts = runpy.run_path(ROOT / "probes" / "reproduction" / "mistakes.py")["measure"](
        planted_model(), n=10
    )
    assert counts["wrong"] == counts["only_empty_cells"] == counts["last_line_agrees"] > 0


def test_first_mistakes_account_for_every_reply():
    measure = runpy.run_path(ROOT / "probes" / "reproduction" / "first_mistakes.py")["measure"]
    replies = measure(planted_model(), n=10).set_index("first_wrong_at")["replies"]
    assert list(replies.index) == ["nowhere", "the yes or no for an empty cell"]
    assert replies.sum() == 10


@pytest.mark.slow
def test_one_command_draws_every_figure(tmp_path, monkeypatch):
    study = made_up({"digits-padded": 0.9})
    tables = {"study": study, "mistakes": MISTAKES}
    for name, table in tables.items():
        (tmp_path / name).mkdir()
        table.to_csv(tmp_path / name / "table.csv")
    folders = [f"--{name}={tmp_path / name}" for name in (*tables, "out")]
    monkeypatch.setattr(sys, "argv", ["figures.py", *folders])
    figures.main()
    made = {path.name for path in (tmp_path / "out").iterdir()}
    assert made == {"claims.csv", "figure-1.png", "figure-2.png", "figure-3.png"}
