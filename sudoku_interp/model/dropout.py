"""Dropout. On a CPU its mask comes from NumPy, since torch takes ten times as long to draw one."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int16
from torch import Tensor, nn

from sudoku_interp.model.devices import runs_eagerly_on_cpu

#: Each element draws one of this many levels, so a rate is rounded to one part in this many.
_LEVELS = 2**16


def draw_levels(shape: tuple[int, ...]) -> Int16[np.ndarray, "*shape"]:
    """Return random 16-bit integers. torch's seed decides them."""
    seed = int(torch.randint(2**62, (), device="cpu"))
    size = math.prod(shape)
    return np.random.SFC64(seed).random_raw(size // 4 + 1).view(np.int16)[:size].reshape(shape)


def lowest_kept_level(rate: float) -> int:
    return round(rate * _LEVELS) - _LEVELS // 2


def dropout(x: Float[Tensor, "*shape"], rate: float) -> Float[Tensor, "*shape"]:
    """Zero each element at this rate, and scale the rest up."""
    lowest = lowest_kept_level(rate)
    kept_levels = _LEVELS // 2 - lowest
    if not 0 < kept_levels < _LEVELS or not runs_eagerly_on_cpu(x):
        return F.dropout(x, rate)
    # Written as numbers, because torch is slow to multiply by booleans.
    kept = torch.ge(torch.from_numpy(draw_levels(x.shape)), lowest, out=x.new_empty(x.shape))
    return _Scaled.apply(x, kept, _LEVELS / kept_levels)


class _Scaled(torch.autograd.Function):
    """`x * kept * scale` in one pass each way, without first rounding the scale to bfloat16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.scale = scale
        return torch.addcmul(x.new_zeros(()), x, kept, value=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Scaled.apply(grad, *ctx.saved_tensors, ctx.scale), None, None


class Dropout(nn.Dropout):
    def forward(self, x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return dropout(x, self.p) if self.training else x
