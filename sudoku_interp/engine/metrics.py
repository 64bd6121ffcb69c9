"""Metrics: from the logits at the read-out to one number for each problem."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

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
    logits: Float[Tensor, "*lead batch read d_vocab"], about: Any
) -> Float[Tensor, "*lead batch read"]:
    """Return no minus yes, or the token difference for pairs that differ in their next token."""
    if isinstance(about, Pairs) and about.differ_next:
        return _difference(logits, *_next_on_both_sides(about, logits))
    return logit_difference(logits)


def metric_name(metric: Metric | None, pairs: Pairs, of_twins: bool = False) -> str:
    if metric is token_difference or (metric is None and pairs.differ_next):
        return "token difference" + ", blocked minus free" * of_twins
    if metric is None:
        return "twin difference" if of_twins else "logit difference"
    name = getattr(metric, "__name__", "metric")
    return f"{name}, blocked minus free" if of_twins else name


def apply_metric(
    metric: Metric | None,
    logits: Float[Tensor, "variant batch read d_vocab"],
    unpatched: Float[Tensor, "batch read d_vocab"],
    about: Any,
) -> Float[Tensor, "variant batch"]:
    """Return the metric for each variant. The default one is averaged over the read-outs."""
    if metric is None:
        return default_metric(logits, about).mean(dim=-1)
    if not callable(metric):
        raise InputError(f"a metric must be a function of (logits, pairs), not {metric!r}.")
    wanted = "unpatched" in inspect.signature(metric).parameters

    def on(at: slice, variant: Tensor) -> Tensor:
        more = {"unpatched": unpatched[at].squeeze(1)} if wanted else {}
        some = variant[at].squeeze(1)
        value = metric(some, about if at == slice(None) else about[at], **more)
        if not isinstance(value, Tensor) or value.shape != (len(some),):
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise InputError(
                f"a metric must return one number for each problem that it is given: a tensor of "
                f"shape [{len(some)}], not {found}."
            )
        return value

    values = torch.stack([on(slice(None), variant) for variant in logits])
    if metric is not token_difference:
        alone = torch.cat([on(at, logits[-1]) for at in (slice(1), slice(-1, None))])
        tolerance = max(1e-4, 4 * torch.finfo(logits.dtype).eps)
        together = values[-1, [0, -1]].double()
        if not torch.allclose(alone.double(), together, tolerance, tolerance, equal_nan=True):
            raise InputError(
                "this metric's value for a problem depends on the others in its batch, so a result "
                "would depend on the batches. Compute each from its own row alone."
            )
    return values
