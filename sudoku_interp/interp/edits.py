"""Edits to activations, and which tokens each one can reach."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from sudoku_interp.interp.sites import Site
from sudoku_interp.model.devices import send
from sudoku_interp.sudoku.geometry import N_CELLS

Flags = Bool[np.ndarray, "layer variant pos"]


def position_first(kind: str, value: Tensor) -> Tensor:
    """A pattern as [batch, query, head, key], like the other per-head values; or back again."""
    return value.transpose(1, 2) if kind == "pattern" else value


@dataclass(frozen=True)
class Edit:
    """Put `value` in place of a site's activation at the tokens in `where`.

    The masks stay on the host, so that planning a sweep never waits for the device.
    """

    site: Site
    where: Bool[np.ndarray, "#batch pos"]
    value: Float[Tensor, "#batch pos ..."]
    #: The tokens at which `value` is not what the unedited run has already.
    differs: Bool[np.ndarray, "#batch pos"] | bool = True

    def apply(self, activation: Tensor) -> Tensor:
        """Edit the activation of whole sequences."""
        old = position_first(self.site.kind, activation)
        where = send(self.mask(old.shape[2] if old.ndim == 4 else None), old.device)
        return position_first(self.site.kind, torch.where(where, self.value, old))

    def mask(self, n_heads: int | None) -> Bool[np.ndarray, "#batch pos *head 1"]:
        if n_heads is None:
            return self.where[..., None]
        return (self.where[..., None] & self.heads(n_heads))[..., None]

    def heads(self, n_heads: int) -> Bool[np.ndarray, "head"]:
        return (
            np.full(n_heads, True)
            if self.site.head is None
            else np.arange(n_heads) == self.site.head
        )


#: Edits that are made together, in one rerun.
Variant = Sequence[Edit]


@dataclass(frozen=True)
class Reach:
    """What each variant has to recompute in each layer."""

    #: The stream enters the layer changed.
    moved: Flags
    #: The key or the value is new.
    keys: Flags
    #: The layer's output is changed, and something reads it.
    queries: Flags
    rows: Bool[np.ndarray, "variant batch"]

    @classmethod
    def of(
        cls,
        variants: Sequence[Variant],
        n_layers: int,
        batch: int,
        is_read: Bool[np.ndarray, "pos"],
    ) -> Self:
        moved, keys, queries = np.zeros((3, n_layers, len(variants), len(is_read)), dtype=bool)
        rows = np.zeros((len(variants), batch), dtype=bool)
        starts = {"resid_pre": moved, "k": keys, "v": keys}
        for index, variant in enumerate(variants):
            for edit in variant:
                changes = edit.where & edit.differs
                starts.get(edit.site.kind, queries)[edit.site.layer, index] |= changes.any(axis=0)
                rows[index] |= changes.any(axis=1)
        for layer in range(n_layers):
            if layer:
                moved[layer] |= queries[layer - 1]
            keys[layer] |= moved[layer]
            queries[layer] |= np.logical_or.accumulate(keys[layer], axis=1)
            queries[layer] |= keys[layer, :, :N_CELLS].any(axis=1, keepdims=True)
        queries[-1] &= is_read
        # A variant that reaches no read-out needs no work at all.
        live = queries[-1].any(axis=1, keepdims=True)
        return cls(moved & live, keys & live, queries & live, rows & live)

    def __getitem__(self, at: slice) -> Self:
        return type(self)(self.moved[:, at], self.keys[:, at], self.queries[:, at], self.rows[at])

    def packs(self, tokens: int, most: int) -> Iterator[slice]:
        """Runs of at most `most` variants, each of which recomputes at most `tokens` a layer."""
        sizes = (self.keys | self.queries).sum(axis=2).T
        start, total = 0, np.zeros(len(self.keys), dtype=int)
        for index, size in enumerate(sizes):
            if index > start and ((total + size).max() > tokens or index - start == most):
                yield slice(start, index)
                start, total = index, np.zeros_like(total)
            total = total + size
        yield slice(start, len(sizes))
