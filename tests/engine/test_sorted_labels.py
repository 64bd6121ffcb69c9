"""Every way of running a model draws sorted labels by one rule."""

import numpy as np
import pytest
import torch
from conftest import tiny_model
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp.engine.metrics import logit_difference
from sudoku_interp.model.scoring import mark_model

SCHEMES = pytest.mark.parametrize("scheme", ["srl", "srl-learned"])


def ids_of(model, problems):
    return model.position_ids(model.to_tokens(problems))


def test_solve_and_evaluate_mark_the_same_replies():
    model = si.HookedSudokuTransformer.from_pretrained("digits-srl", 2, recipe="fast-2")
    problems = si.hidden_singles(60, si.Scope(digits=(4, 5)))
    whole = mark_model(model, problems)[1]
    assert 0 < whole.mean() < 1
    assert [reply.correct for reply in model.solve(problems)] == whole.tolist()


@SCHEMES
@pytest.mark.parametrize("lines", [1, 5])
def test_labels_in_eval_mode_are_spread_as_in_training(scheme, lines):
    model, problems = tiny_model(positions=scheme), si.naked_singles(2000, lines=lines)
    evaluated = ids_of(model, problems)[:, :-1].float()
    trained = model.positions.ids(2000, evaluated.shape[1], model.device).float()
    assert (evaluated.diff() > 0).all()
    assert_allclose(evaluated.mean(dim=0), trained.mean(dim=0), atol=1.5)
    assert_allclose(evaluated.std(dim=0), trained.std(dim=0), atol=1)


@SCHEMES
def test_twins_and_rotations_share_their_labels_and_the_seed_moves_them(scheme):
    model, twins = tiny_model(positions=scheme), si.make_twins(8)
    ids = ids_of(model, twins.blocked)
    assert ids.equal(ids_of(model, twins.free.rotate(2)))
    assert len(ids.unique(dim=0)) == 8
    assert not ids.equal(ids_of(tiny_model(positions=scheme, srl_seed=1), twins.blocked))


@SCHEMES
def test_methods_read_the_labels_of_a_plain_pass(scheme):
    model, problems = tiny_model(positions=scheme), si.naked_singles(6, lines=2)
    with torch.no_grad():
        logits = model(model.to_tokens(problems))[:, 36 + problems.format.position("line1.readout")]
    assert_allclose(si.run(model, problems), logit_difference(logits), atol=1e-5)


@SCHEMES
def test_a_donor_on_another_puzzle_takes_its_recipients_labels(scheme):
    model, problems = tiny_model(positions=scheme), si.hidden_singles(8)[::2]
    site, pairs = si.Site("pos_embed", 0, "text"), si.Pairs(problems[::-1], problems)
    assert np.abs(si.patch(model, pairs, [site, si.Resample(site)]).effect).max() < 1e-5


def test_what_has_no_one_answer_under_sorted_labels_is_refused():
    model = tiny_model(positions="srl-learned")
    with pytest.raises(si.InputError, match="no W_pos"):
        _ = model.W_pos
    with pytest.raises(si.InputError, match="no <EOS>"):
        model(model.to_tokens(si.hidden_singles(2))[:, :50])
