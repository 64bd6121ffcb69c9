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
    """Keep the activations of probes and evaluations under this size; otherwise it is 2 GB."""
    check_float("the memory budget", gigabytes, 0)
    token = _GIGABYTES.set(gigabytes)
    try:
        yield
    finally:
        _GIGABYTES.reset(token)


def pack_tokens(model: Network) -> int:
    """How many tokens one pass over patches may recompute a layer. A GPU wants large passes."""
    return model.cfg.n_ctx * (1 if model.device.type == "cpu" else 4)


def _bytes_per_pair(model: Network) -> int:
    """At worst every kind of site is kept for both sides, beside one layer's temporaries."""
    cfg = model.cfg
    width, patterns = max(cfg.d_model, cfg.n_heads * cfg.d_head), cfg.n_heads * cfg.n_ctx
    kept = 2 * cfg.n_layers * (9 * width + patterns)
    packed = pack_tokens(model)
    working = 12 * width + 3 * cfg.d_mlp + 4 * cfg.n_heads * (cfg.n_ctx + packed)
    return (cfg.n_ctx * kept + packed * working) * cfg.dtype.itemsize


def slices(model: Network, n: int, cpu_chunk: int) -> list[slice]:
    """Batches that fit the budget, of one sequence at the least."""
    size = max(1, int(_GIGABYTES.get() * 1e9) // _bytes_per_pair(model))
    if model.device.type == "cpu":
        size = min(size, cpu_chunk)
    return [slice(start, start + size) for start in range(0, n, size)]


def chunks(model: Network, n: int) -> list[slice]:
    """A probe's batches."""
    needed, budget = _bytes_per_pair(model), _GIGABYTES.get()
    if needed > budget * 1e9:
        raise InputError(
            f"one pair needs {needed / 1e9:.4f} GB, over the memory budget of {budget} GB."
        )
    return slices(model, n, CPU_CHUNK)
