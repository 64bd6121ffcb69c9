"""Rerunning a batch with some activations replaced, recomputing only what they can reach."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.interp.edits import Reach, Variant
from sudoku_interp.interp.hooks import changing
from sudoku_interp.interp.packing import Pack
from sudoku_interp.interp.sites import hook_name
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.memory import PACK_VARIANTS, pack_tokens
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.vocabulary import NO, YES

ReadLogits = Float[Tensor, "batch read d_vocab"]
_KEPT = ("resid_pre", "q", "k", "v")


def logit_difference(logits: Float[Tensor, "*lead d_vocab"]) -> Float[Tensor, "*lead"]:
    """No minus yes."""
    return logits[..., NO] - logits[..., YES]


@torch.no_grad()
def activations(
    model: HookedSudokuTransformer, tokens: Int[np.ndarray, "batch pos"], hooks: Iterable[str]
) -> tuple[Float[Tensor, "batch pos d_vocab"], dict[str, Tensor]]:
    model.require_eval("a probe")
    names, sent = sorted(set(hooks)), send(tokens, model.device)
    if not names:
        return model(sent), {}
    logits, cache = model.run_with_cache(sent, names_filter=names)
    return logits, cache.cache_dict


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
        self.tokens = send(tokens[:, : self.length], model.device)
        self.read = send(read, model.device)
        self.is_read = np.isin(np.arange(self.length), read)
        self._read_rank = send((self.is_read.cumsum() - 1)[read], model.device)
        names = [hook_name(kind, layer) for kind in _KEPT for layer in range(model.cfg.n_layers)]
        logits, self.cache = activations(model, tokens[:, : self.length], [*names, *also])
        self.logits = pick(logits, self.read)
        self._every_read = logits[:, send(np.flatnonzero(self.is_read), model.device)]
        self.bias = model.attention_bias(self.tokens[:, N_CELLS:], model.position_ids(self.tokens))
        # A user's hooks expect whole sequences, so they get plain forward passes.
        self.plain = model.needs_plain_passes()

    @torch.no_grad()
    def rerun(
        self, variants: Sequence[Variant]
    ) -> Iterator[Float[Tensor, "variant batch read d_vocab"]]:
        """The logits under each variant's edits, in order, some variants at a time."""
        if self.plain:
            yield from (self._plain(variant)[None] for variant in variants)
            return
        reach = Reach.of(variants, self.model.cfg.n_layers, len(self.tokens), self.is_read)
        for at in reach.packs(pack_tokens(self.model), PACK_VARIANTS):
            yield self._packed(variants[at], reach[at])

    def _packed(
        self, variants: Sequence[Variant], reach: Reach
    ) -> Float[Tensor, "variant batch read d_vocab"]:
        if not reach.rows.any():
            return self.logits.expand(len(variants), -1, -1, -1)
        model, pack = self.model, Pack(self.model, self.cache, self.bias, variants, reach)
        changed = model.unembed(model.ln_final(pack.run(), fused=True))
        logits = self._every_read.repeat(1, len(variants), 1)
        rows, tokens = (
            send(np.flatnonzero(flags), model.device)
            for flags in (pack.rows, reach.queries[-1][:, self.is_read])
        )
        logits[rows[:, None], tokens] = changed
        by_variant = logits.unflatten(1, (len(variants), -1)).transpose(0, 1)
        return by_variant.take_along_dim(self._read_rank[None, ..., None], dim=2)

    def _plain(self, variant: Variant) -> ReadLogits:
        with changing(self.model, [(edit.site.hook, edit.apply) for edit in variant]):
            return pick(self.model(self.tokens), self.read)


def pick(logits: Float[Tensor, "batch pos d_vocab"], at: Int[Tensor, "batch read"]) -> ReadLogits:
    return logits.take_along_dim(at[..., None], dim=1)
