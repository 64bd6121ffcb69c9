"""The scripts behind docs/cause.md, on problems and models whose answers are known."""

import numpy as np
import pandas as pd
import places
import pytest
import routes
import summary
import teach
import torch
import variables
from align import measure as align
from conftest import ROOT

import sudoku_interp as si

PROBLEMS = si.hidden_singles(120, seed=5)


def words(problems, role):
    return np.array([problem.text.split()[problem.roles.index(role)] for problem in problems])


@pytest.mark.parametrize("line", range(1, 6))
def test_the_rule_for_a_cell_is_the_solver_s(line):
    answers = variables.JUDGE.values(PROBLEMS, line)["answer"]
    assert (answers == (words(PROBLEMS, f"line{line}.answer") == "yes")).all()


@pytest.mark.parametrize("line", range(2, 6))
def test_the_rule_for_the_next_cell_is_the_solver_s(line):
    problems = PROBLEMS[PROBLEMS.houses != variables.IN_BOX]
    for role, rules in (
        ("row", variables.listing(variables.ROW, variables.IN_COLUMN)),
        ("readout", variables.listing(variables.COLUMN, variables.IN_ROW)),
    ):
        written = words(problems, f"line{line}.{role}").astype(int)
        assert (rules.values(problems, line)["number"] == written).all()


def test_twins_that_are_asked_about_a_wrong_digit_have_equal_answers():
    twins = si.make_twins(40, line=None).with_digit(4)
    asked = routes.misasked(twins, (1, 2, 3, 6))
    assert set(asked.digits) == {1, 2, 3, 6}
    assert (asked.tokens[:40, 36:] == asked.tokens[40:, 36:]).all()


def test_a_model_that_reads_the_digit_itself_has_nothing_in_the_copy():
    model = si.HookedSudokuTransformer.from_pretrained("digits-padded", seed=3)
    found = routes.routes(model, si.make_twins(4).with_digit(2), (1, 2, 3, 6))
    assert found["as it is"].mean() > 10
    assert abs(found["the copy alone"].mean()) < 2
    assert found["all but the copy"].mean() > 10


def test_forced_training_leaves_the_digit_no_way_but_the_next_word():
    model = si.HookedSudokuTransformer(si.SudokuConfig(n_layers=1)).eval()
    problems = si.naked_singles(4)
    gradients = {}
    for forced in (False, True):
        kept = []
        model.add_hook("hook_embed", lambda x, hook, kept=kept: kept.append(x))
        loss = teach.loss(model, problems, forced)
        (gradient,) = torch.autograd.grad(loss, kept[0])
        gradients[forced] = gradient[:, 36 + problems[0].roles.index("candidate")].abs().sum()
        model.reset_hooks()
    # With one layer, no later word can read the copy.
    assert gradients[True] == 0 < gradients[False]


def test_the_summaries_are_those_of_the_sweeps():
    for name, table in summary.tables().items():
        stored = pd.read_csv(ROOT / f"probes/cause/results/{name}.csv", dtype={"digit": object})
        pd.testing.assert_frame_equal(
            stored.select_dtypes("number").drop(columns="digit", errors="ignore"),
            table.select_dtypes("number").drop(columns="digit", errors="ignore"),
            atol=1e-3,
            check_names=False,
        )


@pytest.mark.slow
def test_the_sweeps_functions_find_the_default_model_s_route():
    model = si.HookedSudokuTransformer.from_pretrained("digits-unpadded", seed=3)
    accuracy = (
        align(model, n=32).query("digits == 'trained'").groupby("variable")["accuracy"].mean()
    )
    assert accuracy["row"] > 0.85 > accuracy["taken"]
    table = pd.concat([routes.measure(model, n=8), places.measure(model, n=8)])
    values = table.query("digit == '4' and task == 'hidden'").set_index("measure")["value"]
    assert values["best head from the Naked Single"] > values["as it is"] + 5
    assert values["digit's own stream from the Naked Single"] < values["as it is"] + 2
