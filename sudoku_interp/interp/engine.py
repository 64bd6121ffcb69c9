"""Rerunning a batch with some activations replaced, recomputing only what they can reach."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sudoku_interp.interp.sites import Site, hook_name
from sudoku_interp.model.block import Block
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.layers import Stream
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.vocabulary import NO, YES

Flags = Bool[np.ndarray, "pos"]
ReadLogits = Float[Tensor, "batch read d_vocab"]
_BEFORE_ATTENTION = ("resid_pre", "q", "k", "v")


def logit_difference(logits: Float[Tensor, "*lead d_vocab"]) -> Float[Tensor, "*lead"]:
    """No minus yes."""
    return logits[..., NO] - logits[..., YES]


def position_first(kind: str, value: Tensor) -> Tensor:
    """A pattern as [batch, query, head, key], like the other per-head values; or back again."""
    return value.transpose(1, 2) if kind == "pattern" else value


@torch.no_grad()
def activations(
    model: HookedSudokuTransformer, tokens: Int[np.ndarray, "batch pos"], hooks: Iterable[str]
) -> tuple[Float[Tensor, "batch pos d_vocab"], dict[str, Tensor]]:
    model.require_eval("a probe")
    names = sorted(set(hooks))
    if not names:
        return model(torch.as_tensor(tokens)), {}
    logits, cache = model.run_with_cache(torch.as_tensor(tokens), names_filter=names)
    return logits, cache.cache_dict


@dataclass(frozen=True)
class Edit:
    """Put `value` in place of a site's activation at the tokens in `where`."""

    site: Site
    where: Bool[Tensor, "#batch pos"]
    #: Where the edit changes any sequence, kept on the host so that planning waits for no device.
    anywhere: Flags
    value: Float[Tensor, "#batch pos ..."]

    @classmethod
    def of(
        cls,
        site: Site,
        where: Bool[np.ndarray, "#batch pos"],
        value: Tensor,
        differs: Flags | bool = True,
    ) -> "Edit":
        """`differs` marks the positions at which `value` is not what the baseline has already."""
        anywhere = np.asarray(where.any(axis=0) & differs)
        return cls(site, torch.as_tensor(where, device=value.device), anywhere, value)

    def apply(self, activation: Tensor, at: Tensor | slice) -> Tensor:
        """`activation` holds the positions `at` only."""
        old, head = position_first(self.site.kind, activation), self.site.head
        where = self.where[:, at]
        if head is None:
            new = torch.where(
                where.view(*where.shape, *[1] * (old.ndim - 2)), self.value[:, at], old
            )
        else:
            new = old.clone()
            new[:, :, head] = torch.where(
                where[..., None], self.value[:, :, head][:, at], old[:, :, head]
            )
        return position_first(self.site.kind, new)


class Baseline:
    """One unedited run, kept so that edited runs can start from it."""

    def __init__(
        self,
        model: HookedSudokuTransformer,
        tokens: Int[np.ndarray, "batch pos"],
        read: Int[np.ndarray, "batch read"],
        also: Iterable[str] = (),
    ) -> None:
        self.model, self.length = model, int(read.max()) + 1
        self.tokens = torch.as_tensor(tokens[:, : self.length], device=model.device)
        self.read = torch.as_tensor(read, device=model.device)
        self.is_read = np.isin(np.arange(self.length), read)
        self.read_rank = torch.as_tensor((self.is_read.cumsum() - 1)[read], device=model.device)
        layers = range(model.cfg.n_layers)
        names = [hook_name(kind, layer) for kind in _BEFORE_ATTENTION for layer in layers]
        self.last = hook_name("resid_post", layers[-1])
        logits, self.cache = activations(
            model, tokens[:, : self.length], [*names, self.last, *also]
        )
        self.logits = pick(logits, self.read)
        self.bias = model.full_bias(model.position_ids(self.tokens))
        # A user's hooks expect whole sequences, so they get plain forward passes.
        self.plain = model.is_hooked()

    @torch.no_grad()
    def rerun(self, edits: Sequence[Edit]) -> ReadLogits:
        if self.plain:
            with self._hooked(edits, slice(None)):
                return pick(self.model(self.tokens), self.read)
        changed, resid = np.zeros(self.length, dtype=bool), None
        for layer, block in self.model.each_block():
            here = [edit for edit in edits if edit.site.layer == layer]
            if here or changed.any():
                changed, resid = self._rerun_block(layer, block, here, changed, resid)
        if not changed.any():
            return self.logits
        final = self._merged(self.cache[self.last], self.is_read, changed, resid)
        return pick(self.model.unembed(self.model.ln_final(final, fused=True)), self.read_rank)

    def _rerun_block(
        self, layer: int, block: Block, edits: list[Edit], changed: Flags, resid: Stream | None
    ) -> tuple[Flags, Stream | None]:
        """Given the stream where it has `changed` before this block, return the same after it."""

        def edited(kind_fits: Callable[[str], bool]) -> Flags:
            marks = [edit.anywhere for edit in edits if kind_fits(edit.site.kind)]
            return np.any([np.zeros_like(changed), *marks], axis=0)

        def apply(kind: str, value: Tensor, at: Tensor | slice) -> Tensor:
            for edit in edits:
                value = edit.apply(value, at) if edit.site.kind == kind else value
            return value

        moved = changed | edited(lambda kind: kind == "resid_pre")
        new_keys = moved | edited(lambda kind: kind in ("k", "v"))
        queries = edited(lambda kind: kind not in ("k", "v")) | new_keys[:N_CELLS].any()
        queries |= np.logical_or.accumulate(new_keys)
        if layer == self.model.cfg.n_layers - 1:
            queries &= self.is_read
        if not queries.any():
            return queries, None

        span = moved | queries
        x = self._merged(self.cache[hook_name("resid_pre", layer)], span, changed, resid)
        x = apply("resid_pre", x, self._index(span))
        fresh = (
            block.project(x[:, self._index(moved[span])], ("k", "v"), True) if moved.any() else []
        )
        x, at = x[:, self._index(queries[span])], self._index(queries)
        q, renewed = self.cache[hook_name("q", layer)][:, at], (queries & moved)[queries]
        if renewed.all():
            (q,) = block.project(x, ("q",), fused=True)
        elif renewed.any():
            q, index = q.clone(), self._index(renewed)
            q[:, index] = block.project(x[:, index], ("q",), fused=True)[0]
        q = apply("q", q, at)
        fused = not any(edit.site.kind == "pattern" for edit in edits)
        with self._hooked([e for e in edits if e.site.kind not in _BEFORE_ATTENTION], at) as stack:
            k, v = (self.cache[hook_name(kind, layer)] for kind in ("k", "v"))
            if moved.all():
                (k, v), fresh = fresh, []
            # A few new keys are cheaper to write into the cache and take out again than to copy it.
            for cached, new in zip((k, v), fresh, strict=False):
                index = self._index(moved)
                stack.callback(cached.__setitem__, (slice(None), index), cached[:, index].clone())
                cached[:, index] = new
            k, v = apply("k", k, slice(None)), apply("v", v, slice(None))
            return queries, block.finish(x, q, k, v, self.bias[:, :, at], fused)

    def _index(self, flags: Flags) -> Tensor | slice:
        found = np.flatnonzero(flags)
        if found[-1] - found[0] + 1 == len(found):
            return slice(int(found[0]), int(found[-1]) + 1)
        return torch.as_tensor(found, device=self.tokens.device)

    def _merged(self, cached: Stream, span: Flags, changed: Flags, resid: Stream | None) -> Stream:
        """The stream at `span`, which includes `changed`."""
        if resid is None:
            return cached[:, self._index(span)]
        if changed[span].all():
            return resid
        merged = cached[:, self._index(span)].clone()
        merged[:, self._index(changed[span])] = resid
        return merged

    def _hooked(self, edits: Sequence[Edit], at: Tensor | slice) -> ExitStack:
        stack = ExitStack()
        for edit in edits:

            def hook(_module: object, _inputs: object, output: Tensor, edit: Edit = edit) -> Tensor:
                return edit.apply(output, at)

            stack.enter_context(self.model.hook_dict[edit.site.hook].register_forward_hook(hook))
        return stack


def pick(logits: Float[Tensor, "batch pos d_vocab"], at: Int[Tensor, "batch read"]) -> ReadLogits:
    return logits.take_along_dim(at[..., None], dim=1)
