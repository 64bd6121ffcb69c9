import json

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from screen_effects import DESIGN, draw, effects, read_runs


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
    table = effects(made_up(128))
    final = table[table["response"] == "final_answer"].set_index(["condition", "factor"])
    expected = pd.Series(0, index=final.index)
    expected.loc[:, "dropout"] = 10
    expected["digits-alibi", "scheme"], expected["all conditions", "scheme"] = 30, 15
    assert np.allclose(final["effect"], expected, atol=1.2)
    assert ("digits-padded", "scheme") not in final.index
    # With 16 runs a side, noise of 1 and 22 degrees of freedom, half an interval is 0.73.
    assert (final["high"] - final["effect"])["digits-padded"].mean() == pytest.approx(0.73, abs=0.2)
    assert len(draw(table).axes) == 5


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
