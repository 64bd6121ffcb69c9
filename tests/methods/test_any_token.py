"""The lens, direct attribution, attention and knock-out at any token, against plain passes."""

import numpy as np
import pytest
import torch
from conftest import ARCHITECTURES, tiny_model
from numpy.testing import assert_allclose, assert_array_equal

import sudoku_interp as si
from sudoku_interp import InputError
from sudoku_interp.tasks.vocabulary import EOS, FIRST_WORD, to_words

PROBLEMS = si.hidden_singles(6)
FORMAT = PROBLEMS.format
PAIRS = si.make_minimal_pairs(PROBLEMS, "line3.readout")
READ = 36 + FORMAT.position("line3.column_word")


def one_minus_another(logits, problems):
    return logits[:, 20] - logits[:, 21]


def probability(logits, problems):
    return logits.softmax(dim=-1)[:, 20]


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize(
    ("role", "at"),
    [("line3.column_word", READ), ("solution_word", -3), ("queried_cell", PROBLEMS.cells[:, 0])],
)
@torch.no_grad()
def test_the_lens_and_attribution_read_any_token_with_any_metric(norm, role, at):
    model = tiny_model(norm)
    logits, cache = model.run_with_cache(model.to_tokens(PROBLEMS))
    early = model.unembed(model.ln_final(cache["resid_mid", 1]))
    lens = si.logit_lens(model, PROBLEMS, role=role, metric=probability)
    for point, each in (("L1 attention", early), ("L2 MLP", logits)):
        expected = probability(each[np.arange(6), at], None)
        assert_allclose(lens.values[lens.labels.index(point)], expected, atol=1e-5)
    assert lens.metric == f"probability at {role}"
    parts = si.logit_attribution(model, PROBLEMS, role=role, metric=one_minus_another)
    expected = one_minus_another(logits[np.arange(6), at], None)
    assert_allclose(parts.values.sum(axis=0), expected, atol=1e-4)


@torch.no_grad()
def test_attention_on_minimal_pairs_tells_the_lines_apart(model, tmp_path):
    pattern = model.run_with_cache(torch.as_tensor(PAIRS.recipient))[1]["pattern", 1][:, 0, READ]
    si.attention_patterns(model, PAIRS).save(tmp_path / "result")
    result = si.Result.load(tmp_path / "result")
    table = result.to_frame().query("layer == 1 and head == 0").set_index("to")["attention"]
    for role in ("line1.readout", "line2.readout"):
        assert_allclose(table[role], pattern[:, 36 + FORMAT.position(role)].mean(), atol=1e-6)
    assert_allclose(table.sum(), 1, atol=1e-5)
    assert_allclose(result.logit_difference, si.run(model, PAIRS), atol=1e-5)
    assert result.plot().axes


@pytest.mark.parametrize("pairs", [PAIRS, PAIRS.reversed()[1:]])
def test_the_cells_of_minimal_pairs_have_the_roles_of_their_line(model, pairs):
    def asked(tokens):
        words = np.array([to_words(each[36:]) for each in tokens])
        row, column = (words[:, FORMAT.position(f"line3.{x}")] for x in ("row", "readout"))
        return np.arange(36) == (6 * row.astype(int) + column.astype(int) - 7)[:, None]

    own = asked(pairs.recipient)
    assert_array_equal(pairs.tokens_with("queried_cell")[:, :36], own | asked(pairs.donor))
    assert_array_equal(si.attention_patterns(model, pairs).key_roles[:, :36] == 0, own)


def test_attention_reports_on_the_roles_that_are_asked_for(model, tmp_path):
    roles = ["row_peers", "cells", "line2.row", si.Role("first", lambda p, n: np.arange(36) == 0)]
    si.attention_patterns(model, PROBLEMS, line=3, to=roles).save(tmp_path / "result")
    result = si.Result.load(tmp_path / "result")
    weights = result.weights[:, 2, 1]
    queried = PROBLEMS.cells[:, 2:3]
    in_row = (np.arange(36) // 6 == queried // 6) & (np.arange(36) != queried)
    expected = [
        (weights[:, :36] * in_row).sum(axis=1),
        weights[:, :36].sum(axis=1),
        weights[:, 36 + FORMAT.position("line2.row")],
        weights[:, 0],
    ]
    table = result.to_frame(by=range(6)).query("layer == 2 and head == 1")
    assert table["to"].tolist() == roles * 6
    assert_allclose(table["attention"], np.ravel(expected, order="F"), atol=1e-6)
    assert result.plot().axes


@torch.no_grad()
def test_knock_out_on_minimal_pairs_equals_a_hook(model):
    def difference():
        logits = model(torch.as_tensor(PAIRS.recipient))[:, READ].numpy()
        each = np.arange(len(PAIRS))
        return logits[each, PAIRS.donor[:, READ + 1]] - logits[each, PAIRS.recipient[:, READ + 1]]

    def hook(scores, hook):
        scores[:, :, READ, 36 + FORMAT.position("line2.readout")] = -torch.inf

    plain = difference()
    with model.hooks([("blocks.0.attn.hook_attn_scores", hook)]):
        effect = difference() - plain
    result = si.knock_out(model, PAIRS, "line2.readout", si.Site("pattern", 0, "readout"))
    assert np.abs(effect).max() > 1e-3
    assert_allclose(result.effect[0, 0], effect, atol=1e-5)
    assert_allclose(result.gap[0], -plain, atol=1e-5)
    assert result.metric == "token difference"


@pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES[::2])
def test_a_replys_tokens_are_what_the_model_writes_after_each_of_them(norm, positions):
    model = tiny_model(norm, positions)
    model.b_U.data[EOS] -= 100
    reply = model.solve(PROBLEMS[0])
    assert not reply.correct
    assert_array_equal(reply.tokens[:, :36], PROBLEMS.grids[:1])
    assert to_words(reply.tokens[0, 36:].tolist()) == reply.text.split()
    logits, _ = model.run_with_cache(reply.tokens)
    first = 36 + FORMAT.position("line1.row_word")
    written = logits[0, first - 1 : -1, FIRST_WORD:].argmax(dim=-1) + FIRST_WORD
    assert len(written) > 1
    assert_array_equal(written, reply.tokens[0, first:])


TOKENS = si.Pairs.from_tokens(PAIRS.donor, PAIRS.recipient, READ)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: si.logit_attribution(m, PROBLEMS, metric=probability), "linear in the logits"),
        (lambda m: si.logit_lens(m, PROBLEMS, role="cells"), "exactly one token"),
        (lambda m: si.attention_patterns(m, PROBLEMS, to=[]), "at least one role"),
        (lambda m: si.attention_patterns(m, PAIRS, line=2), "their own lines"),
        (lambda m: si.attention_patterns(m, TOKENS), "only tokens"),
        (lambda m: si.knock_out(m, TOKENS, "row_peers"), "only tokens"),
        (lambda m: si.knock_out(m, PAIRS, "line4.row"), "cannot be changed"),
    ],
)
def test_an_impossible_question_is_refused(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)
