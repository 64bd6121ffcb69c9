"""A head's QK and OV circuits: the split into sources, and the table of digits."""

import numpy as np
import pytest
from conftest import ARCHITECTURES, tiny_model

import sudoku_interp as si

DIGIT_HEAD, BLOCKER_HEAD = si.Site("z", 0, "readout", 0), si.Site("z", 1, "readout", 0)


TWINS, FRESH = (si.make_twins(8, line=None, seed=seed) for seed in (1, 2))


every_architecture = pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)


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


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: si.split_attention(m, TWINS, "readout", role="candidate"), "can see"),
        (lambda m: si.split_attention(m, TWINS, "candidat"), "Did you mean 'candidate'"),
    ],
)
def test_impossible_requests_are_refused(model, call, message):
    with pytest.raises(si.InputError, match=message):
        call(model)
