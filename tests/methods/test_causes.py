"""The tests of why a digit fails, and the repair."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import ARCHITECTURES, tiny_model
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp import InputError
from sudoku_interp.extras.editing.fitting_problems import Design
from sudoku_interp.extras.editing.refit import Refitter
from sudoku_interp.extras.editing.repair import _Search
from sudoku_interp.methods.attention_score_patching import patch_attention_to_digit
from sudoku_interp.storage.shipped import most_failing

DIGIT_HEAD, BLOCKER_HEAD = si.Site("z", 0, "readout", 0), si.Site("z", 1, "readout", 0)
TWINS, FRESH = (si.make_twins(8, line=None, seed=seed) for seed in (1, 2))
every_architecture = pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)


def with_condition(model, name="digits-unpadded", **changes):
    condition = replace(si.CONDITIONS[name], **changes)
    model.declare_training(condition)
    return model


@pytest.fixture(scope="module")
def faulty():
    return si.planted_model(device="cpu")


@every_architecture
def test_the_corners_of_the_contexts_are_the_known_formats(norm, positions):
    model, twins = tiny_model(norm, positions), TWINS.with_digit(2)
    result = si.cross_contexts(model, TWINS, [2])
    for place, words, same in (
        ("late", "present", twins),
        ("late", "pads", twins.as_naked_singles("padded")),
        ("early", "masked", twins.as_naked_singles()),
        # A shorter text draws other learned labels.
    )[: 1 if positions == "srl-learned" else 3]:
        # Under ALiBi too, since the masked words take up no distance.
        found = result.twin_difference[0, result.places.index(place), result.words.index(words)]
        np.testing.assert_allclose(found, si.twin_difference(model, same), atol=1e-4)
    assert len(np.unique(result.twin_difference.mean(axis=-1))) == 8


@every_architecture
def test_the_split_sums_to_the_log_odds_and_to_the_value(norm, positions):
    model, problem = tiny_model(norm, positions), TWINS.blocked[0]
    result, (_, cache) = (
        si.split_attention(model, problem),
        model.run_with_cache(model.to_tokens(problem)),
    )
    for layer, block in model.each_block():
        odds = cache["pattern", layer][0, :, 51, 46].logit()
        np.testing.assert_allclose(
            (result.terms.sum(axis=(2, 3)) + result.rest)[layer], odds, atol=1e-3
        )
        whole = (cache["v", layer][0, 46, :, None] @ block.attn.W_O)[:, 0].detach()
        np.testing.assert_allclose(result.written[layer].sum(axis=1), whole, atol=1e-4)
    assert result.terms[:, :, :, 1].any() == positions.startswith("s")
    if norm == "post":
        own = (model.W_E[model.to_tokens(problem)[0, 46]] @ model.blocks[0].attn.W_V)[:, None]
        expected = (own @ model.blocks[0].attn.W_O)[:, 0].detach()
        np.testing.assert_allclose(result.written[0, :, 0], expected, atol=1e-4)


def test_the_split_puts_the_planted_fault_in_token_and_position(faulty):
    def key_parts(twins):
        return si.split_attention(faulty, twins).terms[0, DIGIT_HEAD.head].sum(axis=0)

    failing = TWINS.with_digit(4)
    by_digit = key_parts(TWINS.with_digit(3)) - key_parts(failing)
    by_place = key_parts(failing.as_naked_singles()) - key_parts(failing)
    assert (np.abs(by_digit).argmax(), np.abs(by_place).argmax()) == (0, 1)


def test_the_planted_table_has_gaps_only_in_held_out_hidden_singles(faulty):
    head = BLOCKER_HEAD.layer, BLOCKER_HEAD.head
    hidden, naked = (si.match_digits(faulty, side) for side in (TWINS, TWINS.as_naked_singles()))
    assert (hidden.preference[head] > 10).tolist() == [True, True, True, False, False, True]
    assert (naked.preference[head] > 10).all()
    assert np.argwhere(naked.preference.max(axis=2) > 10).tolist() == [list(head)]


def test_looking_like_oneself_changes_nothing(model):
    with si.memory_budget(0.004):
        found = patch_attention_to_digit(model, TWINS, TWINS)
    np.testing.assert_allclose(found, np.tile(si.twin_difference(model, TWINS), (3, 1)), atol=1e-4)


def test_only_addressing_explains_the_planted_fault(faulty):
    result = si.weigh_hypotheses(faulty, TWINS[:2], FRESH, 4)
    assert result.supported == ["addressing"]
    assert set(result.to_frame()["verdict"]) == {"supported", "refuted"}
    sound = si.weigh_hypotheses(si.planted_model(None), TWINS[:2], FRESH[:4], 4)
    assert set(sound.to_frame()["verdict"]) == {"untested"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: si.cross_contexts(m, TWINS, [7]), "digit must be .* not 7"),
        (lambda m: si.cross_contexts(m, TWINS.as_naked_singles()), "must be Hidden Singles"),
        (lambda m: si.split_attention(m, TWINS, "readout", role="candidate"), "can see"),
        (lambda m: si.split_attention(m, TWINS, "candidat"), "Did you mean 'candidate'"),
        (lambda m: si.repair(with_condition(m, "all-stepwise")), "holds out nothing"),
        (lambda m: si.repair(with_condition(m, "rows-curriculum")), "holds out goal rows"),
        (lambda m: si.repair(with_condition(m, "digits-hs-only")), "never trained on Naked"),
        (lambda m: si.repair(with_condition(m), layers=[3]), "layer must be .* not 3"),
        (lambda m: si.repair(with_condition(m), layers=[]), "nothing would be edited"),
        (lambda m: si.repair(with_condition(m).train()), "eval mode"),
    ],
)
def test_impossible_requests_are_refused(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


@every_architecture
@pytest.mark.parametrize(("lines", "prompt"), [(1, False), (2, True), (5, False)])
def test_a_refit_moves_toward_the_naked_single_plus_the_offset(norm, positions, lines, prompt):
    model = with_condition(tiny_model(norm, positions), naked_lines=lines)
    design = Design(model, 8, np.random.default_rng(0))

    def stream(tokens, ids, at):
        return model.run_with_cache(tokens, position_ids=ids)[1]["resid_post", 1][:, at]

    def naked(hidden):
        return torch.cat([stream(*run) for run in design.naked(hidden)], dim=1)

    def own():
        return stream(design.tokens, design.ids, np.r_[design.prompt, design.readouts])

    wanted = naked(design.held_out) + (own()[8:16] - naked(design.trained)).mean(dim=0)

    def distance():
        return (own()[:8] - wanted)[:, slice(2) if prompt else slice(2, None)].norm()

    before = distance()
    assert Refitter(model, design).apply(model, range(3), 1.0, prompt) == 10
    assert distance() < 0.9 * before


@pytest.mark.parametrize("lines", [1, 5])
def test_an_edit_gives_each_text_as_many_learned_labels_as_it_has_words(lines):
    model = with_condition(tiny_model("pre", "srl-learned"), naked_lines=lines)
    design = Design(model, 16, np.random.default_rng(0))
    lengths = design.counts.sum(axis=1) + 1 - 36
    assert len(set(lengths)) > 1
    assert [len(row.unique()) for row in design.ids] == lengths.tolist()
    assert design.ids[:16].equal(design.ids[16:32])
    for tokens, ids, _ in design.naked(design.held_out):
        assert ids.equal(model.position_ids(tokens))


def test_an_edit_is_judged_on_the_labels_that_scoring_uses(monkeypatch):
    model, seen = with_condition(tiny_model("pre", "srl-learned"), naked_lines=1), []
    search, embed = _Search(model, [0], 8, 0), model.positions.embed
    monkeypatch.setattr(model.positions, "embed", lambda ids: seen.append(ids) or embed(ids))
    search.accuracy(model, "naked_single")
    wanted = model.position_ids(model.to_tokens(search.sets["naked_single"]))[:, :-1]
    assert sorted(torch.cat(seen).tolist()) == sorted(wanted.tolist())


def test_a_second_fit_stresses_the_answers_that_the_first_turned(model):
    design = Design(with_condition(model), 8, np.random.default_rng(0))
    with torch.no_grad():
        model.W_U.mul_(1000)
        contrary = model._copy()
        contrary.W_U.neg_()
    refitter = Refitter(model, design)
    same, turned = (refitter.emphasis(each) for each in (model, contrary))
    assert (turned[~design.answers] == 1).all()
    assert np.median(same[8:][design.answers[8:]]) < 1 < np.median(turned[8:][design.answers[8:]])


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
