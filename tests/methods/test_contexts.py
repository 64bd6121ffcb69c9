"""Position or context, and the attention to the digit: the tests of why a digit fails."""

import numpy as np
import pytest
from conftest import ARCHITECTURES, tiny_model

import sudoku_interp as si
from sudoku_interp import InputError
from sudoku_interp.methods.attention_score_patching import patch_attention_to_digit

TWINS, FRESH = (si.make_twins(8, line=None, seed=seed) for seed in (1, 2))
every_architecture = pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)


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
    ],
)
def test_impossible_requests_are_refused(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)
