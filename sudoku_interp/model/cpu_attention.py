"""Attention on a CPU, by the loops in `attention_loops.py`.

torch's kernel is made for long sequences and wide heads. It computes masked scores too, has no
dropout, and is slow in bfloat16.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.model.devices import runs_eagerly_on_cpu
from sudoku_interp.model.dropout import draw_levels, lowest_kept_level

Heads = Float[Tensor, "batch pos head d_head"]
Bias = Float[Tensor, "#batch #head query key"]

#: The most queries that are taken at once. Larger blocks are faster, but skip fewer keys.
_LARGEST_BLOCK = 40
#: Less work than this does not repay the loading of the loops.
_FEWEST_QUERIES = 8
_FEWEST_SCORES = 200_000


def suits(q: Heads, k: Heads, v: Heads, bias: Bias) -> bool:
    """Return whether `attend` takes these, and repays. It gives a learned bias no gradient."""
    return (
        all(runs_eagerly_on_cpu(x) for x in (q, k, v, bias))
        and q.shape[1] >= _FEWEST_QUERIES
        and q.shape[:3].numel() * k.shape[1] >= _FEWEST_SCORES
        and q.dtype in (torch.float32, torch.bfloat16)
        and k.shape == v.shape == (len(q), k.shape[1], *q.shape[2:])
        and not bias.requires_grad
    )


def attend(q: Heads, k: Heads, v: Heads, bias: Bias, dropout: float) -> Heads:
    """Return each head's output, as `scaled_dot_product_attention` would. Ask `suits` first."""
    return _Attend.apply(q, k, v, bias, dropout, torch.is_grad_enabled())


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Heads, k: Heads, v: Heads, bias: Bias, dropout: float, has_grad: bool
    ) -> Heads:
        # Imported here, so that only those who use Numba wait for it.
        from sudoku_interp.model import attention_loops

        batch, n_queries, n_heads, _ = q.shape
        askers, bias = _in_blocks(bias.expand(-1, -1, n_queries, k.shape[1]))
        visible = (bias.amax(dim=(0, 1)).amax(dim=-1) != -torch.inf).numpy()
        shape = batch, n_heads, int(visible.sum()), askers.shape[1]
        empty = 0, 0, 0, 0
        will_go_back = has_grad and any(ctx.needs_input_grad)
        patterns = q.new_empty(shape if will_go_back else empty, dtype=torch.float32)
        draws = draw_levels(shape) if dropout else np.empty(empty, np.int16)
        inputs = [x.float().contiguous() for x in (q, k, v)]
        ctx.save_for_backward(*inputs, patterns)
        ctx.masks = askers, visible, draws, lowest_kept_level(dropout)
        job = attention_loops.Job._make([*map(_array, (*inputs, patterns)), *ctx.masks])
        z = torch.empty_like(inputs[0])
        _on_each_example(attention_loops.forward, job, bias, z)
        return z.to(q.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_z: Heads) -> tuple[Tensor | None, ...]:
        from sudoku_interp.model import attention_loops

        saved = ctx.saved_tensors
        job = attention_loops.Job._make([*map(_array, saved), *ctx.masks])
        found = [torch.empty_like(x) for x in saved[:3]]
        _on_each_example(attention_loops.backward, job, d_z.float().contiguous(), *found)
        return *found, None, None, None


def _in_blocks(
    bias: Bias,
) -> tuple[Int[np.ndarray, "block query"], Float[Tensor, "#batch #head block key query"]]:
    """Return each block's queries and bias. Copies of the last query, all masked, fill the last."""
    n_queries = bias.shape[2]
    n_blocks = math.ceil(n_queries / _LARGEST_BLOCK)
    # The processor works on at least four numbers at once.
    size = 4 * math.ceil(n_queries / n_blocks / 4)
    spare = -n_queries % size
    askers = np.arange(n_queries + spare).clip(max=n_queries - 1).reshape(-1, size)
    bias = F.pad(bias.float(), (0, 0, 0, spare), value=-torch.inf)
    bias = rearrange(bias, "b h (block query) key -> b h block key query", query=size)
    return askers, bias.contiguous()


def _array(x: Tensor) -> np.ndarray:
    return x.detach().numpy()


def _on_each_example(loop: Callable[..., None], job: Any, *tensors: Tensor) -> None:
    """Share the examples out among as many threads as torch uses."""
    arguments = job, *map(_array, tensors)
    threads = min(torch.get_num_threads(), len(job.q))
    own, *others = pairwise(len(job.q) * share // threads for share in range(threads + 1))
    with ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(loop, *span, *arguments) for span in others]
        loop(*own, *arguments)
        for future in futures:
            future.result()
