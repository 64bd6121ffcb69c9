import json
import sys

import cause_runs
import pandas as pd
import pytest
from conftest import ROOT

import sudoku_interp as si
from sudoku_interp import planted_model
from sudoku_interp.storage.files import stamp


def made_up(held_out):
    return pd.DataFrame(
        {"condition": f"digits-{name}", "seed": seed, "set": kind, "part": "all"}
        | dict.fromkeys(("final_answer", "whole_sequence"), value)
        for name, values in held_out.items()
        for seed, score in enumerate(values)
        for kind, value in (("usual_within", 1), ("usual_held_out", score))
    )


def test_a_prediction_s_verdict_follows_the_runs():
    runs = {
        "unpadded": [0.49, 0.5, 0.51],
        "shifted": [0.89, 0.9, 0.91],
        "aligned": [0.59, 0.6, 0.61],
        "spaced": [0.64, 0.65, 0.66],
        "own-tokens": [0.5, 0.75, 1],
    }
    found = cause_runs.predictions(made_up(runs))
    assert list(found["lead"]) == [40, 10, 15, 5, 25]
    assert list(found["verdict"]) == ["holds", "does not hold", "holds", "does not hold", "unclear"]


def test_onsets_are_read_where_each_run_first_reaches_a_stage(tmp_path, monkeypatch):
    (tmp_path / "records").mkdir()
    final = [0.2, 0.5, 0.9]
    for seed, score in enumerate(final):
        curve = {
            "update": [100 * (seed + step) for step in (1, 2, 3, 4)],
            "usual_within": [0.5, 0.75, 0.95, 0.6],
            "usual_held_out": [0.5, 1 - score, score, 0],
        }
        record = json.dumps(stamp("sweep-job", {"labels": {"seed": seed}, "curve": curve}))
        (tmp_path / "records" / f"digits-unpadded-seed{seed}.json").write_text(record)
    made_up({"unpadded": final}).to_csv(tmp_path / "table.csv")
    (out := tmp_path / "out").mkdir()
    made_up({"shifted": [0.9]}).to_csv(out / "table.csv")
    folders = [f"--stand-in={tmp_path}", f"--predictions={out}", f"--out={out}"]
    monkeypatch.setattr(sys, "argv", ["cause_runs.py", *folders])
    cause_runs.main()
    assert list(pd.read_csv(out / "onsets.csv").query("stage == 70")["update"]) == [200, 300, 400]
    assert list(pd.read_csv(out / "foresight.csv")["rank_correlation"]) == [-1, 1, 1]
    assert set(pd.read_csv(out / "predictions.csv")["verdict"]) == {"too few runs"}
    assert {path.stem for path in out.glob("*.png")} == {"onsets", "predictions"}


@pytest.mark.parametrize("fault", ["addressing", None])
def test_the_course_follows_a_planted_fetcher(monkeypatch, fault):
    monkeypatch.syspath_prepend(ROOT / "probes")
    from training_course import find_fetcher, point

    model, twins = planted_model(fault), si.make_twins(4, line=None)
    fetcher = find_fetcher(model, twins.with_digit(4).as_naked_singles("unpadded", 5))
    assert (fetcher.layer, fetcher.head) == (0, 0)
    row = point(model, twins, {4: fetcher})
    assert row["attention to 4, Naked Single"] == pytest.approx(1, abs=0.01)
    assert row["attention to 4, Hidden Single"] == pytest.approx(0 if fault else 1, abs=0.01)


def test_five_seeds_in_perfect_order_could_be_chance_once_in_sixty():
    found = pd.DataFrame({"held_out": [1, 2, 3, 4, 9], "final": [10, 20, 30, 40, 50]})
    (row,) = cause_runs.foresight(found.assign(stage=70, update=1, last_update=2)).itertuples()
    assert (row.rank_correlation, row.p) == (1, round(2 / 120, 3))
