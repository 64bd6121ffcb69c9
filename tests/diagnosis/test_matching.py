"""Held-out twins are compared only with trained ones of the same geometry."""

import numpy as np
import pytest

import sudoku_interp as si
from sudoku_interp.diagnosis.cases import cases_of
from sudoku_interp.diagnosis.matching import match_twins
from sudoku_interp.diagnosis.shift import attention_shift
from sudoku_interp.diagnosis.sources import make_sources
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.twins import NoTwinsError


def copies(twins):
    return (twins.blocked.grids == twins.blocked.digits[:, None]).sum(axis=1)


def in_the_box(twins):
    pairs = Pairs(twins.blocked, twins.blocked, twins.line)
    return (pairs.tokens_with("blocker") & pairs.tokens_with("box_peers")).any(axis=1)


@pytest.mark.parametrize("name", ["columns-simultaneous", "rows-simultaneous", "digits-unpadded"])
def test_each_twin_has_its_partner_s_line_and_blocking_houses(name):
    split = si.CONDITIONS[name].split
    held_out, sides = cases_of(split)[0].twins(make_sources(None, 0).confirm, 24, None)
    assert len(held_out) == 24
    assert split.holds_out(held_out.blocked).all()
    for within in sides:
        assert not split.holds_out(within.blocked).any()
        assert (within.blocking_house == held_out.blocking_house).all()
        assert (in_the_box(within) == in_the_box(held_out)).all()
        assert (copies(within) == copies(held_out)).all()
        assert (within.blocked.digits == held_out.blocked.digits).all() == (split.kind != "digits")
        assert (within.line == held_out.line).all()
        assert (within.blocked.houses == held_out.blocked.houses).all() == (split.kind != "columns")
        assert len(np.unique(within.blocked.tokens, axis=0)) == 24


def test_twins_without_a_partner_are_refused():
    first, second = (si.make_twins(8, line=line) for line in (1, 2))
    with pytest.raises(NoTwinsError, match="like trained ones"):
        match_twins(first, second, 8, si.Scope())


@pytest.mark.slow
def test_a_head_that_looks_down_columns_as_before_is_not_said_to_lose_the_blocker():
    model = si.HookedSudokuTransformer.from_pretrained("columns-simultaneous")
    split, source = model.provenance.condition.split, make_sources(None, 0).confirm
    matched = cases_of(split)[0].twins(source, 48, None)
    unmatched = matched[0], [source.twins(48, split.trained, None)]
    found = (attention_shift(model, sides, sides)["blocker"] for sides in (matched, unmatched))
    assert [head["loss"]["change"]["value"] < -0.2 for head in found] == [False, True]
