"""Attention in a pack, where each variant has a few new keys and shares the unedited ones.

There are three ways to the same numbers, and each is the cheapest for some variants:

- `attend` with `NewKeys` scores every query against the shared keys and its variant's own.
- `attend` with `NewStream` does so without making the keys and values. It takes their weights into
  the queries, which saves most of the last layer, where the queries are few.
- A `Correction` serves an unedited query whose variant has one new key. It starts from what that
  query found in the unedited run.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sudoku_interp.engine.reach import Held, coordinates, places_in, positions_of
from sudoku_interp.model.attention import Attention, Bias, Heads
from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.model.devices import send_together
from sudoku_interp.model.layers import Stream

Pattern = Float[Tensor, "row head token pos"]
Queries = Float[Tensor, "row variant query head d_head"]
Scores = Float[Tensor, "row variant query head key"]
Chosen = Int[Tensor, "variant key"]
#: Takes the weights on some variants' new keys, and returns what each head reads from those.
Mix = Callable[[Scores], Queries]
#: A `Correction` applies `W_O` first if it has this many tokens for each vector that it blends.
_WORTH_WRITING = 4


class NewKeys(NamedTuple):
    """The rotated keys and the values of the `held` tokens, for some `variants`."""

    variants: Bool[np.ndarray, "variant"]
    held: Held
    k: Heads
    v: Heads

    def score(self, q: Queries, keys: Chosen) -> tuple[Scores, Mix]:
        scores = torch.einsum("rvqhd,rvkhd->rvqhk", q, take(self.k, keys))
        return scores, lambda w: torch.einsum("rvqhk,rvkhd->rvqhd", w, take(self.v, keys))


class NewStream(NamedTuple):
    """What attention reads at the `held` tokens, in place of the keys of some `variants`."""

    variants: Bool[np.ndarray, "variant"]
    held: Held
    x: Stream
    attn: Attention

    def score(self, q: Queries, keys: Chosen) -> tuple[Scores, Mix]:
        attn = self.attn
        x = take(self.x, keys)
        reading = _by_head(q, attn.W_K.mT).flatten(2, 3)
        scores = (reading @ x.mT).unflatten(2, q.shape[2:4])

        def mix(weights: Scores) -> Queries:
            z = _by_head((weights.flatten(2, 3) @ x).unflatten(2, q.shape[2:4]), attn.W_V)
            return z.addcmul_(weights.sum(dim=-1, keepdim=True), attn.b_V)

        return scores.add_((q * attn.b_K).sum(dim=-1, keepdim=True)), mix


def repays_new_stream(cfg: SudokuConfig, queries: Held, keys: Held) -> Bool[np.ndarray, "variant"]:
    """Return which variants take fewer multiplications with `NewStream` than with `NewKeys`."""
    n_queries = queries.sum(axis=1)
    n_keys = keys.sum(axis=1)
    return np.asarray(n_queries * (cfg.d_head + n_keys) < n_keys * cfg.d_head)


class Unedited(NamedTuple):
    """One layer of the unedited run, with its queries and keys rotated."""

    q: Heads
    k: Heads
    v: Heads
    bias: Bias


def attend(
    old: Unedited,
    new: list[NewKeys | NewStream],
    asking: Held,
    q: Heads,
    edited: Callable[[Int[np.ndarray, "variant"], Pattern], Pattern],
    chunk: int,
) -> Heads:
    """Return each head's output at the `asking` tokens, whose queries are `q`.

    A variant's `new` keys take the places of the `old` ones. `edited` gets the pattern of some
    variants at a time, which hold about `chunk` tokens in each row.
    """
    groups = [
        (each, *group)
        for each in new
        for group in _alike(asking, each.held, each.variants, q.shape[2], chunk)
    ]
    sent = iter(send_together([x for *_, arrays in groups for x in arrays], q.device))
    k = old.k.permute(0, 2, 3, 1).contiguous()
    v = old.v.transpose(1, 2).contiguous()
    z = q.new_empty(q.shape)
    for each, variants, arrays in groups:
        queries, asked_at, keys, keys_at, is_key = (next(sent) for _ in arrays)
        own = take(q, queries).mul_(q.shape[-1] ** -0.5)
        has_new = arrays[-1].size > 0
        has_old = arrays[-1].sum() < len(keys) * k.shape[3]
        scores, mix = each.score(own, keys) if has_new else (own, None)
        scores = scores.movedim(3, 1)
        if has_old:
            places = keys_at[:, None].expand(*scores.shape[:-1], -1)
            shared = (own.flatten(1, 2).transpose(1, 2) @ k).unflatten(2, queries.shape)
            scores = shared.scatter_(4, places, scores) if has_new else shared
        scores = scores.add_(old.bias[:, :, asked_at].to(q.dtype))
        pattern = edited(variants, scores.flatten(2, 3).softmax(dim=-1)).view(scores.shape)
        read = []
        if mix and has_old:
            read.append(mix(pattern.gather(4, places).mul_(is_key[:, None]).movedim(1, 3)))
            pattern.scatter_(4, places, 0)
        elif mix:
            read.append(mix(pattern.movedim(1, 3)))
        if has_old:
            read.append((pattern.flatten(2, 3) @ v).transpose(1, 2).unflatten(1, queries.shape))
        put(z, queries, sum(read[1:], read[0]))
    return z


def _alike(
    asking: Held, keys: Held, chosen: Bool[np.ndarray, "variant"], n_heads: int, chunk: int
) -> Iterator[tuple[Int[np.ndarray, "variant"], list[np.ndarray]]]:
    """Yield groups of the chosen variants with equally many queries, and about as many keys.

    With each come the places and positions of its queries, those of its keys, and which of the
    keys are real. The others repeat a variant's last key.
    """
    counts = np.stack([asking.sum(axis=1), keys.sum(axis=1)])
    n_queries, n_keys = counts
    first_query, first_key = counts.cumsum(axis=1) - counts
    n_positions = keys.shape[1]
    widths = np.where(n_keys == n_positions, n_positions, np.ceil(np.log2(n_keys + 1)))
    kinds = np.where(chosen, n_queries * (n_positions + 1) + widths, 0) * (n_queries > 0)
    asked_at = positions_of(asking)
    keys_at = positions_of(keys)
    for kind in np.unique(kinds[kinds > 0]):
        alike = np.flatnonzero(kinds == kind)
        query_steps = np.arange(n_queries[alike[0]])
        key_steps = np.arange(n_keys[alike].max())
        size = max(1, chunk // (n_heads * len(query_steps) // 2 + len(key_steps) + 1))
        for variants in np.array_split(alike, -(-len(alike) // size)):
            queries = first_query[variants, None] + query_steps
            count = n_keys[variants, None]
            own = first_key[variants, None] + np.minimum(key_steps, count - 1)
            yield variants, [queries, asked_at[queries], own, keys_at[own], key_steps < count]


def repays_correcting(asking: Held) -> bool:
    """Return whether a `Correction` is quicker than `attend`, counted in the tokens of `attend`."""
    n_variants = asking.any(axis=1).sum()
    n_positions = asking.any(axis=0).sum()
    return bool(asking.sum() > 2 * n_positions + n_variants)


class Correction:
    """What attention writes at unedited queries, `asking`, when each variant has one new key.

    A head's output is then a blend of three vectors: its unedited output, the old value and the new
    one. If there are far fewer of those than tokens, `W_O` is applied to them before the blend.
    """

    def __init__(self, attn: Attention, old: Unedited, new: NewKeys, asking: Held) -> None:
        keys = new.held & asking.any(axis=1, keepdims=True)
        self._key_ranks = keys.any(axis=1).cumsum() - 1
        self._asked_at = np.flatnonzero(asking.any(axis=0))
        self._replaced, self._old_keys = np.unique(positions_of(keys), return_inverse=True)
        indices = [self._asked_at, self._replaced, places_in(new.held, keys)]
        asked_at, replaced, places = send_together(indices, old.q.device)
        q = take(old.q, asked_at).mul_(old.q.shape[-1] ** -0.5).transpose(1, 2)
        bias = old.bias[:, :, asked_at].to(q.dtype)
        # Finite, so that a query with a single key to see needs no special case.
        lowest = torch.finfo(q.dtype).min / 4
        scores = (q @ old.k.permute(0, 2, 3, 1) + bias).clamp(min=lowest)
        # Taking a key out of a softmax by subtraction loses every digit if it had all the weight.
        # So each query also attends without its top key, for the variants that change that one.
        top = scores.argmax(dim=-1, keepdim=True)
        both = torch.stack([scores, scores.scatter(-1, top, lowest)], dim=2)
        peaks = both.amax(dim=-1, keepdim=True)
        weights = (both - peaks).exp()
        totals = weights.sum(dim=-1, keepdim=True)
        # These say, for each key that is replaced, what is left without it.
        is_top = top == replaced
        weight = weights[:, :, 0, :, replaced].masked_fill(is_top, 0)
        rest = torch.where(is_top, totals[:, :, 1], totals[:, :, 0]) - weight
        peak = torch.where(is_top, peaks[:, :, 1], peaks[:, :, 0])
        left = [bias[..., replaced] - peak - rest.log(), 1 / rest, -weight, is_top.to(q.dtype)]
        self._left = rearrange(left, "four r h q k -> r (q k) four h").contiguous()
        self._q = q
        self._k = take(new.k, places).permute(0, 2, 3, 1).contiguous()
        sums = torch.einsum("rhsqp,rphd->rqshd", weights, old.v).flatten(1, 2)
        vectors = torch.cat([sums, take(old.v, replaced), take(new.v, places)], dim=1)
        self._is_written = _WORTH_WRITING * vectors.shape[1] < asking.sum()
        self._vectors = _by_head(vectors, attn.W_O) if self._is_written else vectors
        self._attn = attn

    def at(self, tokens: Held) -> Stream:
        """Return what attention writes at some of the asking tokens."""
        variants, positions = coordinates(tokens)
        queries = self._asked_at.searchsorted(positions)
        new_keys = self._key_ranks[variants]
        old_keys = self._old_keys[new_keys]
        first = int(queries.min())
        n_rows, n_vectors, n_heads, _ = self._vectors.shape
        n_new, n_old = len(self._old_keys), len(self._replaced)
        parts = [2 * queries, n_vectors - n_new - n_old + old_keys, n_vectors - n_new + new_keys]
        indices = [(queries - first) * n_new + new_keys, queries * n_old + old_keys]
        scored, pairs, own = send_together([*indices, np.stack(parts, axis=1)], self._q.device)
        scores = self._q[:, :, first : queries.max() + 1] @ self._k
        offset, scale, weight, is_top = take(self._left, pairs).unbind(dim=2)
        # The new key's log odds, and what the others' weights are multiplied by.
        odds = take(scores.flatten(2).mT.contiguous(), scored).add_(offset)
        kept = (-odds).sigmoid_().mul_(scale)
        shares = torch.stack([kept, kept * weight, odds.sigmoid_()], dim=3)
        heads = torch.arange(n_heads, device=own.device)[:, None]
        bags = _in_every_row(self._vectors, own).view(n_rows, -1, 1, 3) * n_heads + heads
        bags[..., 0] += n_heads * is_top.long()
        size = 3 * n_heads if self._is_written else 3
        found = F.embedding_bag(
            bags.view(-1, size),
            self._vectors.flatten(0, 2),
            mode="sum",
            per_sample_weights=shares.view(-1, size),
        )
        if self._is_written:
            return found.view(n_rows, len(variants), -1).add_(self._attn.b_O)
        return self._attn.write(found.view(*kept.shape, -1))


def _by_head(
    x: Float[Tensor, "*token head d_in"], W: Float[Tensor, "head d_in d_out"]
) -> Float[Tensor, "*token head d_out"]:
    """Multiply by each head's matrix. `einsum` would put the heads first, which costs a copy."""
    found = x.new_empty(*x.shape[:-1], W.shape[2])
    torch.bmm(x.flatten(0, -3).transpose(0, 1), W, out=found.flatten(0, -3).transpose(0, 1))
    return found


def take(x: Float[Tensor, "row token ..."], places: Int[Tensor, "*shape"]) -> Tensor:
    """Return some tokens of every row, in the shape of `places`."""
    found = x.flatten(0, 1).index_select(0, _in_every_row(x, places))
    return found.unflatten(0, (len(x), *places.shape))


def put(x: Float[Tensor, "row token ..."], places: Int[Tensor, "*shape"], values: Tensor) -> None:
    """Undo `take`, in a contiguous tensor."""
    x.view(-1, *x.shape[2:]).index_copy_(
        0, _in_every_row(x, places), values.flatten(0, places.ndim)
    )


def _in_every_row(x: Tensor, places: Tensor) -> Tensor:
    """torch copies whole tokens fastest along the first axis, so the rows are laid end to end."""
    if len(x) == 1:
        return places.flatten()
    starts = torch.arange(0, x.shape[:2].numel(), x.shape[1], device=x.device)
    return (starts[:, None] + places.flatten()).flatten()
