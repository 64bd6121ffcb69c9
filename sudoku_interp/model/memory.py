"""How much a probe or an evaluation runs at once."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from sudoku_interp.errors import InputError, check_float
from sudoku_interp.model.network import Network

_GIGABYTES: ContextVar[float | None] = ContextVar("memory budget", default=None)
_GPU_SHARE: ContextVar[float] = ContextVar("share of a GPU", default=1.0)
#: Without a budget, activations may take this much on a CPU, and this part of a GPU's memory.
_CPU_GIGABYTES, _PART_OF_A_GPU = 2.0, 0.25
#: On a CPU, larger batches leave the processor's caches and run slower.
CPU_CHUNK = 128
#: On a CPU, a pass over patches holds at most this many tokens, and works on this many at once.
_CPU_PACK = 30_000
_CPU_STEP = 4096
#: With more variants than this, a pass spends more on planning than if it took more rows.
_CPU_VARIANTS = 640


@contextmanager
def memory_budget(gigabytes: float) -> Iterator[None]:
    """Keep the activations of probes and evaluations under this size.

    Otherwise they may take 2 GB on a CPU, and a quarter of a GPU's memory.
    """
    check_float("the memory budget", gigabytes, 0)
    token = _GIGABYTES.set(gigabytes)
    try:
        yield
    finally:
        _GIGABYTES.reset(token)


@contextmanager
def gpu_share(share: float) -> Iterator[None]:
    """Count only this share of a GPU's memory as ours, because other workers use the rest."""
    token = _GPU_SHARE.set(share)
    try:
        yield
    finally:
        _GPU_SHARE.reset(token)


def _on_cpu(model: Network) -> bool:
    return model.device.type == "cpu"


def _budget_bytes(model: Network) -> float:
    if (gigabytes := _GIGABYTES.get()) is not None:
        return gigabytes * 1e9
    if model.device.type != "cuda":
        return _CPU_GIGABYTES * 1e9
    total = torch.cuda.get_device_properties(model.device).total_memory
    return total * _PART_OF_A_GPU * _GPU_SHARE.get()


def _kept_and_working(model: Network) -> tuple[int, int]:
    """Return the bytes of one pair's activations, and of one layer's temporaries.

    At worst every kind of site is kept for both sides. A GPU gets more room for its passes over
    patches, since it wants large ones.
    """
    cfg = model.cfg
    width, patterns = max(cfg.d_model, cfg.n_heads * cfg.d_head), cfg.n_heads * cfg.n_ctx
    kept = 2 * cfg.n_layers * (9 * width + patterns)
    tokens = cfg.n_ctx * (1 if _on_cpu(model) else 4)
    working = 12 * width + 3 * cfg.d_mlp + 4 * cfg.n_heads * (cfg.n_ctx + tokens)
    return cfg.n_ctx * kept * cfg.dtype.itemsize, tokens * working * cfg.dtype.itemsize


def _bytes_per_pair(model: Network) -> int:
    return sum(_kept_and_working(model))


def pack_tokens(model: Network) -> int:
    """How many tokens one pass over patches may recompute a layer, counted over all its rows."""
    cfg = model.cfg
    kept, working = _kept_and_working(model)
    width = max(cfg.d_model, cfg.n_heads * cfg.d_head)
    each = 12 * width + 2 * cfg.d_mlp + 4 * cfg.n_heads * cfg.n_ctx
    tokens = int(_budget_bytes(model) * working / (kept + working) / each / cfg.dtype.itemsize)
    return min(tokens, _CPU_PACK) if _on_cpu(model) else tokens


def step_tokens(model: Network) -> int:
    """How many tokens of such a pass to work on at once. A CPU is slower on large tensors."""
    return min(pack_tokens(model), _CPU_STEP) if _on_cpu(model) else pack_tokens(model)


def pack_variants(model: Network, reads: int) -> int:
    """How many variants' logits may be held at once, if each has them at this many tokens."""
    most = max(1, pack_tokens(model) * model.cfg.d_model // (reads * model.cfg.d_vocab))
    return min(most, _CPU_VARIANTS) if _on_cpu(model) else most


def _bytes_per_reply(model: Network) -> int:
    """The key-value cache and a copy of it, beside one layer's temporaries."""
    cfg = model.cfg
    width = max(cfg.d_model, cfg.n_heads * cfg.d_head)
    working = 12 * width + 3 * cfg.d_mlp + 4 * cfg.n_heads * cfg.n_ctx
    return cfg.n_ctx * (4 * cfg.n_layers * width + working) * cfg.dtype.itemsize


def _cut(model: Network, n: int, bytes_each: int, cpu_chunk: int) -> list[slice]:
    size = max(1, int(_budget_bytes(model) // bytes_each))
    if _on_cpu(model):
        size = min(size, cpu_chunk)
    return [slice(start, start + size) for start in range(0, n, size)]


def reply_batches(model: Network, n: int, cpu_chunk: int) -> list[slice]:
    """Return batches for generation that fit the budget, of one sequence at the least."""
    return _cut(model, n, _bytes_per_reply(model), cpu_chunk)


def pair_batches(model: Network, n: int, cost: int = 1) -> list[slice]:
    """Return a method's batches, where one item needs as much as `cost` pairs do."""
    needed, budget = cost * _bytes_per_pair(model), _budget_bytes(model)
    if needed > budget:
        raise InputError(
            f"one pair needs {needed / 1e9:.4f} GB, over the memory budget of {budget / 1e9:g} GB."
        )
    return _cut(model, n, needed, max(1, CPU_CHUNK // cost))


def most_under_own_budget(model: Network, cost: int) -> float:
    """Return how many items fit at once in a budget that the user has set. Without one, any do."""
    gigabytes = _GIGABYTES.get()
    return (
        math.inf if gigabytes is None else int(gigabytes * 1e9 // (cost * _bytes_per_pair(model)))
    )


def room_in_half(model: Network) -> int:
    """Return how many numbers can be kept for a whole call, and leave half the budget free."""
    return int(_budget_bytes(model) / 2 / max(4, model.cfg.dtype.itemsize))
