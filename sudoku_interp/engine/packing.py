"""Many edited runs as one sequence.

The tokens that each variant changes are laid end to end. Each of them sees its own variant's new
keys, and the unedited run's keys everywhere else. So the model's own blocks run many sites in one
pass, and the unedited keys and values are shared between them.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.engine.edits import position_first
from sudoku_interp.engine.packed_attention import (
    Correction,
    NewKeys,
    NewStream,
    Unedited,
    attend,
    put,
    repays_correcting,
    repays_new_stream,
    take,
)
from sudoku_interp.engine.packed_mlp import PackedMLP
from sudoku_interp.engine.reach import EditTable, Held, Rows, places_in, positions_of
from sudoku_interp.engine.sites import NEURON_KINDS, hook_name
from sudoku_interp.model.attention import PARTS, Bias, Heads, Part
from sudoku_interp.model.block import Block, unrotated
from sudoku_interp.model.devices import send, send_together
from sudoku_interp.model.hooks import changing
from sudoku_interp.model.layers import Stream
from sudoku_interp.model.memory import step_tokens
from sudoku_interp.model.network import Network, PositionIds
from sudoku_interp.sudoku.geometry import N_CELLS

#: What a pack needs of the unedited run.
KEPT_KINDS = ("resid_pre", "q", "k", "v")
_AFTER_ATTENTION = ("attn_out", "resid_mid", *NEURON_KINDS, "mlp_out", "resid_post")


class Base:
    """What all the packs of a sweep share: the unedited run of one batch, and the model."""

    def __init__(
        self, model: Network, cache: dict[str, Tensor], bias: Bias, ids: PositionIds
    ) -> None:
        self.model = model
        self.cache = cache
        self.bias = bias
        self.ids = ids
        self.mlps = [PackedMLP(block.mlp) for _, block in model.each_block()]


class Pack:
    """One pass over some variants and rows."""

    def __init__(self, base: Base, edits: EditTable, rows: Rows) -> None:
        self.base = base
        self.model = model = base.model
        self._edits = edits.in_rows(rows)
        self.rows = rows
        self.reach = edits.reach(rows)
        self.device = model.device
        self._chunk = max(1, step_tokens(model) // len(rows))
        self._row_index = self._index(rows)
        self.bias = self._in_rows(base.bias)
        self.ids = self._in_rows(base.ids)
        self.rotate = model.rotary_positions(self.ids)

    def run(self) -> Float[Tensor, "row token d_model"]:
        """Return the last layer's output in `self.rows`, at the tokens in `reach.queries[-1]`."""
        resid = torch.empty(0)
        held = np.zeros_like(self.reach.queries[0])
        for layer, block in self.model.each_block():
            moved, _, queries = (flags[layer] for flags in self.reach)
            if queries.any():
                resid = self._merged(layer, "resid_pre", moved, held, resid)
                resid = self._block(layer, block, self._edited(layer, "resid_pre", moved, resid))
                held = queries
        return resid

    def _block(self, layer: int, block: Block, x: Stream) -> Stream:
        """Return the layer's output at its queries, given its input where that has moved."""
        moved, _, queries = (flags[layer] for flags in self.reach)
        weights = self.model.embed.W_E
        found = weights.new_empty(len(self.rows), int(queries.sum()), weights.shape[1])
        edited = {k: self._is_edited(layer, k) for k in _AFTER_ATTENTION if self._edits[layer, k]}
        for asking, attended in self._attention(layer, block, x):
            for some in _by_position(asking, self._chunk):
                kinds = [kind for kind, tokens in edited.items() if (tokens & some).any()]
                mlp = partial(self.base.mlps[layer], positions_of(some))
                resid = self._merged(layer, "resid_pre", some, moved, x)
                changes = [
                    (hook_name(k, layer), partial(self._edited, layer, k, some)) for k in kinds
                ]
                with changing(self.model, changes):
                    shows_neurons = set(kinds) & set(NEURON_KINDS)
                    resid = block.after_attention(
                        resid, attended(some), block.mlp if shows_neurons else mlp
                    )
                if resid.shape == found.shape:
                    return resid
                put(found, send(places_in(queries, some), self.device), resid)
        return found

    def _attention(
        self, layer: int, block: Block, x: Stream
    ) -> Iterator[tuple[Held, Callable[[Held], Stream]]]:
        """Yield the layer's queries in sets, each with what attention writes at any of them."""
        moved, keys, queries = (flags[layer] for flags in self.reach)
        has_one_key = keys.sum(axis=1, keepdims=True) == 1
        correcting = queries & has_one_key & ~moved & ~self._is_edited(layer, "q", "pattern", "z")
        # Half precision has too few digits to take a key back out of a sum.
        correcting &= repays_correcting(correcting) and self.model.cfg.dtype.itemsize >= 4
        asking = queries & ~correcting
        unmade = repays_new_stream(self.model.cfg, queries, keys) & (self.rotate is unrotated)
        unmade &= ~self._is_edited(layer, "k", "v").any(axis=1)
        made = keys & ~unmade[:, None]

        def projected(parts: tuple[Part, ...], wanted: Held) -> list[Heads]:
            new = wanted & moved
            fresh = (
                block.project(self._part(x, moved, new), parts) if new.any() else [x] * len(parts)
            )
            first, *others = (
                self._edited(layer, part, wanted, self._merged(layer, part, wanted, new, value))
                for part, value in zip(parts, fresh, strict=True)
            )
            return [self._rotated(first, positions_of(wanted)), *others]

        def edited(variants: Int[np.ndarray, "variant"], pattern: Tensor) -> Tensor:
            some = np.zeros_like(asking)
            some[variants] = asking[variants]
            return self._edited(layer, "pattern", some, pattern)

        q, k, v = (self._cached(layer, part) for part in PARTS)
        old = Unedited(self.rotate(q), self.rotate(k), v, self.bias)
        new_keys = NewKeys(~unmade, made, *(projected(("k", "v"), made) if made.any() else (k, v)))
        if asking.any():
            new: list[NewKeys | NewStream] = [new_keys]
            if unmade.any():
                new.append(NewStream(unmade, moved, block.attention_input(x), block.attn))
            (q,) = projected(("q",), asking)
            z = attend(old, new, asking, q, edited, self._chunk)
            z = self._edited(layer, "z", asking, z)
            yield asking, lambda some: block.attn.write(self._part(z, asking, some))
        if correcting.any():
            yield correcting, Correction(block.attn, old, new_keys, correcting).at

    def _rotated(self, x: Heads, positions: Int[np.ndarray, "n"]) -> Heads:
        if self.rotate is unrotated:
            return x
        index = send(positions, self.device)
        ids = F.pad(self.ids, (N_CELLS, 0))[:, index]
        return self.model.rotary_positions(ids, index >= N_CELLS)(x)

    def _index(self, found: Int[np.ndarray, "n"]) -> Tensor | slice:
        if (np.diff(found) == 1).all():
            return slice(int(found[0]), int(found[-1]) + 1)
        return send(found, self.device)

    def _in_rows(self, value: Tensor) -> Tensor:
        return value if len(value) == 1 else value[self._row_index]

    def _cached(self, layer: int, kind: str) -> Tensor:
        return self._in_rows(self.base.cache[hook_name(kind, layer)])

    def _part(self, value: Tensor, held: Held, wanted: Held) -> Tensor:
        index = self._index(places_in(held, wanted))
        return value[:, index] if isinstance(index, slice) else take(value, index)

    def _is_edited(self, layer: int, *kinds: str) -> Held:
        found = np.zeros_like(self.reach.queries[layer])
        for kind in kinds:
            for placed in self._edits[layer, kind]:
                found.flat[placed.tokens] = True
        return found

    def _merged(self, layer: int, kind: str, wanted: Held, held: Held, value: Tensor) -> Tensor:
        """Return the activation at `wanted`: `value` where it is `held`, else the unedited one."""
        known = wanted & held
        if known.any():
            value = self._part(value, held, known)
        if np.array_equal(known, wanted):
            return value
        indices = [positions_of(wanted), places_in(wanted, known)]
        positions, places = send_together(indices, self.device)
        cached = take(self._cached(layer, kind), positions)
        if known.any():
            put(cached, places, value)
        return cached

    def _edited(self, layer: int, kind: str, held: Held, activation: Tensor) -> Tensor:
        """Make the edits in place. Every activation that comes here is the pack's own."""
        for edit, tokens, mask in self._edits[layer, kind]:
            if not (is_held := held.ravel()[tokens]).any():
                continue
            whole = position_first(kind, activation)
            tokens = tokens[is_held]
            mask = mask[:, is_held, :, None] if whole.ndim == 4 else mask[:, is_held, :1]
            indices = [np.flatnonzero(held).searchsorted(tokens), tokens % held.shape[1], mask]
            places, positions, where = send_together(indices, self.device)
            old = whole[:, places]
            new = edit.blended(old, self._in_rows(edit.value)[:, positions])
            whole[:, places] = torch.where(where.bool(), new, old)
        return activation


def _by_position(held: Held, size: int) -> Iterator[Held]:
    """Yield the tokens in about equal parts of about this size, each with whole positions."""
    totals = held.sum(axis=0).cumsum()
    parts = (totals - 1).clip(min=0) * -(-totals[-1] // size) // totals[-1]
    for part in np.unique(parts[held.any(axis=0)]):
        yield held & (parts == part)
