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

    This is the metric for patching the pairs of `make_minimal_pairs`.
    """
    check_type("pairs", pairs, Pairs, "token_difference compares a donor with a recipient.")
    theirs, own = (next_tokens(side, logits)[:, None] for side in (pairs.reversed(), pairs))
    return (logits.gather(1, theirs) - logits.gather(1, own))[:, 0]


def metric_name(metric: Metric | None, of_twins: bool = False) -> str:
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
    """Return the metric for each variant. The default is the mean logit difference."""
    if metric is None:
        return logit_difference(logits).mean(dim=-1)
    if not callable(metric):
        raise InputError(f"a metric must be a function of (logits, pairs), not {metric!r}.")
    wanted = "unpatched" in inspect.signature(metric).parameters
    more = {"unpatched": unpatched.squeeze(1)} if wanted else {}
    values = [metric(each.squeeze(1), about, **more) for each in logits]
    for value in values:
        if not isinstance(value, Tensor) or value.shape != (len(unpatched),):
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise InputError(
                f"a metric must return a tensor of shape [{len(unpatched)}], not {found}."
            )
    return torch.stack(values)
