"""Means, ratios and proportions with 95% intervals."""

from typing import TypedDict

import numpy as np
import scipy
from jaxtyping import Float

from sudoku_interp.sudoku.puzzles import Puzzles

RESAMPLES = 1000
#: Below this many logits, a gap is too small to take shares of.
MIN_GAP = 1.0
#: With fewer puzzles than this, a bootstrap is too narrow. An interval then takes Student's t over
#: the single measurements, and describes those puzzles only. One measurement has none.
MIN_PUZZLES = 8

Samples = Float[np.ndarray, "*lead n"]


class Estimate(TypedDict):
    value: float
    low: float
    high: float


def as_estimate(triple: Float[np.ndarray, "3"]) -> Estimate:
    return Estimate(value=float(triple[0]), low=float(triple[1]), high=float(triple[2]))


def _weights(puzzles: Puzzles) -> Float[np.ndarray, "n resample"]:
    """Bootstrap weights that keep the measurements of one puzzle together."""
    group = np.unique(puzzles, return_inverse=True)[1]
    count = group.max() + 1
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    weights = draws[:, group].T
    return weights / weights.sum(axis=0)


def _with_bounds(value: np.ndarray, resampled: np.ndarray) -> Float[np.ndarray, "3 *lead"]:
    return np.stack([value, *np.quantile(resampled, [0.025, 0.975], axis=-1)])


def least_gap(metric: str) -> float:
    """Return the smallest gap to take shares of. The units of a user's own metric are not known."""
    return MIN_GAP if metric.endswith(" difference") else 0.0


def _is_few(puzzles: Puzzles) -> bool:
    return len(np.unique(puzzles)) < MIN_PUZZLES


def _with_t_bounds(value: np.ndarray, errors: Samples) -> Float[np.ndarray, "3 *lead"]:
    n = errors.shape[-1]
    spread = np.nan
    if n > 1:
        spread = scipy.special.stdtrit(n - 1, 0.975) * errors.std(axis=-1, ddof=1) / n**0.5
    return np.stack([value, value - spread, value + spread])


def mean_interval(values: Samples, puzzles: Puzzles) -> Float[np.ndarray, "3 *lead"]:
    """The mean over the last axis, and the ends of its interval."""
    if _is_few(puzzles):
        return _with_t_bounds(values.mean(axis=-1), values)
    return _with_bounds(values.mean(axis=-1), values @ _weights(puzzles))


def is_clear(gap: Float[np.ndarray, "n"], puzzles: Puzzles, least: float = MIN_GAP) -> bool:
    """Return whether the gap is large enough, and all of it or its interval has one sign."""
    mean, low, high = mean_interval(gap, puzzles)
    return bool(abs(mean) >= least and (low * high > 0 or gap.min() * gap.max() > 0))


def share_interval(
    values: Samples, gap: Float[np.ndarray, "n"], puzzles: Puzzles, least: float = MIN_GAP
) -> Float[np.ndarray, "3 *lead"]:
    """The ratio of the two means, with its interval. NaN if the gap is near zero."""
    if not is_clear(gap, puzzles, least):
        return np.full((3, *values.shape[:-1]), np.nan)
    share = values.mean(axis=-1) / gap.mean()
    if _is_few(puzzles):
        return _with_t_bounds(share, (values - share[..., None] * gap) / gap.mean())
    weights = _weights(puzzles)
    return _with_bounds(share, (values @ weights) / (gap @ weights))


def accuracy_interval(score: dict[str, float], measure: str) -> Estimate:
    """Return a score's "final_answer" or "whole_sequence" accuracy, with its interval."""
    return proportion_interval(score[measure], score.get("effective_n", score["n"]))


def proportion_interval(share: float, n: float) -> Estimate:
    """Wilson's interval, for the nearest whole number of successes."""
    low, high = scipy.stats.binomtest(round(share * n), round(n)).proportion_ci(method="wilson")
    return Estimate(value=share, low=float(low), high=float(high))
