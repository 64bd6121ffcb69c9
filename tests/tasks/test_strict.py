import json

import numpy as np
import pytest
from conftest import GRID, tiny_recipe
from typer.testing import CliRunner

import sudoku_interp as si
from sudoku_interp.cli.app import app
from sudoku_interp.sudoku import rules
from sudoku_interp.sudoku.sampling import in_pool
from sudoku_interp.tasks.scored_sets import puzzle_sets
from sudoku_interp.training.data import training_sets

HOUSES = ("row", "column", "box")


def assert_strict(problems):
    """One problem at a time, by the public classes, and so apart from the generator's arrays."""
    for yes, no in zip(problems[::2], problems[1::2], strict=True):
        assert (yes.answer, no.answer) == (True, False)
        assert (yes.cell, yes.house) == (no.cell, no.house)
        holds_in = [h for h in HOUSES if si.HiddenSingle(yes.grid, yes.cell, yes.digit, h).answer]
        assert holds_in == [yes.house]
        assert yes.grid.values.count(yes.digit) == no.grid.values.count(no.digit)


@pytest.mark.parametrize(
    "scope",
    [si.Scope(), si.Scope(digits=(4,)), si.Scope(rows=(2, 5)), si.Scope(houses=("box",))],
)
def test_strict_pairs_keep_to_their_definition_and_defeat_every_shortcut(scope):
    problems = si.hidden_singles(120, scope, strict=True)
    assert_strict(problems)
    assert scope.contains(problems).all()
    assert in_pool(problems.grids, "test").all()
    assert len(set(problems.houses)) == len(scope.houses)
    shortcuts = ("majority", "digit_blind", "counts", "other_house")
    assert si.audit_shortcuts(problems) == dict.fromkeys(shortcuts, 0.5)


def test_another_house_answers_most_of_the_usual_problems():
    problems = si.hidden_singles(200, si.Scope(houses=("column",)))
    agreement = [
        np.mean([si.HiddenSingle(p.grid, p.cell, p.digit, h).answer == p.answer for p in problems])
        for h in ("row", "box")
    ]
    assert si.audit_shortcuts(problems)["other_house"] == max(agreement) > 0.85


def test_candidate_bits_equal_the_candidates():
    grids = si.hidden_singles(50).grids
    bits = rules.candidate_bits(grids)[..., None] >> np.arange(1, 7) & 1
    assert (bits == rules.candidates(grids)).all()


def test_a_user_s_grids_give_their_strict_pairs_or_a_refusal(model):
    grids = [problem.grid for problem in si.hidden_singles(60, strict=True)]
    condition = si.CONDITIONS["columns-simultaneous"]
    sets = puzzle_sets(condition, grids, 10, strict=True)
    for name, scope in (
        ("within", condition.split.trained),
        ("held_out", condition.split.held_out),
    ):
        assert len(sets[name]) == 10
        assert scope.contains(sets[name]).all()
        assert_strict(sets[name])
    with pytest.raises(si.InputError, match="no strict pair"):
        si.evaluate(
            model.declare_training(condition), [si.Grid([GRID.values[0], *[0] * 35])], strict=True
        )


def test_strict_problems_expose_a_model_that_answers_directly():
    def scores(*flags):
        arguments = ["evaluate", "all-direct", "--problems=200", "--json", *flags]
        return json.loads(CliRunner().invoke(app, arguments).stdout)["scores"]

    both = scores()
    assert both["within"]["final_answer"] < 0.65 < 0.85 < both["usual_within"]["final_answer"]
    assert scores("--strict") == {k: v for k, v in both.items() if not k.startswith("usual")}


def test_a_user_s_strict_pairs_are_renamed_into_both_sides_of_a_split_of_digits():
    grids = [
        problem.grid for problem in si.hidden_singles(20, si.Scope(digits=(1, 2)), strict=True)
    ]
    sets = puzzle_sets(si.CONDITIONS["digits-unpadded"], grids, 100)
    assert len(sets["held_out"]) == len(sets["within"]) >= 20
    assert set(sets["held_out"].digits) == {4, 5}
    assert_strict(sets["held_out"])


def test_a_condition_can_train_on_strict_pairs():
    condition = si.Condition("mine", si.Split("digits", (4, 5)), strict=True)
    assert_strict(training_sets(condition, tiny_recipe(), 0)["hidden_single"])
