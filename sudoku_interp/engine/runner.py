"""The one runner: some problems, under some edits, read at some positions.

It owns the batches, the memory budget, the device, the modes, and the choice between packed and
plain passes. A method says only what to change and what to measure.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import groupby

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sudoku_interp.engine.edits import (
    Edit,
    Variant,
    as_changes,
    at_every_token,
    is_packable,
    position_first,
    require_one_outcome,
)
from sudoku_interp.engine.packing import KEPT_KINDS, Base, Pack
from sudoku_interp.engine.reach import EditTable
from sudoku_interp.engine.sites import EMBEDDING_KINDS, KEY_KINDS, KINDS, Site, hook_name
from sudoku_interp.errors import InputError
from sudoku_interp.model.block import Rotation
from sudoku_interp.model.devices import send, send_together
from sudoku_interp.model.fast_paths import what_is_changed
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.hooks import changing
from sudoku_interp.model.measuring import measuring
from sudoku_interp.model.memory import pack_tokens, pack_variants, pair_batches, step_tokens
from sudoku_interp.model.network import PositionIds
from sudoku_interp.model.quick_pass import Start, quick_pass
from sudoku_interp.model.record import require_seen
from sudoku_interp.sudoku.geometry import N_CELLS, Grids
from sudoku_interp.tasks.pairs import Pairs

ReadLogits = Float[Tensor, "batch read d_vocab"]
#: Running repeated problems once costs a copy, so at most this share may be distinct.
_WORTH_MERGING = 0.75


def in_batches(
    model: HookedSudokuTransformer,
    n: int,
    work: Callable[[slice], Sequence[Tensor]],
    *,
    cost: int = 1,
    summed: bool = False,
) -> list[Tensor]:
    """Call `work` on batches of `n` items, and return each of its outputs whole, on the CPU.

    An output has a row for each item, unless it is to be `summed` over the batches. One item needs
    as much memory as `cost` pairs do.
    """
    found: list[Tensor] = []
    with measuring(model):
        for at in pair_batches(model, n, cost):
            parts = [part.detach().cpu() for part in work(at)]
            # Made once and filled in, so that no small tensor outlives a batch's large ones.
            found = found or [p.new_zeros(p.shape if summed else (n, *p.shape[1:])) for p in parts]
            for whole, part in zip(found, parts, strict=True):
                whole[... if summed else at] += part
    return found


def as_numpy(values: Tensor) -> np.ndarray:
    return (values.float() if values.is_floating_point() else values).numpy()


class Run:
    """One batch of recipients without any edit, kept so that edited runs can start from it.

    `cache` holds the hooks in `keep`. `read` says where the logits are wanted, by default at each
    read-out. Later tokens are left out, unless `whole` or the model's own code might notice.
    A run that lends activations to others takes the sorted labels of their grids, `lends_to`.
    """

    def __init__(
        self,
        model: HookedSudokuTransformer,
        pairs: Pairs,
        keep: Iterable[str] = (),
        *,
        read: Int[np.ndarray, "batch read"] | None = None,
        whole: bool = False,
        ids: PositionIds | None = None,
        lends_to: Grids | None = None,
    ) -> None:
        require_seen(model, pairs.format)
        self.model = model
        self.pairs = pairs
        self._keep = set(keep)
        self.read = pairs.readouts() if read is None else read
        tokens = pairs.tokens(model.cfg.new_words)
        self._is_changed = what_is_changed(model) is not None
        self.length = tokens.shape[1] if whole or self._is_changed else int(self.read.max()) + 1
        self.tokens = send(model._checked_ids(tokens)[:, : self.length], model.device)
        #: The positions that any problem reads.
        self.columns = np.unique(self.read)
        self._words = tokens[:, : self.length]
        if ids is None and model.positions.draws_ids:
            grids = pairs.grids if lends_to is None else lends_to
            labelled = send(np.hstack([grids, tokens[:, N_CELLS:]]), model.device)
            ids = model.drawn_ids(labelled, len(pairs.format) if pairs.format else None)
        self._ids = None if ids is None else ids[:, : self.length - N_CELLS]
        self._read = send(self.read, model.device)
        self._where: dict[str, Bool[np.ndarray, "batch pos"]] = {}

    def where(self, role: str) -> Bool[np.ndarray, "batch pos"]:
        if role not in self._where:
            self._where[role] = self.pairs.tokens_with(role)[:, : self.length]
        return self._where[role]

    @contextmanager
    def _hooked(self, edits: Variant, keep: Iterable[str]) -> Iterator[dict[str, Tensor]]:
        cache: dict[str, Tensor] = {}

        def save(hook: str, value: Tensor) -> Tensor:
            # A user's hook may change a value in place after we have seen it.
            kept = value.clone() if self._is_changed else value
            cache[hook] = at_every_token(hook.rpartition("hook_")[2], kept, self.length)
            return kept if value.requires_grad else value

        saving = [(hook, partial(save, hook)) for hook in keep]
        with changing(self.model, [*as_changes(edits), *saving]):
            yield cache

    def forward(
        self, edits: Variant = (), keep: Iterable[str] = ()
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the logits at every position and the kept activations, from one plain pass."""
        with self._hooked(edits, keep) as cache:
            logits = self.model(self.tokens, *([] if self._ids is None else [self._ids]))
        if not isinstance(logits, Tensor) or logits.shape[:2] != self.tokens.shape:
            raise InputError("the model's forward must return logits for every position.")
        return logits, cache

    def quickly(
        self, edits: Variant = (), keep: Iterable[str] = ()
    ) -> tuple[Float[Tensor, "batch column d_vocab"], dict[str, Tensor]]:
        """Return the logits at `columns` and the kept activations, with no needless work.

        Edited passes start at the first edit's layer, and a repeated problem is run once.
        """
        keep = set(keep)
        columns = send(self.columns, self.model.device)
        if not self.packs or any(hook.rpartition("hook_")[2] not in KINDS for hook in keep):
            logits, cache = self.forward(edits, keep)
            return logits[:, columns], cache
        last = self.model.cfg.n_layers - 1
        hooks = keep | {edit.site.hook for edit in edits}
        in_last = {hook for hook in hooks if hook.startswith(f"blocks.{last}.")}
        read = None if in_last - {hook_name(kind, last) for kind in KEPT_KINDS} else columns
        start = None
        tokens = self.tokens
        repeats = None
        if edits and not keep:
            layer = min(edit.site.layer for edit in edits)
            early = {hook_name(kind, layer) for kind in (*KEPT_KINDS, *EMBEDDING_KINDS)}
            start = None if early & hooks else self.start_of(layer)
        elif not edits and (self._ids is None or len(self._ids) == 1):
            _, firsts, each = np.unique(self._words, axis=0, return_index=True, return_inverse=True)
            if len(firsts) <= _WORTH_MERGING * len(tokens):
                repeats = send(each.ravel(), tokens.device)
                tokens = tokens[send(firsts, tokens.device)]
        with self._hooked(edits, keep) as cache:
            logits = quick_pass(self.model, tokens, self._ids, read, start)
        logits = logits[:, columns] if read is None else logits
        if repeats is None:
            return logits, cache
        return logits[repeats], {hook: cache.pop(hook)[repeats] for hook in list(cache)}

    def start_of(self, layer: int) -> Start:
        return Start(layer, *(self.cache[hook_name(kind, layer)] for kind in KEPT_KINDS))

    def from_columns(self, logits: Float[Tensor, "*variant batch column d_vocab"]) -> Tensor:
        """Return each problem's own read positions, out of those that any problem reads."""
        rank = send(np.searchsorted(self.columns, self.read), logits.device)[..., None]
        return logits.take_along_dim(rank[(None,) * (logits.ndim - 3)], dim=-2)

    def at_read(self, logits: Float[Tensor, "batch pos d_vocab"]) -> ReadLogits:
        return logits.take_along_dim(self._read[..., None], dim=1)

    @cached_property
    def packs(self) -> bool:
        """Whether passes may be packed, since the model's code is our own."""
        return not (self._is_changed or self.model.cfg.grid_sees_prompt)

    @cached_property
    def _unedited(self) -> tuple[Tensor, dict[str, Tensor]]:
        layers = range(self.model.cfg.n_layers if self.packs else 0)
        return self.quickly((), self._keep | {hook_name(k, n) for k in KEPT_KINDS for n in layers})

    @property
    def cache(self) -> dict[str, Tensor]:
        return self._unedited[1]

    @cached_property
    def logits(self) -> ReadLogits:
        return self.from_columns(self._unedited[0])

    @cached_property
    def ids(self) -> PositionIds:
        return self.model.position_ids(self.tokens, self._ids)

    @cached_property
    def rotate(self) -> Rotation:
        """Turns queries or keys, as their hooks hold them, into what attention compares."""
        return self.model.rotary_positions(self.ids)

    def at(
        self, hook: str, positions: Int[np.ndarray, "batch"], rotated: bool = False
    ) -> Float[Tensor, "batch ..."]:
        """Return a kept activation at one token of each problem: in a pattern, at that query."""
        value = position_first(hook.rpartition("hook_")[2], self.cache[hook])
        value = self.rotate(value) if rotated else value
        return value[torch.arange(len(value), device=value.device), send(positions, value.device)]

    def from_donors(self, sites: Iterable[Site]) -> tuple[dict[str, Tensor], ReadLogits]:
        """Return the donors' activations at the recipients' positions, and the donors' logits.

        Both mean something only where a donor has the token. Any attention scores must be kept.
        """
        kinds = {site.hook: site.kind for site in sites}
        source = self.pairs.source[:, : self.length]
        read = np.take_along_axis(source, self.read, axis=1).clip(min=0)
        read = np.hstack([read, np.full((len(read), 1), source.max())])
        theirs = Run(self.model, self.pairs.reversed(), read=read, lends_to=self.pairs.grids)
        logits, cache = theirs.quickly((), kinds)
        index = send(source, self.model.device)
        values = {hook: self._aligned(kinds[hook], hook, cache.pop(hook), index) for hook in kinds}
        return values, theirs.from_columns(logits)[:, :-1]

    def _aligned(
        self, kind: str, hook: str, donor: Tensor, source: Int[Tensor, "batch pos"]
    ) -> Tensor:
        each = torch.arange(len(source), device=source.device)[:, None]
        safe = source.clamp(min=0)
        value = position_first(kind, donor)[each, safe]
        if kind not in KEY_KINDS:
            return value
        value = value.take_along_dim(safe[:, None, None], dim=3)
        shared = (source >= 0)[:, None, None]
        if kind == "attn_scores":
            return torch.where(shared, value, position_first(kind, self.cache[hook]))
        value = value * shared
        return value / value.sum(dim=3, keepdim=True).clamp(min=torch.finfo(value.dtype).tiny)

    def patches(self, sites: Iterable[Site]) -> tuple[dict[Site, Edit], ReadLogits]:
        """Return edits that give each site its donor's activation, and the donors' logits.

        The sites' hooks must be kept.
        """
        sites = set(sites)
        values, logits = self.from_donors(sites)
        differs = {}
        for hook, kind in {site.hook: site.kind for site in sites}.items():
            own = position_first(kind, self.cache[hook])
            differs[hook] = (values[hook] != own).flatten(2).any(dim=2).cpu().numpy()
        shared = self.pairs.source[:, : self.length] >= 0
        masks = {role: self.where(role) & shared for role in {site.role for site in sites}}
        edits = {
            s: Edit(s, masks[s.role], s.carried(values[s.hook]), differs[s.hook], keys=shared)
            for s in sites
        }
        return edits, logits

    def rerun(
        self, variants: Sequence[Variant]
    ) -> Iterator[Float[Tensor, "variant batch read d_vocab"]]:
        """Yield the logits under each variant's edits, in order, some variants at a time."""
        for variant in variants:
            require_one_outcome(variant, self.model)
        for packable, group in groupby(variants, lambda each: self.packs and is_packable(each)):
            if packable:
                yield from self._packed(list(group))
            else:
                yield from (self.from_columns(self.quickly(each)[0])[None] for each in group)

    @torch.no_grad()
    def _packed(self, variants: list[Variant]) -> Iterator[Tensor]:
        model = self.model
        is_read = np.isin(np.arange(self.length), self.read)
        bias = model.attention_bias(self.tokens[:, N_CELLS:], self.ids)
        base = Base(model, self.cache, bias, self.ids)
        table = partial(EditTable, cfg=model.cfg, batch=len(self.tokens), is_read=is_read)
        tokens = pack_tokens(model)
        most = pack_variants(model, len(self.tokens) * len(self.columns))
        for at in table(variants).variant_runs(tokens, most):
            edits = table(variants[at])
            count = at.stop - at.start
            logits = self._unedited[0].repeat(1, count, 1)
            for rows in edits.row_runs(tokens, step_tokens(model)):
                pack = Pack(base, edits, rows)
                if len(changed := np.flatnonzero(pack.reach.queries[-1][:, is_read])):
                    index = send_together([rows[:, None], changed], model.device)
                    logits[tuple(index)] = model.read_out(pack.run())
            yield self.from_columns(logits.unflatten(1, (count, -1)).transpose(0, 1))


def in_runs(
    model: HookedSudokuTransformer,
    pairs: Pairs,
    work: Callable[[Run, slice], Sequence[Tensor]],
    keep: Collection[str] = (),
    *,
    read: Int[np.ndarray, "n read"] | None = None,
    whole: bool = False,
    ids: PositionIds | None = None,
    cost: int = 1,
    summed: bool = False,
) -> list[Tensor]:
    """Call `work` with the `Run` of each batch of pairs and its place, as `in_batches` does."""

    def on_batch(at: slice) -> Sequence[Tensor]:
        own_read = None if read is None else read[at]
        own_ids = ids if ids is None or len(ids) == 1 else ids[at]
        return work(Run(model, pairs[at], keep, read=own_read, whole=whole, ids=own_ids), at)

    return in_batches(model, len(pairs), on_batch, cost=cost, summed=summed)
