"""Many edited runs as one sequence.

The tokens that each variant changes are laid end to end. A mask lets each of them see its own
variant's new keys, and the unedited run's keys everywhere else. So the model's own blocks run many
sites in one pass, and the unedited keys and values are shared between them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sudoku_interp.engine.edits import Edit, Reach, Variant, position_first
from sudoku_interp.engine.sites import hook_name
from sudoku_interp.model.attention import Bias, Heads, Part
from sudoku_interp.model.block import Block
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooks import changing
from sudoku_interp.model.layers import Stream
from sudoku_interp.model.network import Network, PositionIds
from sudoku_interp.sudoku.geometry import N_CELLS

#: Which tokens of which variants a packed tensor holds, in reading order.
Held = Bool[np.ndarray, "variant pos"]
#: What a pack needs of the unedited run.
KEPT_KINDS = ("resid_pre", "q", "k", "v")
_IN_FINISH = ("pattern", "z", "attn_out", "resid_mid", "pre", "post", "mlp_out", "resid_post")
#: Picking out the rows that change costs a copy, so it has to save this share of them.
_WORTH_SKIPPING = 0.15


class Pack:
    """One pass over some variants, given the activations and attention bias of the unedited run."""

    def __init__(
        self,
        model: Network,
        cache: dict[str, Tensor],
        bias: Bias,
        ids: PositionIds,
        variants: Sequence[Variant],
        reach: Reach,
    ) -> None:
        self.model = model
        self.cache = cache
        self.reach = reach
        self.device = model.device
        changed = reach.rows.any(axis=0)
        self.rows: Bool[np.ndarray, "batch"] = changed | (changed.mean() >= 1 - _WORTH_SKIPPING)
        self.row_index = self._index(np.flatnonzero(self.rows))
        self.bias = bias if len(bias) == 1 else _select(bias, 0, self.row_index)
        self.ids = F.pad(ids, (N_CELLS, 0))
        self.edits: dict[tuple[int, str], list[tuple[int, Edit]]] = defaultdict(list)
        for index, variant in enumerate(variants):
            for edit in variant:
                self.edits[edit.site.layer, edit.site.kind].append((index, edit))

    def run(self) -> Float[Tensor, "row token d_model"]:
        """Return the last layer's output in `self.rows`, at the tokens in `reach.queries[-1]`."""
        resid = torch.empty(0)
        held = np.zeros_like(self.reach.queries[0])
        for layer, block in self.model.each_block():
            if self.reach.queries[layer].any():
                resid = self._block(layer, block, resid, held)
                held = self.reach.queries[layer]
        return resid

    def _block(self, layer: int, block: Block, resid: Stream, held: Held) -> Stream:
        reach = self.reach
        moved = reach.moved[layer]
        keys = reach.keys[layer]
        queries = reach.queries[layer]
        span = moved | queries
        x = self._edited(
            layer, "resid_pre", span, self._merged(layer, "resid_pre", span, held, resid)
        )

        def projected(parts: tuple[Part, ...], wanted: Held) -> list[Heads]:
            new = wanted & moved
            fresh = [x] * len(parts)
            if new.any():
                fresh = block.project(self._part(x, span, new), parts)
            return [
                self._edited(layer, part, wanted, self._merged(layer, part, wanted, new, value))
                for part, value in zip(parts, fresh, strict=True)
            ]

        (q,) = projected(("q",), queries)
        old, places, visible = _visibility(queries, keys)
        pieces = [[self._cached(layer, part, old)] if len(old) else [] for part in "kv"]
        for piece, new in zip(
            pieces, projected(("k", "v"), keys) if keys.any() else (), strict=False
        ):
            piece.append(new)
        k, v = (torch.cat(piece, dim=1) if len(piece) > 1 else piece[0] for piece in pieces)
        hidden = send(~visible, self.device)
        columns = self._index(places)
        bias = self.bias[:, :, self._index(np.nonzero(queries)[1])][..., columns]
        bias = bias.masked_fill(hidden, -torch.inf)

        def on_packed_keys(pattern: Tensor) -> Tensor:
            return pattern[..., columns].masked_fill(hidden[:, None], 0)

        q = self._rotated(q, np.nonzero(queries)[1])
        k = self._rotated(k, places)
        with self._hooked(layer, queries, on_packed_keys):
            return block.finish(self._part(x, span, queries), q, k, v, bias)

    def _rotated(self, x: Heads, positions: Int[np.ndarray, "n"]) -> Heads:
        is_text = send(positions >= N_CELLS, self.device)
        return self.model.rotary_positions(self._take(self.ids, positions), is_text)(x)

    def _index(self, found: Int[np.ndarray, "n"]) -> Tensor | slice:
        if (np.diff(found) == 1).all():
            return slice(int(found[0]), int(found[-1]) + 1)
        return send(found, self.device)

    def _take(self, value: Tensor, positions: Int[np.ndarray, "n"]) -> Tensor:
        value = _select(value, 1, self._index(positions))
        return value if len(value) == 1 else _select(value, 0, self.row_index)

    def _cached(self, layer: int, kind: str, positions: Int[np.ndarray, "n"]) -> Tensor:
        return self._take(self.cache[hook_name(kind, layer)], positions)

    def _part(self, value: Tensor, held: Held, wanted: Held) -> Tensor:
        return _select(value, 1, self._index(np.flatnonzero(wanted[held])))

    def _merged(self, layer: int, kind: str, wanted: Held, held: Held, value: Tensor) -> Tensor:
        """Return the activation at `wanted`: `value` where it is `held`, else the unedited one."""
        if held[wanted].all():
            return value
        cached = self._cached(layer, kind, np.nonzero(wanted)[1])
        if not held.any():
            return cached
        return cached.index_copy(1, send(np.flatnonzero(held[wanted]), self.device), value)

    def _edited(
        self,
        layer: int,
        kind: str,
        held: Held,
        activation: Tensor,
        adapt: Callable[[Tensor], Tensor] = lambda value: value,
    ) -> Tensor:
        """Edits that draw on one tensor are made at once, however many variants they belong to."""
        old = position_first(kind, activation)
        variants, positions = np.nonzero(held)
        n_heads = old.shape[2] if old.ndim == 4 else 1
        sources: dict[Any, tuple[Edit, np.ndarray]] = {}
        for number, (index, edit) in enumerate(self.edits[layer, kind]):
            if len(tokens := np.flatnonzero(variants == index)):
                key = id(edit.value) if edit.is_plain_copy else (number,)
                if key not in sources:
                    sources[key] = edit, np.zeros((len(self.rows), len(positions), n_heads), bool)
                where = edit.where[:, positions[tokens], None] & edit.heads(n_heads)
                sources[key][1][:, tokens] |= where
        for edit, mask in sources.values():
            mask = mask[self.rows, ..., None] if old.ndim == 4 else mask[self.rows]
            new = edit.blended(old, adapt(self._take(edit.value, positions)))
            old = torch.where(send(mask, self.device), new, old)
        return position_first(kind, old)

    def _hooked(
        self, layer: int, held: Held, adapt: Callable[[Tensor], Tensor]
    ) -> AbstractContextManager[None]:
        def edited(kind: str, output: Tensor) -> Tensor:
            if kind == "pattern":
                return self._edited(layer, kind, held, output, adapt)
            return self._edited(layer, kind, held, output)

        kinds = [kind for kind in _IN_FINISH if self.edits[layer, kind]]
        return changing(self.model, [(hook_name(k, layer), partial(edited, k)) for k in kinds])


def _select(value: Tensor, axis: int, index: Tensor | slice) -> Tensor:
    if isinstance(index, slice):
        return value.narrow(axis, index.start, index.stop - index.start)
    return value.index_select(axis, index)


def _visibility(
    queries: Held, keys: Held
) -> tuple[Int[np.ndarray, "old"], Int[np.ndarray, "key"], Bool[np.ndarray, "query key"]]:
    """Return the unedited keys in use, every key's position, and which keys a query may see.

    Whether one position may attend to another is left to the model's own mask.
    """
    askers, asked_at = np.nonzero(queries)
    owners, new = np.nonzero(keys)
    kept = ~keys[askers]
    kept[:, max(N_CELLS, asked_at.max() + 1) :] = False
    old = np.flatnonzero(kept.any(axis=0))
    visible = np.concatenate([kept[:, old], askers[:, None] == owners], axis=1)
    return old, np.concatenate([old, new]), visible
