"""A linear map with a bias. In float32 on a CPU, training and our methods multiply with oneDNN.

torch otherwise uses MKL there, which takes up to twice as long on AMD's processors.
"""

from contextvars import ContextVar

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.model.devices import runs_eagerly_on_cpu

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()
#: oneDNN generates code for each new shape, which a small product does not repay.
_FEWEST_ROWS = 512
#: It also keeps that code, so methods round their many shapes up to a few.
_ROW_STEP = 128
#: Set while one of our methods runs a model. A user's own calls keep torch's usual product.
IN_A_METHOD = ContextVar("in a method", default=False)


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
        _HAS_ONEDNN
        and runs_eagerly_on_cpu(rows)
        and (training or IN_A_METHOD.get())
        and len(rows) >= _FEWEST_ROWS
        and rows.dtype == W.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )
    if not uses_onednn:
        found = F.linear(rows, W.T, b)
    elif training:
        # oneDNN is slow to find a bias's gradient.
        found = _by_convolution(rows, W) + b
    else:
        # No method needs a weight's gradient.
        padded = F.pad(rows, (0, 0, 0, spare)) if (spare := -len(rows) % _ROW_STEP) else rows
        found = _by_convolution(padded, W.detach(), b.detach())[: len(rows)]
    return found.unflatten(0, x.shape[:-1])


def _by_convolution(
    rows: Float[Tensor, "row d_in"],
    W: Float[Tensor, "d_in d_out"],
    b: Float[Tensor, "d_out"] | None = None,
) -> Float[Tensor, "row d_out"]:
    """A convolution with a kernel of one pixel is this product, and torch gives it to oneDNN.

    Unlike `to_mkldnn`, it copies neither input nor output. The dilation changes no number, but
    without one torch keeps a single image on a single thread for MKL.
    """
    image = rows[None, None].permute(0, 3, 1, 2)
    found = F.conv_transpose2d(image, W[:, :, None, None], b, dilation=2)
    return found.permute(0, 2, 3, 1).flatten(0, 2)
