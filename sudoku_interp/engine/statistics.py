"""Means, ratios and proportions with 95% intervals."""

from typing import TypedDict

import numpy as np
from jaxtyping import Float

from sudoku_interp.sudoku.puzzles import Puzzles

RESAMPLES = 1000
#: Below this many logits, a gap is too small to take shares of.
MIN_GAP = 1.0
#: With fewer puzzles than this, the bootstrap resamples single measurements instead.
MIN_PUZZLES = 8
_Z = 1.959964

Samples = Float[np.ndarray, "*lead n"]


class Estimate(TypedDict):
    value: float
    low: float
    high: float


def as_estimate(triple: Float[np.ndarray, "3"]) -> Estimate:
    return Estimate(value=float(triple[0]), low=float(triple[1]), high=float(triple[2]))


def _weights(puzzles: Puzzles) -> Float[np.ndarray, "n resample"]:
    """Bootstrap weights that keep the measurements of one puzzle together."""
    names, group = np.unique(puzzles, return_inverse=True)
    if len(names) < MIN_PUZZLES:
        group = np.arange(len(puzzles))
    count = group.max() + 1
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    weights = draws[:, group].T
    return weights / weights.sum(axis=0)


def _with_bounds(value: np.ndarray, resampled: np.ndarray) -> Float[np.ndarray, "3 *lead"]:
    return np.stack([value, *np.quantile(resampled, [0.025, 0.975], axis=-1)])


def mean_interval(values: Samples, puzzles: Puzzles) -> Float[np.ndarray, "3 *lead"]:
    """The mean over the last axis, and the ends of its bootstrap interval."""
    return _with_bounds(values.mean(axis=-1), values @ _weights(puzzles))


def is_clear(gap: Float[np.ndarray, "n"], puzzles: Puzzles, least: float = MIN_GAP) -> bool:
    mean, low, high = mean_interval(gap, puzzles)
    return bool(abs(mean) >= least and low * high > 0)


def share_interval(
    values: Samples, gap: Float[np.ndarray, "n"], puzzles: Puzzles, least: float = MIN_GAP
) -> Float[np.ndarray, "3 *lead"]:
    """The ratio of the two means, with its interval. NaN if the gap is near zero."""
    if not is_clear(gap, puzzles, least):
        return np.full((3, *values.shape[:-1]), np.nan)
    weights = _weights(puzzles)
    return _with_bounds(values.mean(axis=-1) / gap.mean(), (values @ weights) / (gap @ weights))


def proportion_interval(share: float, n: float) -> Estimate:
    """Wilson's interval."""
    centre = (share + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    spread = _Z * (share * (1 - share) / n + _Z**2 / (4 * n**2)) ** 0.5 / (1 + _Z**2 / n)
    return Estimate(value=share, low=max(0.0, centre - spread), high=min(1.0, centre + spread))
