"""The default metrics, and a user's own."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import tiny_model
from numpy.testing import assert_allclose

import sudoku_interp as si

TWINS, FRESH = (si.make_twins(12, line=None, seed=seed).with_digit(2) for seed in (1, 2))


STREAM = si.Site("resid_post", 1, "readout")


def test_a_metric_that_mixes_problems_is_refused(model):
    with pytest.raises(si.InputError, match="depends on the others in its batch"):
        si.run(model, TWINS, metric=lambda logits, _: logits[:, 9] - logits[:, 9].mean())


def test_on_minimal_pairs_every_default_metric_compares_their_own_tokens(trained):
    pairs = si.make_minimal_pairs(si.hidden_singles(8), "line3.row")
    expected = si.run(trained, pairs, metric=si.token_difference)
    assert expected.max() < -1
    lens = si.logit_lens(trained, pairs)
    assert lens.metric == "token difference"
    for found in (
        lens.values[-1],
        si.logit_attribution(trained, pairs).values.sum(axis=0),
        si.run(trained, pairs),
        si.patch(trained, pairs, STREAM).recipient[0],
    ):
        assert_allclose(found, expected, atol=1e-3)
    assert pairs.token_roles[36:] == list(si.hidden_singles(1).format.roles)


def test_token_difference_works_on_a_task_with_words_of_its_own():
    @si.register("holds")
    class Holds(si.Task):
        question = "holds"

        def line_answers(self, problems):
            return problems.cells % 2 == 0

    model, problems = tiny_model(new_words=["other", "holds"]), si.task_problems("holds", 8)
    pairs = si.Pairs(replace(problems, cells=problems.cells ^ 1), problems)
    signs = np.where(problems.line_answers[:, 0], 1, -1)
    found = si.run(model, pairs, metric=si.token_difference)
    assert_allclose(found, signs * si.run(model, pairs), atol=1e-5)


def test_a_metric_that_mixes_problems_only_under_a_patch_is_refused(model):
    def centred_change(logits, _, unpatched):
        change = (logits - unpatched)[:, 9]
        return logits[:, 9] + change - change.mean()

    with pytest.raises(si.InputError, match="depends on the others in its batch"):
        si.patch(model, si.Pairs(TWINS.free, TWINS.free), si.Zero(STREAM), metric=centred_change)
