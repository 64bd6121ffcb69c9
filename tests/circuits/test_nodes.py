"""Circuits of heads and MLPs, against the same ablations made as interventions."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp.circuits import nodes
from sudoku_interp.engine.lending import draw_lenders

TWINS, FRESH = (si.make_twins(4, line=None, seed=seed).with_digit(2) for seed in (1, 2))


def test_a_circuit_alone_is_the_model_with_all_else_resampled(trained, monkeypatch):
    draws = []

    def noted(grids, source, seed):
        draws.append((source, seed))
        return draw_lenders(grids, source, seed)

    monkeypatch.setattr(nodes, "draw_lenders", noted)
    circuit = si.trace_circuit(trained, TWINS, FRESH, steps=2, keep=0.3)
    source, seed = max(draws, key=lambda draw: len(draw[0]))
    pairs = si.Pairs(FRESH.free, FRESH.blocked, FRESH.line)
    roles = [role for role in circuit.roles if pairs.tokens_with(role).any()]
    others = set(si.make_sites(trained, roles, ["z", "mlp_out"])) - set(circuit.sites)
    ablations = [si.Resample(site, source, seed=seed) for site in others]
    assert_allclose(circuit.alone, si.run(trained, FRESH, ablations), atol=1e-3)
    assert abs(circuit.alone - circuit.whole).max() > 0.1


@pytest.mark.slow
def test_the_fresh_twins_may_all_lie_on_one_puzzle(trained):
    one = FRESH[[0, 0]]
    turns = np.arange(2)
    fresh = replace(one, blocked=one.blocked.rotate(turns), free=one.free.rotate(turns))
    circuit = si.trace_circuit(trained, TWINS, fresh, steps=2, keep=0.3)
    assert_allclose(circuit.whole, si.twin_difference(trained, fresh), atol=1e-3)
