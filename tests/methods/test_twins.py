"""Patching and knock-out on twins."""

import pytest
from numpy.testing import assert_allclose

import sudoku_interp as si

load = si.HookedSudokuTransformer.from_pretrained


TWINS, FRESH = (si.make_twins(12, line=None, seed=seed).with_digit(2) for seed in (1, 2))


def test_a_patch_that_copies_the_answer_is_all_leakage_in_both_directions():
    model = load("digits-unpadded", 2, recipe="fast-1")
    site = si.Site("resid_post", 2, "readout")
    table = si.patch_naked_into_hidden(model, si.make_twins(24).with_digit(5), site).to_frame()
    assert (table["recovery"] > 0.5).all()
    assert_allclose(table["repair"], 0, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_twins_are_resampled_from_the_same_source(trained, seed):
    last = si.Resample(si.Site("resid_post", 2, "readout"), seed=seed)
    assert_allclose(si.run(trained, TWINS, [last]), 0, atol=1e-4)
    assert_allclose(si.patch_twins(trained, TWINS, TWINS, [last]).leakage, 0, atol=1e-4)


@pytest.mark.parametrize("layout", [None, "spaced"])
def test_every_role_that_attention_prints_can_be_knocked_out(model, layout):
    twins = TWINS.as_naked_singles(layout) if layout else TWINS
    table = si.attention_patterns(model, twins).to_frame()
    roles = table.query("attention > 0")["to"].unique().tolist()
    assert "other_lines" in roles
    for role in roles:
        assert si.knock_out(model, twins, role, si.Site("pattern", 0, "readout")).effect.any()
