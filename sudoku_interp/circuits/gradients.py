"""Integrated gradients: the one routine behind every estimate of a path's or an edge's worth."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.errors import InputError


class Point(NamedTuple):
    """One pass of the model, at some point between two of its inputs."""

    score: Float[Tensor, "batch"]
    #: The score's gradients are taken with respect to these.
    inputs: Sequence[Tensor]
    #: Turns those gradients into what is averaged.
    credit: Callable[[Sequence[Tensor]], list[Tensor]] = list


def integrate(run_at: Callable[[Any], Point], places: Iterable[Any]) -> list[Tensor]:
    """Return the mean of the credits that the passes at these places give."""

    def credit_at(place: Any) -> list[Tensor]:
        with torch.enable_grad():
            point = run_at(place)
            if not point.score.requires_grad:
                raise InputError("attribution needs a metric that is differentiable in the logits.")
            gradients = torch.autograd.grad(point.score.sum(), point.inputs)
        return point.credit(gradients)

    first, *others = places
    totals = credit_at(first)
    for place in others:
        totals = [a + b for a, b in zip(totals, credit_at(place), strict=True)]
    return [total / (1 + len(others)) for total in totals]
