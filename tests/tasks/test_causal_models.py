import numpy as np
import pytest

import sudoku_interp as si
from sudoku_interp.sudoku.puzzles import puzzle_keys

PROBLEMS = si.hidden_singles(300, seed=1)
RULES = si.CausalModel.built_in()


def digits(problems):
    return problems.digits


@pytest.mark.parametrize("problems", [PROBLEMS, si.naked_singles(300, lines=5)])
def test_the_built_in_model_gives_the_solver_s_answers(problems):
    lines = np.arange(300) % 5 + 1
    answers = RULES.values(problems, lines)["answer"]
    assert (answers == problems.line_answers[np.arange(300), lines - 1]).all()


def test_later_variables_follow_one_that_is_given():
    rules = si.CausalModel(digit=digits, low=lambda digit, limit=3: digit <= limit)
    assert (rules.values(PROBLEMS)["low"] == (PROBLEMS.digits <= 3)).all()
    assert rules.values(PROBLEMS, given={"digit": np.ones(300, int)})["low"].all()
    with pytest.raises(si.InputError, match="Did you mean 'digit'"):
        rules.values(PROBLEMS, given={"digits": np.ones(300, int)})


def test_a_variable_may_be_an_array_and_a_condition_holds_in_all_three_cases():
    rules = si.CausalModel(
        copies=lambda problems: problems.grids == problems.digits[:, None],
        row=lambda problems: problems.goals // 6,
        seen=lambda copies, row: copies.reshape(-1, 6, 6)[np.arange(len(row)), row].sum(axis=1),
        answer=lambda copies, row: copies.reshape(-1, 6, 6)[np.arange(len(row)), 5 - row].any(1),
    )
    limited = rules.where(lambda problems, seen: (seen == 0) & (problems.houses == 0))
    found = si.make_counterfactuals("copies", PROBLEMS, 64, rules=limited)
    own, donor = found.pairs.recipient, found.pairs.donor
    assert (found.values == (donor.grids == donor.digits[:, None])).all()
    rows = found.values.reshape(-1, 6, 6).any(axis=2)
    assert (found.answers == rows[np.arange(64), 5 - own.goals // 6]).all()
    assert not rows[np.arange(64), own.goals // 6].any()
    assert {*own.houses, *donor.houses} == {0}
    assert si.make_counterfactuals("copies", PROBLEMS, 64, rules=rules).pairs.donor.houses.any()


def test_no_donor_is_on_its_recipient_s_puzzle():
    few = si.Problems.of([PROBLEMS[:12].rotate(by) for by in range(6)])
    pairs = si.make_counterfactuals("candidate", few, 256).pairs
    assert (puzzle_keys(pairs.donor.grids) != puzzle_keys(pairs.grids)).all()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "at least one variable"),
        ({"lines": digits}, "is an input"),
        ({"digit": 4}, "must be a function"),
        ({"answer": lambda digit: digit > 3, "digit": digits}, "nor an earlier variable"),
        ({"digit": lambda: PROBLEMS.digits, "answer": lambda digit: digit > 3}, "of the 32"),
        ({"digit": lambda: 4}, "for each of the 300 problems"),
        ({"digit": digits, "answer": lambda digit: digit % 2}, r"values \[0, 1\]"),
        ({"digit": digits, "answer": lambda digit: digit > digit[0]}, "on the other problems"),
        ({"digit": digits, "answer": lambda problems: problems.digits > 3}, "must depend on it"),
    ],
)
def test_a_bad_causal_model_is_refused(variables, message):
    with pytest.raises(si.InputError, match=message):
        si.make_counterfactuals("digit", PROBLEMS, 8, rules=si.CausalModel(**variables))


def test_a_condition_must_give_bools():
    with pytest.raises(si.InputError, match="one bool a problem"):
        RULES.where(digits).values(PROBLEMS)
