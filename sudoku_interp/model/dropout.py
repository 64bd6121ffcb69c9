"""Dropout. On a CPU its mask comes from NumPy, since torch takes ten times as long to draw one."""

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from sudoku_interp.model.devices import runs_eagerly_on_cpu

#: Each element draws 16 random bits, so the rate is rounded to a multiple of one in this many.
_LEVELS = 2**16


def dropout(x: Float[Tensor, "*shape"], rate: float) -> Float[Tensor, "*shape"]:
    """Zero each element at this rate, and scale the rest up. torch's seed decides which."""
    dropped_levels = round(rate * _LEVELS)
    if not 0 < dropped_levels < _LEVELS or not runs_eagerly_on_cpu(x):
        return F.dropout(x, rate)
    seed = int(torch.randint(2**62, (), device="cpu"))
    bits = np.random.SFC64(seed).random_raw(x.numel() // 4 + 1).view(np.int16)
    levels = torch.from_numpy(bits[: x.numel()]).view(x.shape)
    # Written as numbers, because torch is slow to multiply by booleans.
    kept = torch.ge(levels, dropped_levels - _LEVELS // 2, out=x.new_empty(x.shape))
    return (x * kept).mul_(_LEVELS / (_LEVELS - dropped_levels))


class Dropout(nn.Dropout):
    def forward(self, x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        return dropout(x, self.p) if self.training else x
