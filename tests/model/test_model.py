import numpy as np
import pytest
import torch
from conftest import ARCHITECTURES, GRID, tiny_model
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp import HiddenSingle, InputError, NakedSingle, Reply
from sudoku_interp.model.kv_cache import KeyValueCache
from sudoku_interp.tasks.vocabulary import PAD, word_id

PROBLEM = HiddenSingle(GRID, (1, 2), 3, "row")
every_architecture = pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)


@pytest.mark.parametrize("final_norm", [True, False])
@pytest.mark.parametrize(("norm", "positions"), [a for a in ARCHITECTURES if "rotary" not in a])
def test_it_equals_torchs_encoder(norm, positions, final_norm):
    """The embeddings and the mask are rebuilt here from the paper's description."""
    model = tiny_model(norm, positions, final_norm=final_norm)
    tokens = model.to_tokens(si.hidden_singles(3))
    x = model.W_E[tokens].detach()
    for cell in range(36):
        x[:, cell] += torch.cat([model.embed.W_row[cell // 6], model.embed.W_column[cell % 6]])
    if positions == "srl-learned":
        x[:, 36:] += model.positions.W_pos[model.position_ids(tokens)]
    elif not positions.startswith("alibi"):
        angles = model.position_ids(tokens)[..., None] / 10000 ** (torch.arange(0, 16, 2) / 16)
        x[:, 36:, 0::2] += angles.sin()
        x[:, 36:, 1::2] += angles.cos()
    query, key = torch.arange(76)[:, None], torch.arange(76)
    mask = torch.zeros(2, 76, 76)
    if positions.startswith("alibi"):
        biased = (key >= 36) | (positions == "alibi-whole")
        mask -= torch.tensor([2**-4, 2**-8])[:, None, None] * (query - key).abs() * biased
    mask = mask.masked_fill((key >= 36) & (key > query), -torch.inf)
    expected = model.to_torch().encoder(x, mask.repeat(3, 1, 1)) @ model.W_U + model.b_U
    assert_close(model(tokens), expected, atol=1e-4, rtol=1e-4)


@every_architecture
def test_no_later_token_reaches_an_earlier_one(norm, positions):
    model = tiny_model(norm, positions)
    tokens = model.to_tokens(PROBLEM)
    logits, ids = model(tokens), model.position_ids(tokens)
    for position in range(36, 76):
        changed = tokens.clone()
        changed[0, position] = PAD
        other = model(changed, ids)
        assert torch.equal(other[:, :position], logits[:, :position])
        assert not torch.allclose(other[:, position], logits[:, position])
    changed = tokens.clone()
    changed[0, 35] = 0
    assert not torch.allclose(model(changed)[:, 0], logits[:, 0]), "cells see later cells"


@every_architecture
def test_shared_grid_and_cached_runs_equal_the_plain_run(norm, positions):
    model, hidden = tiny_model(norm, positions), si.hidden_singles(3)
    for problems in (hidden, hidden.as_naked_singles()):
        tokens = model.to_tokens(problems)
        plain, ids, text = model(tokens)[:, 36:], model.position_ids(tokens), tokens[:, 36:]
        read = torch.tensor([3, 7, 20])
        whole, some, prefix = (KeyValueCache(model, tokens[:, :36]) for _ in range(3))
        assert_close(whole.extend(text, ids), plain, atol=1e-4, rtol=1e-4)
        assert_close(some.extend(text, ids, read), plain[:, read], atol=1e-4, rtol=1e-4)
        for end in range(1, text.shape[1] + 1):
            logits = prefix.extend(text[:, :end], ids[:, :end])
            assert_close(logits[:, 0], plain[:, end - 1], atol=1e-4, rtol=1e-4)


def test_solve_keeps_the_order_of_mixed_problems(trained):
    problems = [PROBLEM, si.naked_singles(1)[0], si.full_houses(1)[0], PROBLEM.rotate(3)]
    replies = trained.solve(problems)
    assert [(r.text, r.answer) for r in replies] == [(p.text, p.answer) for p in problems]
    assert trained.solve([]) == []


@pytest.mark.parametrize(
    ("edit", "answer"),
    [
        (lambda text: text, False),
        (lambda text: text.replace("solution no", "solution yes"), True),
        (lambda text: text.replace("solution no", "solution 3"), None),
        (lambda text: text.replace("<EOS>", "no"), None),
        (lambda text: text.replace("can_contain", "is_filled"), None),
        (lambda text: text.replace("row 1 column 3", "row yes column 3"), None),
    ],
)
def test_a_malformed_reply_has_no_answer(edit, answer):
    text = edit(PROBLEM.text)
    reply = Reply.from_ids(PROBLEM, np.array([word_id(word) for word in text.split()]))
    assert (reply.text, reply.answer) == (text, answer)


def test_tokens_and_labels(model):
    short = NakedSingle(GRID, 3, [(1, 2)])
    tokens, labels = model.to_tokens([PROBLEM, short]), model.to_str_tokens(PROBLEM)
    assert tokens.shape == (2, 76)
    assert (tokens[1, 46:] == PAD).all()
    assert tokens[:, :36].max() < tokens[:, 36:].min()
    assert labels[:2] + labels[7:8] == ["r1c1=1", "r1c2=.", "r2c2=5"]
    assert labels[36:] == PROBLEM.text.split()
    assert model.to_str_tokens(tokens)[0] == labels == model.to_str_tokens(tokens[0])


def test_random_labels_vary_in_training_only():
    model = tiny_model(positions="srl")
    tokens = model.to_tokens([PROBLEM, PROBLEM])
    logits = model(tokens)
    assert_close(logits[0], logits[1])
    assert_close(model(tokens[:1, :50])[0], logits[0, :50])
    ids = model.train().position_ids(tokens)
    assert (ids.diff() > 0).all()
    assert 40 <= ids.max() < 100
    assert not torch.equal(ids[0], ids[1])


@pytest.mark.parametrize(("positions", "moves"), [("sinusoidal", True), ("alibi", False)])
def test_position_ids_move_a_prompt(positions, moves):
    model = tiny_model(positions=positions)
    tokens = model.to_tokens(PROBLEM)
    assert_close(model(tokens, torch.arange(40)), model(tokens))
    assert torch.allclose(model(tokens, torch.arange(40) + 8), model(tokens), atol=1e-5) != moves


def test_the_config_follows_the_model(model):
    assert model.double().cfg.dtype == torch.float64
    assert model(model.to_tokens(PROBLEM)).dtype == torch.float64
    assert model.to("meta").cfg.device == "meta"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(PROBLEM), "to_tokens"),
        (lambda m: m(m.to_tokens(PROBLEM)[:, 36:]), "must be cells"),
        (lambda m: m(m.to_tokens(PROBLEM)[0]), "got shape"),
        (lambda m: m(m.to_tokens(PROBLEM), torch.arange(76)), "each text token"),
        (lambda m: m.to_tokens("text"), "takes problems"),
        (lambda m: m.train().solve(PROBLEM), "eval mode"),
        (lambda m: tiny_model(positions="alibbi"), "Did you mean 'alibi'"),
        (lambda m: tiny_model(n_heads=3), "does not split"),
    ],
)
def test_bad_calls(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)
