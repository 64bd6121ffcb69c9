"""Means, shares and proportions, with their intervals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import sudoku_interp as si
from sudoku_interp.engine import statistics
from sudoku_interp.engine.statistics import mean_interval, share_interval

TWINS, FRESH = (si.make_twins(12, line=None, seed=seed).with_digit(2) for seed in (1, 2))


def test_few_measurements_get_students_interval_and_one_gets_none(trained):
    values = np.array([1.0, 2.0, 4.0])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert_allclose(mean_interval(values, np.arange(3))[1:], expected)
    assert_allclose(share_interval(2 * values, np.full(3, 2.0), np.arange(3))[1:], expected)
    pair = si.Pairs(TWINS.blocked, TWINS.free, TWINS.line)[:1]
    (row,) = si.patch(trained, pair, si.Site("resid_pre", 0)).to_frame().to_dict("records")
    assert row["recovery"] == pytest.approx(1)
    assert np.isnan(
        [row[f"{a}_{b}"] for a in ("effect", "recovery") for b in ("low", "high")]
    ).all()


def test_intervals_cover_the_truth_and_respect_puzzles():
    rng, ids = np.random.default_rng(0), np.arange(100)
    _, low, high = statistics.mean_interval(rng.normal(1, 1, (400, 100)), ids)
    assert 0.9 < ((low < 1) & (high > 1)).mean() < 0.98
    values = rng.normal(size=100)
    repeated = statistics.mean_interval(values.repeat(9), ids.repeat(9))
    assert_allclose(repeated, statistics.mean_interval(values, ids))
    gap = rng.normal(8, 2, 100)
    assert_allclose(statistics.share_interval(gap / 4, gap, ids), 0.25)
    wilson = statistics.proportion_interval(0.5, 100)
    assert (wilson["low"], wilson["high"]) == pytest.approx((0.4038, 0.5962), abs=1e-4)
