import json

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from screen_effects import DESIGN, INTERACTION, draw, effects, means, read_runs


def made_up(n):
    """Dropout adds 10 points everywhere, and the other scheme 30 under ALiBi alone."""
    noise, rows = np.random.default_rng(0).normal(size=n), []
    for run in range(n):
        levels, condition = DESIGN["levels"](run), DESIGN["condition_of"](run)
        score = 40 + 5 * (run % 4) + 10 * levels["dropout"] + noise[run]
        score += 30 * (levels["scheme"] and condition == "digits-alibi")
        rows.append([run, condition, score, score / 2])
    return pd.DataFrame(rows, columns=["run", "condition", "final_answer", "whole_sequence"])


def test_planted_effects_are_found_in_their_own_conditions():
    table = effects(made_up(96))
    final = table[table["response"] == "final_answer"].set_index(["condition", "factor"])
    expected = pd.Series(0, index=final.index)
    expected.loc[:, "dropout"] = 10
    expected["digits-alibi", "scheme"], expected["all conditions", "scheme"] = 30, 15
    error = (final["effect"] - expected).abs()
    assert error.drop(INTERACTION, level="factor").max() < 1.2
    # The interaction is a difference of two effects, so its error is twice theirs.
    assert error.max() < 2 * 1.2
    assert ("digits-padded", "scheme") not in final.index
    half = (final["high"] - final["effect"])["digits-padded"].drop(INTERACTION)
    assert half.mean() == pytest.approx(0.73, abs=0.2)
    assert len(draw(table).axes) == 5


def test_an_interval_is_student_s_for_a_difference_of_two_means():
    runs = made_up(96)
    levels = pd.DataFrame(map(DESIGN["levels"], runs["run"]))
    # No term of the fit can explain scores that alternate by block, so they are noise of exactly 1.
    runs["final_answer"] = 2.0 * (runs["run"] // 16 % 2) - 1
    row = effects(runs).set_index(["condition", "response", "factor"]).sort_index()
    row = row.loc["all conditions", "final_answer", "dropout"]
    assert levels["dropout"].sum() == 48
    assert row["effect"] == pytest.approx(0, abs=1e-9)
    spare = 96 - 4 - 11
    assert row["high"] == pytest.approx(1.9897 * np.sqrt(96 / spare * (1 / 48 + 1 / 48)), abs=1e-3)


def test_the_interaction_is_not_mistaken_for_another_factor():
    runs = made_up(96)
    levels = pd.DataFrame(map(DESIGN["levels"], runs["run"]))
    runs["final_answer"] = 80 - 40 * (levels["own_digits"] & ~levels["question"])
    final = effects(runs).query("response == 'final_answer'")
    expected = final["factor"].map({"own_digits": -20, "question": 20, INTERACTION: 40}).fillna(0)
    assert final["condition"].nunique() == 5
    assert np.allclose(final["effect"], expected)


def test_means_are_those_of_each_reading_in_the_complete_blocks():
    runs = made_up(85)
    levels = pd.DataFrame(map(DESIGN["levels"], runs["run"]))
    padded = runs["condition"] == "digits-padded"
    runs["final_answer"] = 50 + 20 * levels["own_digits"] + 10 * levels["question"] + padded
    runs.loc[80:, "final_answer"] = 0
    table = means(runs)
    padded = table["condition"] == "digits-padded"
    expected = 50 + 20 * table["own_digits"] + 10 * table["question"] + padded
    assert table["final_answer"].tolist() == expected.tolist()
    assert table["runs"].tolist() == [5] * 16


def test_only_complete_blocks_count():
    assert set(effects(made_up(47))["runs"]) == {32}
    for n in (0, 31):
        with pytest.raises(ValueError, match="two complete blocks"):
            effects(made_up(n))


def test_a_recorded_run_gives_its_strict_held_out_score():
    folder = ROOT / "probes/results/screen"
    columns = json.loads((folder / "records/002-digits-alibi-seed202.json").read_text())["columns"]
    score = columns["final_answer"][columns["set"].index("strict_held_out")]
    run = read_runs(folder).set_index("run").loc[2]
    assert (run["condition"], run["final_answer"]) == ("digits-alibi", 100 * score)
