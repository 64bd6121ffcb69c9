"""The other readings of the paper, and the design of the screen that compares them."""

from dataclasses import replace

import pytest
import torch
from conftest import tiny_model, tiny_recipe
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp.model.generation import generate
from sudoku_interp.model.kv_cache import KeyValueCache
from sudoku_interp.model.scoring import mark_model
from sudoku_interp.training.settings import Settings
from sudoku_interp.training.trainer import Trainer

HIDDEN = si.hidden_singles(4)


def trainer_with(recipe=None, **changes):
    condition = replace(si.CONDITIONS["digits-unpadded"], **changes)
    return Trainer(Settings(condition, recipe or tiny_recipe(), 0, "float32"), torch.device("cpu"))


@pytest.mark.parametrize("positions", ["sinusoidal", "alibi-whole"])
@pytest.mark.parametrize(
    ("problems", "prompt"), [(HIDDEN, 11), (HIDDEN.as_naked_singles(), 3)], ids=["hidden", "naked"]
)
def test_the_grid_sees_the_prompt_and_nothing_after_it(positions, problems, prompt):
    model = tiny_model(positions=positions, grid_sees_prompt=True)
    pattern = model.run_with_cache(model.to_tokens(problems))[1]["pattern", 1]
    assert (pattern[..., :36, : 36 + prompt] > 0).all()
    assert not pattern[..., :36, 36 + prompt :].any()
    assert not pattern[..., 36:, 36:].triu(1).any()


@pytest.mark.parametrize("positions", ["sinusoidal", "alibi-whole", "rotary", "srl-learned"])
@pytest.mark.parametrize("problems", [HIDDEN, HIDDEN.as_naked_singles()], ids=["hidden", "naked"])
def test_a_grid_that_sees_the_prompt_is_cached_and_generates_as_plain_passes_do(
    positions, problems
):
    model = tiny_model(positions=positions, grid_sees_prompt=True)
    tokens = model.to_tokens(problems)
    given = model.position_ids(tokens)
    cache = KeyValueCache(model, tokens[:, :36])
    torch.testing.assert_close(cache.extend(tokens[:, 36:], given), model(tokens, given)[:, 36:])
    plain = generate(model, problems, lambda *_: ())
    assert (generate(model, problems) == plain).all()


def test_answers_first_equal_plain_passes_when_the_grid_sees_the_prompt():
    model = si.HookedSudokuTransformer.from_pretrained(
        "digits-unpadded", seed=3, recipe="fast-2", device="cpu"
    )
    problems = si.hidden_singles(16, model.provenance.condition.split.held_out)
    blind = generate(model, problems)
    model.cfg.grid_sees_prompt = True
    plain = generate(model, problems, steps=lambda *_: ())
    assert (plain != blind).any()
    assert (generate(model, problems) == plain).all()


def test_verify_checks_the_cache_of_a_grid_that_sees_the_prompt(monkeypatch):
    model = tiny_model(grid_sees_prompt=True)
    si.verify(model)
    read_cells = KeyValueCache._read_cells
    # The cells then see only the first word of the prompt.
    monkeypatch.setattr(
        KeyValueCache,
        "_read_cells",
        lambda self, text, ids: read_cells(self, text[:, :1], ids[:, :1]),
    )
    with pytest.raises(si.InputError, match="generation's key-value cache"):
        si.verify(model)


def test_patching_follows_a_grid_that_sees_the_prompt():
    model = tiny_model(grid_sees_prompt=True)
    pairs = si.Pairs(HIDDEN[::2], HIDDEN[1::2])
    result = si.patch(model, pairs, si.Site("resid_pre", 0, "candidate"))
    assert_allclose(result.effect[0, 0], result.gap[0], atol=1e-5)
    assert abs(si.patch(model, pairs, si.Site("resid_pre", 1, "cells")).effect).min() > 1e-5


def test_a_supplied_question_word_is_neither_trained_nor_written():
    batches = trainer_with(question_supplied=True).batches()
    assert [int(batch.read[0]) for batch in batches.values()] == [11, 11, 7]
    model = si.HookedSudokuTransformer.from_pretrained(
        "all-stepwise", recipe="fast-2", device="cpu"
    )
    with torch.no_grad():
        model.b_U[model.to_single_token("can_contain")] = -1e4
    assert not mark_model(model, HIDDEN)[1].any()
    model.cfg.question_supplied = True
    assert mark_model(model, HIDDEN)[1].all()
    assert all(reply.correct for reply in model.solve(HIDDEN))


def test_learned_labels_spread_over_a_short_text_and_are_trained():
    trainer = trainer_with(tiny_recipe(batch_size=20), positions="srl-learned", naked_lines=1)
    ids = trainer.batches()["naked_single"].ids
    assert (ids.diff() > 0).all()
    assert ids[:, -1].float().mean() > 70
    before = trainer.model.positions.W_pos.clone()
    trainer.update()
    assert not trainer.model.positions.W_pos.equal(before)
    with pytest.raises(si.InputError, match="ids from 0 to 99"):
        trainer.model(trainer.model.to_tokens(HIDDEN), torch.arange(80, 120))
    with pytest.raises(si.InputError, match="naked_shift"):
        trainer_with(positions="srl-learned", naked_shift=1)


def test_word_scale_shrinks_the_words_alone():
    plain, small = (
        trainer_with(tiny_recipe(word_scale=scale), own_digits=True).model.embed
        for scale in (1, 0.25)
    )
    assert small.W_E[:7].equal(plain.W_E[:7])
    assert small.W_row.equal(plain.W_row)
    assert small.W_E[7:].equal(plain.W_E[7:] / 4)
    assert small.W_candidate.equal(plain.W_candidate / 4)


def test_a_recipe_carries_its_readings_and_a_condition_overrides_them():
    readings = ("question_supplied", "alibi_covers_grid", "equal_layers", "loss_on_supplied")
    recipe, condition = tiny_recipe(**dict.fromkeys(readings, True)), si.CONDITIONS["digits-alibi"]
    trainer = Trainer(Settings(condition, recipe, 0, "float32"), torch.device("cpu"))
    cfg, (first, _, last) = trainer.model.cfg, trainer.model.blocks
    assert (cfg.question_supplied, cfg.positions) == (True, "alibi-whole")
    torch.testing.assert_close(first.state_dict(), last.state_dict(), atol=0, rtol=0)
    assert [len(data.read) for data in trainer.data.values()] == [30, 30, 22]
    own = Settings(replace(condition, question_supplied=False), recipe, 0, "float32")
    assert not own.config().question_supplied
