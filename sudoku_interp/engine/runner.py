"""The one runner: some problems, under some edits, read at some positions.

It owns the batches, the memory budget, the device, the modes, and the choice between packed and
plain passes. A method says only what to change and what to measure.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import groupby

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sudoku_interp.engine.continuing import Earlier, after_cells, run_after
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
from sudoku_interp.engine.sites import EMBEDDING_KINDS, KEY_KINDS, KINDS, Site, hook_kind, hook_name
from sudoku_interp.errors import InputError
from sudoku_interp.model.block import Rotation
from sudoku_interp.model.devices import send, send_together
from sudoku_interp.model.fast_paths import what_is_changed
from sudoku_interp.model.first_layer import first_layer_with_hooks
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


def _spread(kind: str, value: Tensor, positions: Int[Tensor, "read"], length: int) -> Tensor:
    """Return an activation that only some tokens have, with zeros at the others."""
    value = position_first(kind, value)
    whole = value.new_zeros(len(value), length, *value.shape[2:])
    return position_first(kind, whole.index_copy_(1, positions, value))


class _AllKeptError(Exception):
    """Ends a pass whose logits are not wanted."""


class Run:
    """One batch of recipients without any edit, kept so that edited runs can start from it.

    `cache` holds the hooks in `keep`. `read` says where the logits are wanted, by default at each
    read-out. Later tokens are left out, unless `whole` or the model's own code might notice.
    A run that lends activations to others takes the sorted labels of their grids, `lends_to`.

    The last layer's outputs reach the logits only at the tokens that are read. With `only_read`,
    they may be zero at the others, in this run's activations and in its donors'.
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
        only_read: bool = False,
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
        ranks = np.searchsorted(self.columns, self.read)
        places = [self.read, self.columns, np.arange(len(tokens))[:, None], ranks]
        self._read, self._columns, self._rows, self._ranks = send_together(places, model.device)
        self._only_read = only_read
        self._recipients: Run | None = None
        self._where: dict[str, Bool[np.ndarray, "batch pos"]] = {}

    def where(self, role: str) -> Bool[np.ndarray, "batch pos"]:
        if role not in self._where:
            self._where[role] = self.pairs.tokens_with(role)[:, : self.length]
        return self._where[role]

    @contextmanager
    def _hooked(
        self, edits: Variant, keep: Iterable[str], stops: bool = False
    ) -> Iterator[dict[str, Tensor]]:
        cache: dict[str, Tensor] = {}
        keep = set(keep)

        def save(hook: str, value: Tensor) -> Tensor:
            # A user's hook may change a value in place after we have seen it.
            kept = value.clone() if self._is_changed else value
            cache[hook] = at_every_token(hook_kind(hook), kept, self.length)
            if stops and len(cache) == len(keep):
                raise _AllKeptError
            return kept if value.requires_grad else value

        saving = [(hook, partial(save, hook)) for hook in keep]
        with suppress(_AllKeptError), changing(self.model, [*as_changes(edits), *saving]):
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
        self, edits: Variant = (), keep: Iterable[str] = (), stops: bool = False
    ) -> tuple[Float[Tensor, "batch column d_vocab"], dict[str, Tensor]]:
        """Return the logits at `columns` and the kept activations, with no needless work.

        A repeated problem is run once, and so are the cells that a donor shares with a recipient.
        A pass that `stops` may end at the last kept activation, and its logits are then empty.
        """
        keep = set(keep)
        kinds = {hook_kind(hook) for hook in keep} | {edit.site.kind for edit in edits}
        columns = self._columns
        if not self.packs or not kinds <= set(KINDS):
            logits, cache = self.forward(edits, keep)
            return logits[:, columns], cache
        has_embeddings = bool(kinds & set(EMBEDDING_KINDS))
        if edits and not keep and not has_embeddings:
            return self._from_first_edit(edits), {}
        is_late = self._is_late(keep | {edit.site.hook for edit in edits})
        read = None if is_late and (edits or not self._only_read) else columns
        rows = np.arange(len(self.tokens))
        repeats = None
        if not edits and (self._ids is None or len(self._ids) == 1):
            _, firsts, each = np.unique(self._words, axis=0, return_index=True, return_inverse=True)
            if len(firsts) <= _WORTH_MERGING * len(rows):
                rows = firsts
                repeats = send(each.ravel(), self.model.device)
        tokens = self.tokens if repeats is None else self.tokens[send(rows, self.model.device)]
        cells = None if edits or has_embeddings else self._known_cells(rows, keep)
        logits = self.model.W_U.new_zeros(len(tokens), self.length, 0)
        with self._hooked(edits, keep, stops) as cache:
            if cells is None:
                logits = quick_pass(self.model, tokens, self._ids, read)
            else:
                ids = self.model.position_ids(tokens, self._ids)
                start = first_layer_with_hooks(self.model, None, [(tokens[:, N_CELLS:], ids)])
                later = None if read is None else read - N_CELLS
                logits = run_after(self.model, cells, start, tokens, ids, later)
        for hook, value in cache.items():
            if read is not None and self._is_late([hook]):
                cache[hook] = _spread(hook_kind(hook), value, read, self.length)
            elif cells is not None:
                cache[hook] = after_cells(hook_kind(hook), cells[hook], value)
        logits = logits[:, columns - self.length] if read is None else logits
        if repeats is None:
            return logits, cache
        return logits[repeats], {hook: cache.pop(hook)[repeats] for hook in list(cache)}

    def activations(self, hooks: Iterable[str], edits: Variant = ()) -> dict[str, Tensor]:
        """Return these activations, from a pass that goes no further than the last of them."""
        return self.quickly(edits, hooks, stops=True)[1]

    def _is_late(self, hooks: Iterable[str]) -> bool:
        """Return whether any hook comes after the last layer's queries, keys and values."""
        last = f"blocks.{self.model.cfg.n_layers - 1}."
        return any(hook.startswith(last) and hook_kind(hook) not in KEPT_KINDS for hook in hooks)

    def _known_cells(self, rows: Int[np.ndarray, "row"], keep: set[str]) -> Earlier | None:
        """Return the cells' activations in these rows, if the run that we lend to has them all."""
        other = self._recipients
        if other is None or self.columns[0] < N_CELLS or not keep <= other._kept_hooks:
            return None
        places = {grid.tobytes(): row for row, grid in enumerate(other._words[:, :N_CELLS])}
        found = [places.get(grid.tobytes(), -1) for grid in self._words[rows, :N_CELLS]]
        if min(found) < 0:
            return None
        return Earlier(other.cache, N_CELLS, send(np.array(found), self.model.device))

    def _from_first_edit(self, edits: Variant) -> Float[Tensor, "batch column d_vocab"]:
        """Run from the first layer that is edited, and from the first word if no cell is."""
        layer = min(edit.site.layer for edit in edits)
        columns = self._columns
        first = min(int(self.columns[0]), *(int(e.where.any(axis=0).argmax()) for e in edits))
        first *= first >= N_CELLS
        hooks = {edit.site.hook for edit in edits}
        kinds = KEPT_KINDS[: 1 if hooks & {hook_name(k, layer) for k in KEPT_KINDS} else None]
        start = Start(layer, *(self.cache[hook_name(kind, layer)][:, first:] for kind in kinds))
        read = None if self._is_late(hooks) else columns - first
        if first:
            rows = np.arange(len(self.tokens))
            edits = [edit.within(rows, np.arange(first, self.length)) for edit in edits]
        with changing(self.model, as_changes(edits)):
            if first:
                earlier = Earlier(self.cache, first, rotate=self.rotate)
                logits = run_after(self.model, earlier, start, self.tokens, self.ids, read)
            else:
                logits = quick_pass(self.model, self.tokens, self._ids, read, start)
        return logits[:, columns - first] if read is None else logits

    def from_columns(self, logits: Float[Tensor, "*variant batch column d_vocab"]) -> Tensor:
        """Return each problem's own read positions, out of those that any problem reads."""
        return logits[..., self._rows, self._ranks, :]

    def at_read(self, logits: Float[Tensor, "batch pos d_vocab"]) -> ReadLogits:
        return logits.take_along_dim(self._read[..., None], dim=1)

    @cached_property
    def packs(self) -> bool:
        """Whether passes may be packed, since the model's code is our own."""
        return not (self._is_changed or self.model.cfg.grid_sees_prompt)

    @cached_property
    def _unedited(self) -> tuple[Tensor, dict[str, Tensor]]:
        return self.quickly((), self._kept_hooks)

    @property
    def _kept_hooks(self) -> set[str]:
        layers = range(self.model.cfg.n_layers if self.packs else 0)
        return self._keep | {hook_name(kind, layer) for kind in KEPT_KINDS for layer in layers}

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
        value = position_first(hook_kind(hook), self.cache[hook])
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
        theirs = Run(
            self.model,
            self.pairs.reversed(),
            read=read,
            lends_to=self.pairs.grids,
            only_read=self._only_read,
        )
        theirs._recipients = self if self._keep else None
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
        found = {}
        for hook, kind in {site.hook: site.kind for site in sites}.items():
            own = position_first(kind, self.cache[hook])
            found[hook] = (values[hook] != own).flatten(2).any(dim=2)
        flags = torch.stack(list(found.values())).cpu().numpy() if found else ()
        differs = dict(zip(found, flags, strict=True))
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
    only_read: bool = False,
) -> list[Tensor]:
    """Call `work` with the `Run` of each batch of pairs and its place, as `in_batches` does."""

    def on_batch(at: slice) -> Sequence[Tensor]:
        own_read = None if read is None else read[at]
        own_ids = ids if ids is None or len(ids) == 1 else ids[at]
        run = Run(
            model, pairs[at], keep, read=own_read, whole=whole, ids=own_ids, only_read=only_read
        )
        return work(run, at)

    return in_batches(model, len(pairs), on_batch, cost=cost, summed=summed)
