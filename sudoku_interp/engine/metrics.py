"""Metrics: from the logits at the read-out to one number for each problem."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.engine.runner import ReadLogits, Run
from sudoku_interp.errors import InputError, check_type
from sudoku_interp.model.devices import send
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.vocabulary import NO, YES

#: Takes the read-out logits of some problems, of shape [batch, d_vocab], and those problems or
#: pairs. If it has a parameter called `unpatched`, that gets the logits without any intervention.
Metric = Callable[..., Float[Tensor, "batch"]]


def logit_difference(logits: Float[Tensor, "*lead d_vocab"]) -> Float[Tensor, "*lead"]:
    """Return the logit of "no" minus the logit of "yes"."""
    return logits[..., NO] - logits[..., YES]


def next_tokens(pairs: Pairs, like: Tensor) -> Int[Tensor, "batch"]:
    """Return the token that follows each recipient's read-out, on the device of `like`."""
    tokens = pairs.tokens()
    if pairs.readout.max() + 1 >= tokens.shape[1]:
        raise InputError("these pairs end at their read-out, so they have no next token.")
    return send(tokens[np.arange(len(tokens)), pairs.readout + 1], like.device)


def token_difference(
    logits: Float[Tensor, "batch d_vocab"], pairs: Pairs
) -> Float[Tensor, "batch"]:
    """Return the logit of the donor's next token minus that of the recipient's own.

    This is the default metric on the pairs of `make_minimal_pairs`.
    """
    check_type("pairs", pairs, Pairs, "token_difference compares a donor with a recipient.")
    return _difference(logits[:, None], *_next_on_both_sides(pairs, logits))[:, 0]


def _next_on_both_sides(pairs: Pairs, like: Tensor) -> list[Int[Tensor, "batch"]]:
    return [next_tokens(side, like) for side in (pairs.reversed(), pairs)]


def _difference(
    logits: Float[Tensor, "*lead batch read d_vocab"],
    plus: Int[Tensor, "batch"],
    minus: Int[Tensor, "batch"],
) -> Float[Tensor, "*lead batch read"]:
    shape = (*logits.shape[:-1], 1)
    first, second = (logits.gather(-1, x[:, None, None].expand(shape)) for x in (plus, minus))
    return (first - second)[..., 0]


def default_metric(
    logits: Float[Tensor, "*lead batch read d_vocab"], pairs: Pairs
) -> Float[Tensor, "*lead batch read"]:
    """Return no minus yes, or the token difference for pairs that differ in their next token."""
    if pairs.differ_next:
        return _difference(logits, *_next_on_both_sides(pairs, logits))
    return logit_difference(logits)


def metric_name(metric: Metric | None, pairs: Pairs | None = None, of_twins: bool = False) -> str:
    if metric is token_difference or (metric is None and pairs and pairs.differ_next):
        return "token difference" + ", blocked minus free" * of_twins
    if metric is None:
        return "twin difference" if of_twins else "logit difference"
    name = getattr(metric, "__name__", "metric")
    return f"{name}, blocked minus free" if of_twins else name


class Scorer:
    """Score the logits of some variants of a run. The default metric is a mean over the read-outs.

    A user's metric is given the run's pairs, or with `of_problems` only their recipients.
    """

    def __init__(self, metric: Metric | None, of_problems: bool = False) -> None:
        if metric is not None and not callable(metric):
            raise InputError(f"a metric must be a function of (logits, pairs), not {metric!r}.")
        self.metric = metric
        self.of_problems = of_problems
        self._wants_unpatched = metric and "unpatched" in inspect.signature(metric).parameters
        self._is_checked = metric is token_difference

    def __call__(
        self, logits: Float[Tensor, "variant batch read d_vocab"], run: Run
    ) -> Float[Tensor, "variant batch"]:
        if self.metric is None:
            return default_metric(logits, run.pairs).mean(dim=-1)
        values = torch.stack([self._on_rows(variant, run, slice(None)) for variant in logits])
        if not self._is_checked:
            self._require_own_rows(logits[-1], values[-1], run)
            # Equal values, or those of an unedited run, can hide that rows depend on each other.
            self._is_checked = len(values[-1].unique()) > 1 and not logits[-1].equal(run.logits)
        return values

    def _on_rows(self, logits: ReadLogits, run: Run, at: slice) -> Float[Tensor, "batch"]:
        assert self.metric is not None
        about: Any = run.pairs.recipient if self.of_problems else run.pairs
        more = {"unpatched": run.logits[at].squeeze(1)} if self._wants_unpatched else {}
        some = logits[at].squeeze(1)
        value = self.metric(some, about if at == slice(None) else about[at], **more)
        if not isinstance(value, Tensor) or value.shape != (len(some),):
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise InputError(
                f"a metric must return one number for each problem that it is given: a tensor of "
                f"shape [{len(some)}], not {found}."
            )
        return value

    def _require_own_rows(self, logits: ReadLogits, values: Tensor, run: Run) -> None:
        alone = torch.cat([self._on_rows(logits, run, at) for at in (slice(1), slice(-1, None))])
        tolerance = max(1e-4, 4 * torch.finfo(logits.dtype).eps)
        together = values[[0, -1]].double()
        if not torch.allclose(alone.double(), together, tolerance, tolerance, equal_nan=True):
            raise InputError(
                "this metric's value for a problem depends on the others in its batch, so a result "
                "would depend on the batches. Compute each from its own row alone."
            )
