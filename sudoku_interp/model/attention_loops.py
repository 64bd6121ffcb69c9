"""The loops of `cpu_attention.py`, which Numba compiles on first use and then keeps on disk.

They take one block of one head's queries at a time, against the keys that any of those can see.
Scores are laid out [key, query], so that a softmax runs on all the block's queries at once.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float32, Int, Int16
from numba import njit

Heads = Float32[np.ndarray, "batch pos head d_head"]
Example = Float32[np.ndarray, "pos head d_head"]
Rows = Float32[np.ndarray, "token d_head"]
Scores = Float32[np.ndarray, "key query"]
Tokens = Int[np.ndarray, "token"]
Bias = Float32[np.ndarray, "#batch #head block key query"]

compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})
f32 = np.float32


class Job(NamedTuple):
    """What both directions need."""

    q: Heads
    k: Heads
    v: Heads
    #: The patterns, block after block. This is empty if no backward pass will follow.
    patterns: Float32[np.ndarray, "batch head visible_key query"]
    #: The tokens that ask in each block, and whether any of them can see each key.
    askers: Int[np.ndarray, "block query"]
    visible: Bool[np.ndarray, "block key"]
    #: A weight is dropped if its draw is below `lowest_kept`. This is empty without dropout.
    draws: Int16[np.ndarray, "batch head visible_key query"]
    lowest_kept: int


@compiled
def forward(first: int, last: int, job: Job, bias: Bias, z: Heads) -> None:
    """Write each head's output to `z`, for the examples from `first` up to `last`."""
    seen = [np.flatnonzero(row) for row in job.visible]
    _, _, n_heads, d_head = z.shape
    for n in range(first, last):
        q, k, v = _fetched(job.q[n]), _fetched(job.k[n]), _fetched(job.v[n])
        z[n].fill(0)
        for head in range(n_heads):
            end = 0
            for block, keys in enumerate(seen):
                queries = job.askers[block]
                start = end
                end += len(keys)
                if job.patterns.size:
                    pattern = job.patterns[n, head, start:end]
                else:
                    pattern = np.empty((len(keys), len(queries)), f32)
                np.dot(_rows(k, head, keys), _turned(_rows(q, head, queries)), pattern)
                _softmax(pattern, d_head, bias[n % len(bias), head % bias.shape[1], block], keys)
                if job.draws.size:
                    pattern = _dropped(pattern, job.draws[n, head, start:end], job.lowest_kept)
                _add_rows(z[n], head, queries, pattern.T @ _rows(v, head, keys))


@compiled
def backward(
    first: int, last: int, job: Job, d_z: Heads, d_q: Heads, d_k: Heads, d_v: Heads
) -> None:
    """Write the gradients of the queries, keys and values to `d_q`, `d_k` and `d_v`."""
    seen = [np.flatnonzero(row) for row in job.visible]
    _, _, n_heads, d_head = d_z.shape
    for n in range(first, last):
        q, k, v = _fetched(job.q[n]), _fetched(job.k[n]), _fetched(job.v[n])
        upstream = _fetched(d_z[n])
        for gradient in (d_q, d_k, d_v):
            gradient[n].fill(0)
        for head in range(n_heads):
            end = 0
            for block, keys in enumerate(seen):
                queries = job.askers[block]
                start = end
                end += len(keys)
                used = pattern = job.patterns[n, head, start:end]
                if job.draws.size:
                    used = _dropped(pattern, job.draws[n, head, start:end], job.lowest_kept)
                d_z_rows = _rows(upstream, head, queries)
                d_scores = _rows(v, head, keys) @ _turned(d_z_rows)
                _softmax_backward(d_scores, d_head, used, pattern)
                _add_rows(d_q[n], head, queries, d_scores.T @ _rows(k, head, keys))
                _add_rows(d_k[n], head, keys, d_scores @ _rows(q, head, queries))
                _add_rows(d_v[n], head, keys, used @ d_z_rows)


@compiled
def _fetched(x: Example) -> Example:
    """Read an example from memory in order, which is much faster than one head at a time."""
    copy = np.empty_like(x)
    source, target = x.reshape(-1), copy.reshape(-1)
    for at in range(x.size):
        target[at] = source[at]
    return copy


@compiled
def _rows(x: Example, head: int, tokens: Tokens) -> Rows:
    rows = np.empty((len(tokens), x.shape[2]), f32)
    for row in range(len(tokens)):
        token = tokens[row]
        for d in range(x.shape[2]):
            rows[row, d] = x[token, head, d]
    return rows


@compiled
def _turned(rows: Rows) -> Float32[np.ndarray, "d_head token"]:
    """A small product is much slower if its second factor is a transposed view."""
    turned = np.empty(rows.shape[::-1], f32)
    for d in range(rows.shape[1]):
        for row in range(len(rows)):
            turned[d, row] = rows[row, d]
    return turned


@compiled
def _add_rows(x: Example, head: int, tokens: Tokens, rows: Rows) -> None:
    for row in range(len(tokens)):
        token = tokens[row]
        for d in range(x.shape[2]):
            x[token, head, d] += rows[row, d]


@compiled
def _softmax(scores: Scores, d_head: int, bias: Scores, keys: Tokens) -> None:
    """Turn dot products into the pattern, in place. A query that sees no key gets zeros."""
    n_keys, n_queries = scores.shape
    scale = f32(1 / np.sqrt(d_head))
    peak = np.full(n_queries, np.finfo(f32).min, f32)
    for row in range(n_keys):
        key = keys[row]
        for query in range(n_queries):
            score = scores[row, query] * scale + bias[key, query]
            scores[row, query] = score
            peak[query] = score if score > peak[query] else peak[query]
    total = np.full(n_queries, np.finfo(f32).tiny, f32)
    for row in range(n_keys):
        for query in range(n_queries):
            scores[row, query] = weight = _exp(scores[row, query] - peak[query])
            total[query] += weight
    share = f32(1) / total
    for row in range(n_keys):
        for query in range(n_queries):
            scores[row, query] *= share[query]


@compiled
def _softmax_backward(d_used: Scores, d_head: int, used: Scores, pattern: Scores) -> None:
    """Turn the gradient of the pattern after dropout into that of the dot products, in place."""
    n_keys, n_queries = pattern.shape
    scale = f32(1 / np.sqrt(d_head))
    total = np.zeros(n_queries, f32)
    for row in range(n_keys):
        for query in range(n_queries):
            d_used[row, query] *= used[row, query]
            total[query] += d_used[row, query]
    for row in range(n_keys):
        for query in range(n_queries):
            d_used[row, query] = scale * (d_used[row, query] - pattern[row, query] * total[query])


@compiled
def _dropped(pattern: Scores, draws: Int16[np.ndarray, "key query"], lowest_kept: int) -> Scores:
    scale = f32(2**16 / max(1, 2**15 - lowest_kept))
    used = np.empty_like(pattern)
    for row in range(len(pattern)):
        for query in range(pattern.shape[1]):
            is_kept = draws[row, query] >= np.int32(lowest_kept)
            used[row, query] = pattern[row, query] * (scale if is_kept else f32(0))
    return used


@compiled
def _exp(x: np.float32) -> np.float32:
    """e to the x for x <= 0, in arithmetic that runs on many numbers at once, as `np.exp` does not.

    It is a power of two times a Taylor series. Below e to the -40 it is zero, since a processor is
    slow on the tiniest floats.
    """
    # Adding 1.5 * 2^23 leaves the nearest whole number in a float's lowest bits.
    rounded = f32(x * f32(1 / np.log(2)) + f32(1.5 * 2**23))
    r = x - (rounded - f32(1.5 * 2**23)) * f32(np.log(2))
    series = r * f32(1 / 720) + f32(1 / 120)
    series = ((((series * r + f32(1 / 24)) * r + f32(1 / 6)) * r + f32(0.5)) * r + f32(1)) * r
    power = np.int32((rounded.view(np.int32) + 127) << 23).view(f32)
    return f32(0) if x < f32(-40) else (series + f32(1)) * power
