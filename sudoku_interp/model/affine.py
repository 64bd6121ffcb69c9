"""A linear map with a bias. In float32 on a CPU, training and our methods multiply with oneDNN.

torch otherwise uses MKL there, which takes up to twice as long on AMD's processors.
"""

from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.model.cpu_kernels import runs_eagerly_on_cpu

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
#: oneDNN generates code for each new shape, which a small product does not repay.
_FEWEST_ROWS = 512
#: It also keeps that code, so methods round their many shapes up to a few.
_ROW_STEP = 128
#: Set while one of our methods runs a model. A user's own calls keep torch's usual product, which
#: also supports `vmap` and forward-mode derivatives.
IN_A_METHOD = ContextVar("in a method", default=False)


def _product(x: Tensor, W: Tensor, b: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, W.T, b, "none", [], "")


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, W: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(x, W)
        return _product(x, W, b.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        x, W = ctx.saved_tensors
        # A second derivative needs a product that autograd can follow.
        product = torch.mm if torch.is_grad_enabled() else _product
        _, needs_W, needs_b = ctx.needs_input_grad
        d_W = product(x.T, grad) if needs_W else None
        return product(grad, W.T), d_W, grad.sum(dim=0) if needs_b else None


def affine(
    x: Float[Tensor, "*lead d_in"],
    W: Float[Tensor, "d_in d_out"],
    b: Float[Tensor, "d_out"],
    training: bool = False,
) -> Float[Tensor, "*lead d_out"]:
    """Return `x @ W + b`."""
    # As one matrix, since torch multiplies a sliced batch one sequence at a time.
    rows = x.flatten(0, -2)
    uses_onednn = (
        (training or (not torch.compiler.is_compiling() and IN_A_METHOD.get()))
        and _HAS_ONEDNN
        and runs_eagerly_on_cpu(rows)
        and len(rows) >= _FEWEST_ROWS
        and rows.dtype == W.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )
    if not uses_onednn:
        found = F.linear(rows, W.T, b)
    elif training:
        found = _Affine.apply(rows, W, b)
    else:
        # No method needs a weight's gradient. oneDNN is hundreds of times slower on a sliced one.
        padded = F.pad(rows, (0, 0, 0, spare)) if (spare := -len(rows) % _ROW_STEP) else rows
        found = _Affine.apply(padded, W.detach().contiguous(), b.detach())[: len(rows)]
    return found.unflatten(0, x.shape[:-1])
