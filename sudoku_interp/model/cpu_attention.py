"""Attention on a CPU, by the kernel in `cpu_kernels.c`."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.model.cpu_kernels import Mask, draw_mask, kernels_for, runs_eagerly_on_cpu

Heads = Float[Tensor, "batch pos head d_head"]
Bias = Float[Tensor, "#batch #head query key"]

#: The kernel keeps one head's keys and values on the stack, so larger ones are left to torch.
_WIDEST_HEAD, _MOST_KEYS = 64, 256
_FEWEST_QUERIES, _FEWEST_SCORES = 8, 200_000


class _Job(ctypes.Structure):
    _fields_ = tuple(
        (name, kind)
        for names, kind in (
            ("q k v d_z z d_q d_k d_v bias visible", ctypes.c_void_p),
            ("bias_batch_stride bias_head_stride n_heads n_queries n_keys", ctypes.c_int64),
            ("mask", Mask),
            ("scale", ctypes.c_float),
        )
        for name in names.split()
    )


def repays(q: Heads, k: Heads) -> bool:
    """Return whether there is enough work to be worth building the kernel, outside training."""
    return q.shape[1] >= _FEWEST_QUERIES and q.shape[:3].numel() * k.shape[1] >= _FEWEST_SCORES


def suits(q: Heads, k: Heads, v: Heads, bias: Bias) -> bool:
    """Return whether `attend` takes these. It gives a learned bias no gradient, for example."""
    return (
        all(runs_eagerly_on_cpu(x) for x in (q, k, v, bias))
        and q.dtype == k.dtype == v.dtype
        and k.shape == v.shape == (len(q), k.shape[1], *q.shape[2:])
        and q.shape[-1] <= _WIDEST_HEAD
        and 0 < k.shape[1] <= _MOST_KEYS
        and not bias.requires_grad
        and kernels_for(q, q.shape[-1]) is not None
    )


def attend(q: Heads, k: Heads, v: Heads, bias: Bias, dropout: float) -> Heads:
    """Return each head's output, as `scaled_dot_product_attention` would. Ask `suits` first."""
    return _Attend.apply(q.contiguous(), k.contiguous(), v.contiguous(), bias, dropout)


def _run(ctx: Any, **tensors: Tensor) -> None:
    job = _Job(**ctx.settings, **{name: tensor.data_ptr() for name, tensor in tensors.items()})
    on_examples, batch = partial(ctx.kernels.attend, ctypes.byref(job)), len(tensors["q"])
    threads = min(torch.get_num_threads(), batch)
    if threads <= 1:
        on_examples(0, batch)
        return
    ends = [batch * share // threads for share in range(threads + 1)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(on_examples, ends, ends[1:]))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Heads, k: Heads, v: Heads, bias: Bias, dropout: float) -> Heads:
        (batch, n_queries, n_heads, d_head), n_keys = q.shape, k.shape[1]
        ctx.kernels = kernels_for(q, d_head)
        lanes = ctypes.c_int.in_dll(ctx.kernels, "lanes").value
        bias = bias.float().expand(-1, -1, n_queries, n_keys)
        bias = F.pad(bias, (0, 0, 0, -n_queries % lanes), value=-torch.inf)
        bias = rearrange(bias, "b h (block lane) key -> b h block key lane", lane=lanes)
        visible = bias.amax(dim=(0, 1)).amax(dim=-1).ne(-torch.inf).contiguous()
        bias = bias.contiguous().expand(batch, n_heads, -1, -1, -1)
        ctx.settings = {
            "bias_batch_stride": bias.stride(0) // lanes,
            "bias_head_stride": bias.stride(1) // lanes,
            "n_heads": n_heads,
            "n_queries": n_queries,
            "n_keys": n_keys,
            "mask": draw_mask(dropout),
            "scale": d_head**-0.5,
        }
        z = torch.empty_like(q)
        _run(ctx, q=q, k=k, v=v, bias=bias, visible=visible, z=z)
        ctx.save_for_backward(q, k, v, bias, visible)
        return z

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_z: Heads) -> tuple[Tensor | None, ...]:
        given = dict(zip(("q", "k", "v", "bias", "visible"), ctx.saved_tensors, strict=True))
        found = {f"d_{part}": torch.empty_like(given[part]) for part in "qkv"}
        _run(ctx, **given, **found, d_z=d_z.contiguous())
        return *found.values(), None, None
