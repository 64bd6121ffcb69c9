"""The one loop over layers behind the fast paths, for a model whose code is our own.

Every hook point of a `Site` still fires. Ask `what_is_changed` before attaching your own hooks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.model.attention import Bias, Heads
from sudoku_interp.model.block import Rotation, Step, unrotated
from sudoku_interp.model.hooks import has_hooks
from sudoku_interp.model.layers import Stream
from sudoku_interp.model.network import Network, PositionIds, Tokens
from sudoku_interp.sudoku.geometry import N_CELLS

Read = Int[Tensor, "read"] | slice


class CachedKeys:
    """Each layer's rotated keys and values for the tokens so far, with room for `most` tokens."""

    def __init__(self, most: int) -> None:
        self._room = most
        self._stored: dict[int, list[Heads]] = {}
        self._lengths: dict[int, int] = {}

    def add(self, layer: int, k: Heads, v: Heads) -> list[Heads]:
        """Store these after the layer's earlier ones. Return the whole room, to be masked."""
        if layer not in self._stored:
            shape = len(k), self._room, *k.shape[2:]
            self._stored[layer] = [k.new_zeros(shape), v.new_zeros(shape)]
        start = self._lengths.get(layer, 0)
        self._lengths[layer] = end = start + k.shape[1]
        for stored, new in zip(self._stored[layer], (k, v), strict=True):
            stored[:, start:end] = new
        return self._stored[layer]

    def keep(self, length: int, rows: Int[Tensor, "batch"] | None = None) -> None:
        """Forget all but the first tokens. `rows` picks or repeats sequences."""
        self._lengths = dict.fromkeys(self._stored, length)
        if rows is not None:
            for stored in self._stored.values():
                stored[:] = [x.index_select(0, rows) for x in stored]


class Start(NamedTuple):
    """The stream that enters a layer, with its queries, keys and values if those are known."""

    layer: int
    resid: Stream
    q: Heads | None = None
    k: Heads | None = None
    v: Heads | None = None


def run_layers(
    model: Network,
    start: Start,
    bias: Bias,
    rotate: Rotation = unrotated,
    read: Read | None = None,
    cached: CachedKeys | None = None,
    mlps: Sequence[Step] = (),
) -> Float[Tensor, "batch read d_vocab"]:
    """Run some tokens from `start` on, and return the logits at those in `read`, or at all.

    They attend to the earlier tokens in `cached` and to each other, under `bias`. Their own keys
    and values are then added to `cached`. `mlps` may stand in for the blocks' own.
    """
    first, resid, q, k, v = start
    blocks = list(model.each_block())[first:]
    if not blocks and read is not None:
        resid = resid[:, read]
    for layer, block in blocks:
        # After the last layer's keys and values, only the tokens that are read still matter.
        asking = read if layer == model.cfg.n_layers - 1 else None
        if layer > first or k is None or v is None:
            resid = block.hook_resid_pre(resid)
            # A hook and a rotation both expect the query of every token.
            if asking is None or has_hooks(block.attn.hook_q) or rotate is not unrotated:
                q, k, v = block.project(resid)
            else:
                q = None
                k, v = block.project(resid, ("k", "v"))
        if asking is not None:
            resid = resid[:, asking]
            bias = bias[:, :, asking]
        if q is None:
            (q,) = block.project(resid, ("q",))
        else:
            q = rotate(q) if asking is None else rotate(q)[:, asking]
        k = rotate(k)
        if cached is not None:
            k, v = cached.add(layer, k, v)
            bias = F.pad(bias, (0, k.shape[1] - bias.shape[3]), value=-torch.inf)
        resid = block.finish(resid, q, k, v, bias, mlps[layer] if mlps else None)
    return model.read_out(resid)


def quick_pass(
    model: Network,
    tokens: Tokens,
    ids: PositionIds | None = None,
    read: Read | None = None,
    start: Start | None = None,
    mlps: Sequence[Step] = (),
) -> Float[Tensor, "batch read d_vocab"]:
    """Return the logits of whole sequences at the positions in `read`, or at all."""
    ids = model.position_ids(tokens, ids)
    start = start or Start(0, model(tokens, ids, stop_at_layer=0))
    bias = model.attention_bias(tokens[:, N_CELLS:], ids)
    return run_layers(model, start, bias, model.rotary_positions(ids), read, mlps=mlps)
