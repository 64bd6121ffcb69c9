"""Dropout, by our own kernel on a CPU."""

import ctypes
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.model.cpu_kernels import Mask, draw_mask, kernels_for


class Dropout(nn.Dropout):
    def __init__(self, cfg: SudokuConfig) -> None:
        super().__init__(cfg.dropout)
        #: Dropout does not depend on this, but shares a build with attention, which does.
        self.d_head = cfg.d_head

    def forward(self, x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        if self.training and self.p and (kernels := kernels_for(x, self.d_head)):
            return _Drop.apply(x, kernels, draw_mask(self.p))
        return super().forward(x)


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: ctypes.CDLL, mask: Mask) -> Tensor:
        ctx.kernels, ctx.mask, x = kernels, mask, x.contiguous()
        out = torch.empty_like(x)
        pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, out))
        kernels.drop(ctypes.byref(mask), *pointers, ctypes.c_int64(x.numel()))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Drop.apply(grad, ctx.kernels, ctx.mask), None, None
