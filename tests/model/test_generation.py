"""Every plan of the decoder gives the reply that plain passes give, one word at a time."""

import numpy as np
import pytest
from conftest import ARCHITECTURES, tiny_model

import sudoku_interp as si
from sudoku_interp.model.generation import generate, writes_correctly
from sudoku_interp.model.scoring import mark_model

every_architecture = pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)
PROBLEM = si.hidden_singles(1)[0]


@every_architecture
def test_cached_generation_equals_uncached(norm, positions):
    model = tiny_model(norm, positions)
    for problems in (si.hidden_singles(4), si.naked_singles(4)):
        cached = generate(model, problems)
        with model.hooks([("hook_embed", lambda value, hook: None)]):
            assert (generate(model, problems) == cached).all()


def test_scoring_equals_generating_every_reply():
    model = si.HookedSudokuTransformer.from_pretrained("digits-unpadded", 2, recipe="fast-1")
    problems = si.hidden_singles(80, si.Scope(digits=(4, 5)))
    final, whole = mark_model(model, problems)
    replies = model.solve(problems)
    assert 0 < whole.sum() < final.sum() < len(problems)
    assert whole.tolist() == [reply.correct for reply in replies]
    assert final.tolist() == [reply.answer == reply.problem.answer for reply in replies]


def test_generation_honours_hooks_of_either_kind(trained):
    assert trained.solve(PROBLEM).correct
    with trained.hooks([("hook_grid_embed", lambda value, hook: value * 0)]):
        assert not trained.solve(PROBLEM).correct
    with trained.blocks[0].register_forward_hook(lambda module, inputs, output: output * 0):
        assert not trained.solve(PROBLEM).correct


@pytest.mark.parametrize("name", ["digits-unpadded", "columns-curriculum", "all-direct"])
def test_longer_steps_give_the_greedy_reply_where_a_model_goes_wrong(name):
    seed = 3 if name == "digits-unpadded" else 0
    model = si.HookedSudokuTransformer.from_pretrained(name, seed, recipe="fast-2")
    condition = model.provenance.condition
    problems = si.hidden_singles(24, condition.split.held_out, steps=condition.stepwise)
    plain = generate(model, problems, steps=lambda *_: ())
    is_right = (plain[:, : len(problems.format)] == problems.text).all(axis=1)
    assert not is_right.all()
    np.testing.assert_array_equal(generate(model, problems), plain)
    np.testing.assert_array_equal(generate(model, problems, mostly_right=True), plain)
    np.testing.assert_array_equal(writes_correctly(model, problems), is_right)


def test_a_reply_that_outruns_its_format_is_written_to_its_end(trained):
    """The model shows its steps, where the right text gives the answer at once."""
    direct, stepwise = (si.hidden_singles(4, steps=steps) for steps in (False, True))
    np.testing.assert_array_equal(generate(trained, direct, mostly_right=True), stepwise.text)
    assert not writes_correctly(trained, direct).any()
