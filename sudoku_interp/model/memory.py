"""How much a probe or an evaluation runs at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from sudoku_interp.errors import InputError, check_float
from sudoku_interp.model.network import Network

_GIGABYTES: ContextVar[float] = ContextVar("memory budget", default=2.0)
#: On a CPU, larger batches leave the processor's caches and run slower.
CPU_CHUNK = 128
#: The most patches whose logits are held at once.
PACK_VARIANTS = 64


@contextmanager
def memory_budget(gigabytes: float) -> Iterator[None]:
    """Keep the activations that probes hold under this size. It is 2 GB outside any such block."""
    check_float("the memory budget", gigabytes, 0)
    token = _GIGABYTES.set(gigabytes)
    try:
        yield
    finally:
        _GIGABYTES.reset(token)


def pack_tokens(model: Network) -> int:
    """How many tokens a layer the patches of one pass may recompute. A GPU wants few, large passes."""
    return model.cfg.n_ctx * (1 if model.device.type == "cpu" else 4)


def _bytes_per_pair(model: Network) -> int:
    """At worst every kind of site is kept for both sides, beside one layer's temporaries."""
    cfg = model.cfg
    width, patterns = max(cfg.d_model, cfg.n_heads * cfg.d_head), cfg.n_heads * cfg.n_ctx
    kept = 2 * cfg.n_layers * (9 * width + patterns)
    packed = pack_tokens(model)
    working = 12 * width + 3 * cfg.d_mlp + 4 * cfg.n_heads * (cfg.n_ctx + packed)
    return (cfg.n_ctx * kept + packed * working) * cfg.dtype.itemsize


def chunks(model: Network, n: int) -> list[slice]:
    needed, budget = _bytes_per_pair(model), _GIGABYTES.get()
    size = int(budget * 1e9) // needed
    if not size:
        raise InputError(
            f"one pair needs {needed / 1e9:.4f} GB, over the memory budget of {budget} GB."
        )
    if model.device.type == "cpu":
        size = min(size, CPU_CHUNK)
    return [slice(start, start + size) for start in range(0, n, size)]
