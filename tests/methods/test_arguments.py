"""Arguments of the wrong kind: a lone value for a list, or problems for twins."""

import numpy as np
import pytest
from conftest import tiny_recipe
from transformer_lens.head_detector import detect_head

import sudoku_interp as si
from sudoku_interp import InputError

load = si.HookedSudokuTransformer.from_pretrained
TWINS = si.make_twins(3)
PROBLEMS = TWINS.blocked


def test_lone_values_stand_for_lists_and_cells_have_roles(trained):
    assert si.Scope(digits=4, houses="row") == si.Scope((4,), houses=("row",))
    split, attention = (
        si.split_attention(trained, TWINS, "blocker"),
        si.attention_patterns(trained, si.Problems.of([TWINS.blocked])),
    )
    blocked = si.split_attention(trained, PROBLEMS, "blocker").attention
    np.testing.assert_allclose(
        blocked,
        attention.by_role()[:, :, attention.role_names.index("blocker")].mean(-1),
        atol=1e-5,
    )
    assert split.attention.max() > 0.1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.run_with_cache(m.to_tokens(PROBLEMS), incl_bwd=True), 'return_type="loss"'),
        (lambda m: m(m.to_tokens(PROBLEMS), attention_mask=None), "takes no attention_mask"),
        (lambda m: m.generate("1..4"), "model.solve"),
        (lambda m: detect_head(m, "text", "previous_token_head"), "attention_patterns"),
        (lambda m: si.patch(m, PROBLEMS), "or give twins"),
        (lambda m: si.patch_paths(m, TWINS), r"Pairs\(donor, recipient\)"),
        (lambda m: si.twin_difference(m, PROBLEMS), "make_twins"),
        (lambda m: si.patch_naked_into_hidden(m, PROBLEMS), "make_twins"),
        (lambda m: si.knock_out(m, PROBLEMS, "blocker"), "make_twins"),
        (lambda m: si.match_digits(m, PROBLEMS), "make_twins"),
        (lambda m: si.trace_circuit(m, PROBLEMS, PROBLEMS), "make_twins"),
        (lambda m: si.weigh_hypotheses(m, PROBLEMS, TWINS, 4), "make_twins"),
        (lambda m: si.split_attention(m, TWINS, "other_peers"), "exactly one token"),
        (lambda m: si.evaluate("digits-unpadded"), "from_pretrained loads one"),
        (
            lambda m: si.repair(load("digits-unpadded", recipe="fast-2"), layers=7),
            "from 0 to 2, not 7",
        ),
        (lambda m: si.localise(m, n_twins=100_000_000), "from 2 to 100000"),
        (lambda m: tiny_recipe(test_size=60_000_000), "test_size must be"),
    ],
)
def test_a_wrong_call_gets_a_refusal_that_names_our_way(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


STREAM = si.Site("resid_post", 1, "readout")


SWAPS = si.make_counterfactuals("blocked", si.hidden_singles(100), 16)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: si.linear_probe(m, "blocked", TWINS, {"same": TWINS.with_digit(5)}),
        lambda m: si.trace_edges(m, TWINS, TWINS),
        lambda m: si.trace_circuit(m, TWINS, TWINS[:6]),
        lambda m: si.weigh_hypotheses(m, TWINS, TWINS, 4),
        lambda m: si.train_features(m, STREAM, TWINS, TWINS),
        lambda m: si.find_subspace(m, STREAM, SWAPS, {"same": SWAPS}),
    ],
)
def test_a_test_on_the_puzzles_of_the_fit_is_refused(trained, call):
    with pytest.raises(si.InputError, match=r"100% of the problems in .* are on puzzles that"):
        call(trained)
