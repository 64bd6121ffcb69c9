"""Edits to activations, and which tokens each one can reach."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from sudoku_interp.engine.sites import CELL_KINDS, EMBEDDING_KINDS, KEY_KINDS, Site
from sudoku_interp.errors import InputError
from sudoku_interp.model.devices import send, send_together
from sudoku_interp.model.hooks import Change
from sudoku_interp.model.network import Network
from sudoku_interp.sudoku.geometry import N_CELLS


def position_first(kind: str, value: Tensor) -> Tensor:
    """Return a pattern as [batch, query, head, key], like the other heads' values, or undo that."""
    return value.transpose(1, 2) if kind in KEY_KINDS else value


def at_every_token(kind: str, value: Tensor, length: int) -> Tensor:
    """Return an activation that only the cells have with zeros at the words, like any other."""
    return F.pad(value, (0, 0, 0, length - N_CELLS)) if kind in CELL_KINDS else value


@dataclass(frozen=True)
class Edit:
    """An intervention on one batch: put `value` into a site at the tokens in `where`.

    Values have the whole activation's axes, with positions first. The masks stay on the host, so
    that planning a sweep never waits for the device.
    """

    site: Site
    where: Bool[np.ndarray, "#batch pos"]
    value: Any = None
    #: The tokens at which `value` is not what the unedited run has already.
    differs: Bool[np.ndarray, "#batch pos"] | bool = True
    #: Whether `value` is added to the activation.
    adds: bool = False
    #: Whether it may be a pattern with weight on masked keys, which a packed pass leaves out.
    looks_ahead: bool = False
    #: Computes the value from the activation, in place of a fixed one.
    change: Callable[[Tensor], Tensor] | None = None
    #: For attention scores, the keys that get a new score. The others keep the score they have.
    keys: Bool[np.ndarray, "batch pos"] | None = None
    #: If `where` and `value` cover only some tokens, the length of the whole sequence.
    whole_length: int | None = None

    def __post_init__(self) -> None:
        self.site.check_tokens(self.where)

    @property
    def is_plain_copy(self) -> bool:
        return not (self.adds or self.change or self.site.spans) and self.site.neuron is None

    def blended(self, old: Tensor, value: Tensor) -> Tensor:
        """Return what the activation becomes at an edited token and head."""
        return self.site.blend(old, self.site.carried(old) + value if self.adds else value)

    def apply(self, activation: Tensor) -> Tensor:
        """Return the edited activation of whole sequences."""
        kind = self.site.kind
        length = self.where.shape[1]
        whole = position_first(kind, at_every_token(kind, activation, length))
        # A reply can outrun its format, and the edit knows nothing of the later tokens.
        keys = self.whole_length or length
        known = (slice(None), slice(length), ..., slice(keys if kind in KEY_KINDS else None))
        old = whole[known]
        new = self.blended(old, self.change(old) if self.change else self.value)
        where = send(self.mask(old.shape[2] if old.ndim == 4 else None), old.device)
        if kind == "attn_scores":
            where = where & ~old.isneginf()
            if self.keys is not None:
                where = where & send(self.keys, old.device)[:, None, None]
        edited = torch.where(where, new, old)
        if edited.shape != whole.shape:
            edited, part = whole.clone(), edited
            edited[known] = part
        return edited[:, :N_CELLS] if kind in CELL_KINDS else position_first(kind, edited)

    def within(self, rows: Int[np.ndarray, "row"], positions: Int[np.ndarray, "token"]) -> Self:
        """Return the edit for a pass over some rows and tokens, which are in order.

        A `change` still gets whole sequences, with zeros elsewhere. So all the tokens that it edits
        must be among these, or none.
        """
        batch, length = self.where.shape
        positions = positions[positions < length]
        where = self.where[rows[:, None] if batch > 1 else rows[:, None] * 0, positions]
        keys = None if self.keys is None else self.keys[rows]
        part = replace(self, where=where, keys=keys, whole_length=length)
        if change := self.change:

            def on_whole(old: Tensor) -> Tensor:
                index = tuple(send_together([rows[:, None], positions], old.device))
                return change(
                    old.new_zeros(max(batch, len(rows)), length, *old.shape[2:]).index_put_(
                        index, old
                    )
                )[index]

            return replace(part, change=on_whole)
        own = rows[:, None] if len(self.value) > 1 else np.zeros((1, 1), dtype=int)
        index = tuple(send_together([own, positions], self.value.device))
        return replace(part, value=self.value[index])

    def mask(self, n_heads: int | None) -> Bool[np.ndarray, "#batch pos *head 1"]:
        if n_heads is None:
            return self.where[..., None]
        return (self.where[..., None] & self.heads(n_heads))[..., None]

    def heads(self, n_heads: int) -> Bool[np.ndarray, "head"]:
        return (np.arange(n_heads) == self.site.head) | (self.site.head is None)


#: Edits that are made together, in one rerun.
Variant = Sequence[Edit]


def as_changes(edits: Variant) -> list[tuple[str, Change]]:
    """Return what to do at which hooks, in order. One hook's features are changed together."""
    groups: dict[int | str, list[Edit]] = {}
    for number, edit in enumerate(edits):
        groups.setdefault(number if edit.site.feature is None else edit.site.hook, []).append(edit)
    return [
        (first.site.hook, partial(_features_changed, [first, *more]) if more else first.apply)
        for first, *more in groups.values()
    ]


def _features_changed(edits: Variant, activation: Tensor) -> Tensor:
    """Read every feature from the same activation, since changing one moves the others' values."""
    moves: dict[Any, Tensor] = {}
    for edit in edits:
        move = edit.apply(activation) - activation
        site = edit.site
        if (earlier := moves.get(key := (site.autoencoder, site.feature, site.head))) is not None:
            where = edit.where[:, : move.shape[1]]
            where = np.pad(where, ((0, 0), (0, move.shape[1] - where.shape[1])))
            kept = send(~where | edit.adds, move.device).view(*where.shape, *[1] * (move.ndim - 2))
            move = move + earlier * kept
        moves[key] = move
    return activation + sum(moves.values())


def require_one_outcome(edits: Variant, model: Network) -> None:
    """Refuse to set directions that overlap, since the second would undo part of the first."""
    setting = [e for e in edits if e.site.spans and e.site.feature is None and not e.adds]
    for one, other in combinations(setting, 2):
        first = one.site
        second = other.site
        heads = {first.head, second.head}
        is_apart = first.hook != second.hook or (len(heads) == 2 and None not in heads)
        if is_apart or not (one.where & other.where).any():
            continue
        like = torch.empty(first.shape(model, 0), device="cpu")
        # The squared cosines of the angles between them are all 0 or 1 if the order has no effect.
        cosines = torch.linalg.svdvals(first._basis(like) @ second._basis(like).T)
        if (torch.minimum(cosines, 1 - cosines) > 1e-4).any():
            raise InputError(
                f"two directions or subspaces of {first.hook} are not orthogonal, so setting one "
                "would move the other. Give them to one site, as Site(..., subspace=[a, b])."
            )


def is_packable(variant: Variant) -> bool:
    """Return whether a packed pass can make these edits, which it may take in another order."""
    if len(variant) > 1 and len(as_changes(variant)) < len(variant):
        return False
    copied: dict[str, set[int | None]] = {}
    for edit in variant:
        if edit.change or edit.site.kind in (*EMBEDDING_KINDS, "attn_scores") or edit.looks_ahead:
            return False
        copied.setdefault(edit.site.hook, set()).add(id(edit.value) if edit.is_plain_copy else None)
    return all(len(sources) == 1 for sources in copied.values())
