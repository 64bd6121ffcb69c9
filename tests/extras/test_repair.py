"""The edit of the weights that `repair` fits."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import ARCHITECTURES, tiny_model
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp import InputError
from sudoku_interp.extras.editing.fitting_problems import FittingProblems
from sudoku_interp.extras.editing.refit import Refitter
from sudoku_interp.extras.editing.repair import _Search
from sudoku_interp.storage.shipped import most_failing

every_architecture = pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)


def with_condition(model, name="digits-unpadded", **changes):
    condition = replace(si.CONDITIONS[name], **changes)
    model.declare_training(condition)
    return model


@every_architecture
@pytest.mark.parametrize(("lines", "prompt"), [(1, False), (2, True), (5, False)])
def test_a_refit_moves_toward_the_naked_single_plus_the_offset(norm, positions, lines, prompt):
    model = with_condition(tiny_model(norm, positions), naked_lines=lines)
    fitting = FittingProblems(model, 8, np.random.default_rng(0))

    def stream(tokens, ids, at):
        return model.run_with_cache(tokens, position_ids=ids)[1]["resid_post", 1][:, at]

    def naked(hidden):
        return torch.cat([stream(*run) for run in fitting.naked(hidden)], dim=1)

    def own():
        return stream(fitting.tokens, fitting.ids, np.r_[fitting.prompt, fitting.readouts])

    wanted = naked(fitting.held_out) + (own()[8:16] - naked(fitting.trained)).mean(dim=0)

    def distance():
        return (own()[:8] - wanted)[:, slice(2) if prompt else slice(2, None)].norm()

    before = distance()
    assert Refitter(model, fitting).apply(model, range(3), 1.0, prompt) == 10
    assert distance() < 0.9 * before


@pytest.mark.parametrize("lines", [1, 5])
def test_an_edit_gives_each_text_as_many_learned_labels_as_it_has_words(lines):
    model = with_condition(tiny_model("pre", "srl-learned"), naked_lines=lines)
    fitting = FittingProblems(model, 16, np.random.default_rng(0))
    lengths = fitting.counts.sum(axis=1) + 1 - 36
    assert len(set(lengths)) > 1
    assert [len(row.unique()) for row in fitting.ids] == lengths.tolist()
    assert fitting.ids[:16].equal(fitting.ids[16:32])
    for tokens, ids, _ in fitting.naked(fitting.held_out):
        assert ids.equal(model.position_ids(tokens))


def test_an_edit_is_judged_on_the_labels_that_scoring_uses(monkeypatch):
    model, seen = with_condition(tiny_model("pre", "srl-learned"), naked_lines=1), []
    search, embed = _Search(model, [0], 8, 0), model.positions.embed
    monkeypatch.setattr(model.positions, "embed", lambda ids: seen.append(ids) or embed(ids))
    search.accuracy(model, "naked_single")
    wanted = model.position_ids(model.to_tokens(search.sets["naked_single"]))[:, :-1]
    assert sorted(torch.cat(seen).tolist()) == sorted(wanted.tolist())


def test_a_second_fit_stresses_the_answers_that_the_first_turned(model):
    fitting = FittingProblems(with_condition(model), 8, np.random.default_rng(0))
    with torch.no_grad():
        model.W_U.mul_(1000)
        contrary = model._copy()
        contrary.W_U.neg_()
    refitter = Refitter(model, fitting)
    same, turned = (refitter.emphasis(each) for each in (model, contrary))
    assert (turned[~fitting.answers] == 1).all()
    assert np.median(same[8:][fitting.answers[8:]]) < 1 < np.median(turned[8:][fitting.answers[8:]])


def test_a_model_that_no_edit_helps_is_refused_and_left_whole(model):
    state, weights = torch.random.get_rng_state(), model._copy().state_dict()
    with pytest.raises(InputError, match="no edit was found"):
        si.repair(with_condition(model), n=8)
    assert_close(weights, model.state_dict(), atol=0, rtol=0)
    assert not model.is_hooked()
    assert torch.equal(state, torch.random.get_rng_state())


@pytest.mark.slow
def test_a_repair_holds_on_test_puzzles_after_saving_and_leaves_the_original(tmp_path):
    path = most_failing("digits-unpadded").path
    model, untouched = (si.HookedSudokuTransformer.from_pretrained(path) for _ in range(2))
    si.repair(model, n=128).save(tmp_path / "m", half=True)
    assert_close(model.state_dict(), untouched.state_dict(), atol=0, rtol=0)
    loaded = si.HookedSudokuTransformer.from_pretrained(tmp_path / "m")
    assert loaded.provenance.edits
    assert not loaded.provenance.scores
    before, after = (si.evaluate(m, n=500).scores for m in (model, loaded))
    assert after["held_out"]["whole_sequence"] > before["held_out"]["whole_sequence"] + 0.15
    assert after["usual_within"]["whole_sequence"] > before["usual_within"]["whole_sequence"] - 0.02


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: si.repair(with_condition(m, "all-stepwise")), "holds out nothing"),
        (lambda m: si.repair(with_condition(m, "rows-curriculum")), "holds out goal rows"),
        (lambda m: si.repair(with_condition(m, "digits-hs-only")), "never trained on Naked"),
        (lambda m: si.repair(with_condition(m), layers=[3]), "layer must be .* not 3"),
        (lambda m: si.repair(with_condition(m), layers=[]), "nothing would be edited"),
        (lambda m: si.repair(with_condition(m).train()), "eval mode"),
    ],
)
def test_impossible_requests_are_refused(model, call, message):
    with pytest.raises(si.InputError, match=message):
        call(model)
