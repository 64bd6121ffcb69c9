"""Which tokens the edits of a sweep can reach, and how the sweep is cut into packs.

All of this is worked out on the host, so that it never waits for the device.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.engine.edits import Edit, Variant
from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.sudoku.geometry import N_CELLS

#: Which tokens of which variants a packed tensor holds, in reading order.
Held = Bool[np.ndarray, "variant pos"]
Rows = Int[np.ndarray, "row"]
Flags = Bool[np.ndarray, "layer variant pos"]

#: The field of `Reach` in which an edit starts. Any other kind starts in `queries`.
_STARTS = {"resid_pre": 0, "k": 1, "v": 1}
#: A pack makes one step for each source, so a sweep with many takes more rows at once instead.
_MOST_SOURCES = 32
#: Rows are alike if one needs this share of the tokens that any of them needs.
_ALIKE = 0.85


class Reach(NamedTuple):
    """What each variant has to recompute in each layer."""

    #: The stream enters the layer changed.
    moved: Flags
    #: The key or the value is new.
    keys: Flags
    #: The layer's output is changed, and something reads it.
    queries: Flags

    @property
    def sizes(self) -> Int[np.ndarray, "variant layer"]:
        return np.asarray((self.keys | self.queries).sum(axis=2).T)


class Placed(NamedTuple):
    """The edits of one activation that draw on one tensor, which can all be made at once."""

    example: Edit
    #: These count through all the positions of the first variant, then of the second, and so on.
    tokens: Int[np.ndarray, "token"]
    where: Bool[np.ndarray, "row token head"]


class EditTable:
    """The edits of some variants of one batch, as arrays with an entry for each edit."""

    def __init__(
        self,
        variants: Sequence[Variant],
        cfg: SudokuConfig,
        batch: int,
        is_read: Bool[np.ndarray, "pos"],
    ) -> None:
        self.is_read = is_read
        self._shape = cfg.n_layers, len(variants), len(is_read)
        self._n_heads = cfg.n_heads
        self._sources: dict[tuple[int, str, Any], tuple[Edit, list[int]]] = {}
        # Edits at one role share their masks, so there are few of these.
        masks: dict[tuple[int, int], tuple[int, Edit]] = {}
        entries: list[tuple[int, ...]] = []
        for index, variant in enumerate(variants):
            for edit in variant:
                site = edit.site
                mask = masks.setdefault((id(edit.where), id(edit.differs)), (len(masks), edit))[0]
                key = id(edit.value) if edit.is_plain_copy else (len(entries),)
                numbers = self._sources.setdefault((site.layer, site.kind, key), (edit, []))[1]
                numbers.append(len(entries))
                head = -1 if site.head is None else site.head
                start = _STARTS.get(site.kind, 2)
                entries.append((index, site.layer, start, head, mask, numbers[0]))
        columns = np.array(entries, dtype=np.int64).reshape(-1, 6).T
        self._variant, self._layer, self._start, self._head, self._mask, self._source = columns
        self._where, self._changes = np.zeros((2, len(masks), batch, len(is_read)), dtype=bool)
        for mask, edit in masks.values():
            self._where[mask] = edit.where
            self._changes[mask] = edit.where & edit.differs

    def reach(self, rows: Rows | slice = slice(None)) -> Reach:
        """Return what must be recomputed for any of these rows."""
        flags = np.zeros((3, *self._shape), dtype=bool)
        edits, positions = coordinates(np.any(self._changes[:, rows], axis=1)[self._mask])
        flags[self._start[edits], self._layer[edits], self._variant[edits], positions] = True
        moved, keys, queries = flags
        for layer in range(len(moved)):
            if layer:
                moved[layer] |= queries[layer - 1]
            keys[layer] |= moved[layer]
            queries[layer] |= np.logical_or.accumulate(keys[layer], axis=1)
            queries[layer] |= keys[layer, :, :N_CELLS].any(axis=1, keepdims=True)
        queries[-1] &= self.is_read
        # A variant that reaches no read-out needs no work at all.
        return Reach(*(flags & queries[-1].any(axis=1, keepdims=True)))

    def variant_runs(self, tokens: int, most: int) -> Iterator[slice]:
        """Yield runs of at most `most` variants, each with at most `tokens` a row and layer."""
        totals = np.pad(self.reach().sizes.cumsum(axis=0), ((1, 0), (0, 0)))
        start = 0
        while start < self._shape[1]:
            stop = start + int(
                ((totals[start + 1 :][:most] - totals[start]).max(1) <= tokens).sum()
            )
            first, last = self._variant.searchsorted([start, stop])
            firsts = np.sort(np.unique(self._source[first:last], return_index=True)[1])
            if len(firsts) > _MOST_SOURCES:
                stop = int(self._variant[first + firsts[_MOST_SOURCES]])
            stop = max(stop, start + 1)
            yield slice(start, stop)
            start = stop

    def row_runs(self, most: int, usual: int) -> list[Rows]:
        """Return the rows that any edit changes, in runs that recompute at most `most` tokens.

        A run recomputes what any of its rows needs. So if they need different tokens, it takes
        only the `usual` number.
        """
        rows = np.flatnonzero(self._changes.any(axis=(0, 2)))
        sizes = self.reach().sizes.sum(axis=0)
        if not sizes.any():
            return []
        are_alike = self.reach(rows[:1]).sizes.sum() >= _ALIKE * sizes.sum()
        together = max(1, (most if are_alike else usual) // int(sizes.max()))
        return np.array_split(rows, -(-len(rows) // together))

    def in_rows(self, rows: Rows) -> dict[tuple[int, str], list[Placed]]:
        """Return the edits that act in these rows, by layer and kind."""
        where = self._where[:, rows]
        anywhere = np.any(where, axis=1)
        found = defaultdict(list)
        for (layer, kind, _), (example, numbers) in self._sources.items():
            edits, positions = coordinates(anywhere[self._mask[numbers]])
            edits = np.array(numbers)[edits]
            tokens = self._variant[edits] * len(self.is_read) + positions
            tokens, each = np.unique(tokens, return_inverse=True)
            head = self._head[edits, None]
            heads = (head < 0) | (head == np.arange(self._n_heads))
            acts = where[self._mask[edits], :, positions][..., None] & heads[:, None]
            edit, place = coordinates(acts.reshape(len(edits), len(rows) * self._n_heads))
            mask = np.zeros((len(tokens), len(rows), self._n_heads), dtype=bool)
            mask[each[edit], *np.divmod(place, self._n_heads)] = True
            found[layer, kind].append(Placed(example, tokens, mask.swapaxes(0, 1)))
        return found


def coordinates(flags: Bool[np.ndarray, "item pos"]) -> tuple[np.ndarray, np.ndarray]:
    """Return `flags.nonzero()`, several times faster."""
    return np.divmod(np.flatnonzero(flags), flags.shape[1])


def positions_of(held: Held) -> Int[np.ndarray, "token"]:
    return coordinates(held)[1]


def places_in(held: Held, wanted: Held) -> Int[np.ndarray, "token"]:
    """Return where the wanted tokens stand in a packed tensor that holds them."""
    return np.flatnonzero(wanted[held])
