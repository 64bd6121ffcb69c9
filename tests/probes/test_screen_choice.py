import pandas as pd
import pytest
from screen_choice import confirmation_file, rank_readings
from screen_effects import DESIGN

from sudoku_interp.sweeps.plan import SweepFile

#: Own digits help the cures most, dropout helps only unpadded, and the scheme cuts both ways.
PLANTED = {
    "digits-unpadded": (50, {"own_digits": 10, "dropout": 30}),
    "digits-padded": (70, {"own_digits": 25}),
    "digits-alibi": (50, {"own_digits": 25, "scheme": 18}),
    "digits-srl": (70, {"own_digits": 24, "scheme": -20}),
}


def made_up(n=96):
    rows = []
    for run in range(n):
        condition, levels = DESIGN["condition_of"](run), DESIGN["levels"](run)
        base, gains = PLANTED[condition]
        score = base + sum(gain for name, gain in gains.items() if levels[name])
        rows.append([run, condition, score, 0.0])
    return pd.DataFrame(rows, columns=["run", "condition", "final_answer", "whole_sequence"])


def test_the_best_reading_is_the_planted_one():
    ranked = rank_readings(made_up())
    assert len(ranked) == 2**11
    best = ranked.iloc[0]
    assert list(best[list(PLANTED)]) == pytest.approx([60, 95, 93, 94])
    assert best["margin"] == pytest.approx(3)
    choices = ["own_digits", "dropout", "scheme of digits-alibi", "scheme of digits-srl"]
    assert list(best[choices]) == [True, False, True, False]


def test_a_loss_that_the_supplied_question_word_removes_is_not_held_against_own_digits():
    runs = made_up()
    levels = pd.DataFrame(map(DESIGN["levels"], runs["run"]))
    runs["final_answer"] -= 45 * (levels["own_digits"] & ~levels["question"])
    best = rank_readings(runs).iloc[0]
    assert list(best[["own_digits", "question"]]) == [True, True]
    assert list(best[list(PLANTED)]) == pytest.approx([60, 95, 93, 94])


def test_the_confirmation_applies_one_reading_to_five_conditions_on_fresh_pilot_seeds(tmp_path):
    (path := tmp_path / "s.toml").write_text(confirmation_file(rank_readings(made_up()).iloc[0]))
    jobs = [job.settings for job in SweepFile.read(path).jobs({})]
    assert len(jobs) == 20
    assert all(job["pool"] == "validation" and job["seed"] >= 328 for job in jobs)
    assert all(job["condition"]["own_digits"] and not job["recipe"]["dropout"] for job in jobs)
    assert {job["condition"]["name"]: job["condition"]["positions"] for job in jobs} == {
        "digits-unpadded": "sinusoidal",
        "digits-padded": "sinusoidal",
        "digits-alibi": "alibi-whole",
        "digits-srl": "srl",
        "columns-simultaneous": "sinusoidal",
    }


def test_no_reading_is_picked_from_part_of_the_screen():
    with pytest.raises(ValueError, match="16 runs remain"):
        rank_readings(made_up(80))
