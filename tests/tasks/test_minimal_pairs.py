"""Pairs of problems that differ in one written token."""

import numpy as np
import pytest
import torch

import sudoku_interp as si
from sudoku_interp.tasks.vocabulary import to_words


@pytest.mark.parametrize(
    ("role", "changed"),
    [
        ("line1.row", {4, 8}),
        ("line1.readout", {6, 8}),
        ("question", {1}),
        ("solution", {4, 6, 8, 10}),
    ],
)
def test_minimal_pairs_differ_in_one_word_of_the_prompt_and_at_the_role(role, changed):
    problems = si.hidden_singles(24)
    pairs, at = si.make_minimal_pairs(problems, role), 36 + problems.format.position(role)
    differs = pairs.donor != pairs.recipient
    assert len(pairs) >= 20
    assert differs[:, at].all()
    assert (pairs.readout == at - 1).all()
    assert not differs[:, :36].any()
    one_word = differs[differs[:, 36:47].sum(axis=1) == 1, 36:47]
    assert len(one_word) > len(pairs) / 2
    assert set(one_word.argmax(axis=1)) <= changed | {4, 6}
    for tokens in pairs.recipient if role != "question" else []:
        words = to_words(tokens[36:])
        cell, grid = (int(words[4]), int(words[6])), si.Grid(tokens[:36])
        assert si.HiddenSingle(grid, cell, int(words[10]), words[8]).text.split() == words


def test_the_token_difference_is_the_donors_token_minus_the_recipients(model):
    pairs = si.make_minimal_pairs(si.hidden_singles(4), "line2.row", si.Scope(houses=("box",)))
    at, each = pairs.readout[0], np.arange(len(pairs))
    logits = model(torch.as_tensor(pairs.recipient)).detach().numpy()[:, at]
    wanted = logits[each, pairs.donor[:, at + 1]] - logits[each, pairs.recipient[:, at + 1]]
    np.testing.assert_allclose(si.run(model, pairs, metric=si.token_difference), wanted, atol=1e-4)
    assert set(to_words(pairs.recipient[:, 44])) == {"box"}
    with pytest.raises(si.InputError, match="role"):
        si.make_minimal_pairs(si.hidden_singles(4), "goal_row")
