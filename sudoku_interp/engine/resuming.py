"""Running the same pairs many times, with new values at one site each time."""

from itertools import chain

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.engine.edits import Edit
from sudoku_interp.engine.runner import Run, in_batches
from sudoku_interp.engine.sites import Site, hook_name
from sudoku_interp.errors import InputError
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.memory import room_in_half
from sudoku_interp.model.quick_pass import CachedKeys, Start, run_layers
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.pairs import Pairs


class Resumable:
    """A site's values in recipients and donors, and the logits that other values would give.

    The site's tokens are those that have a counterpart, up to the read-out. For the stream at words
    that stand in the same places in every pair, only the tokens from there on are run again.
    What does not fit in half of the memory budget is computed again for each batch.
    """

    def __init__(self, model: HookedSudokuTransformer, pairs: Pairs, site: Site) -> None:
        self.model = model
        self.pairs = pairs
        self.site = site
        pairs.check_role(site.role)
        where = pairs.where(site.role)
        where = where & (np.arange(where.shape[1]) <= pairs.readout[:, None])
        if len(set(counts := where.sum(axis=1).tolist())) > 1 or not counts[0]:
            raise InputError(
                f"this needs the same number of tokens with the role {site.role!r} up to each "
                f"read-out, but these pairs have from {min(counts)} to {max(counts)}."
            )
        self._places: Int[np.ndarray, "n token"] = where.nonzero()[1].reshape(len(pairs), -1)
        self._layers = range(site.layer + (site.kind == "resid_post"), model.cfg.n_layers)
        self._first = int(self._places.min())
        length = int(pairs.readout.max()) + 1
        width = max(model.cfg.d_model, model.cfg.n_heads * model.cfg.d_head)
        room = room_in_half(model) // len(pairs)
        values = 2 * self._places.shape[1] * site.shape(model, length)[-1]
        example = Run(model, pairs[:1])
        self._is_stored = (
            site.kind in ("resid_pre", "resid_post")
            and self._first >= N_CELLS
            and bool((where == where[0]).all() and (pairs.readout == length - 1).all())
            and example.packs
            and values + (2 * len(self._layers) + 1) * length * width <= room
        )
        self._kept: list[Tensor] = []
        if values <= room:
            found = in_batches(model, len(pairs), self._collect, cost=2)
            self._kept = [each.to(model.device) for each in found]
        if self._is_stored:
            bias = model.attention_bias(example.tokens[:, N_CELLS:], example.ids)
            self._bias = bias[:, :, self._first :]
            self._rotate = model.rotary_positions(example.ids[:, self._first - N_CELLS :])

    def values(self, which: Int[np.ndarray, "batch"]) -> list[Float[Tensor, "batch token width"]]:
        """Return the site's values in some recipients, and in their donors."""
        rows = send(which, self.model.device)
        return [each[rows] for each in self._kept[:2]] or self._collect(which)

    def _collect(self, at: slice | np.ndarray) -> list[Tensor]:
        site = self.site
        layers = self._layers if self._is_stored else ()
        hooks = [(hook_name("k", layer), hook_name("v", layer)) for layer in layers]
        run = Run(self.model, self.pairs[at], [site.hook, *chain(*hooks)])
        own = run.cache[site.hook]
        donor = run.patches([site])[0][site].value
        found = [site.narrow(each[self._index(self._places[at])]) for each in (own, donor)]
        if self._is_stored:
            found.append(own[:, self._first :])
        for k, v in hooks:
            found += [x[:, : self._first] for x in (run.rotate(run.cache[k]), run.cache[v])]
        return found

    def _index(self, places: Int[np.ndarray, "batch token"]) -> tuple[Tensor, Tensor]:
        device = self.model.device
        return torch.arange(len(places), device=device)[:, None], send(places, device)

    def logits(
        self, which: Int[np.ndarray, "batch"], values: Float[Tensor, "batch token width"]
    ) -> Float[Tensor, "batch d_vocab"]:
        """Return some recipients' logits at the read-out. Gradients flow back to `values`."""
        model = self.model
        site = self.site
        places = self._places[which]
        if not self._is_stored:
            run = Run(model, self.pairs[which])
            laid_out = values.new_zeros(len(which), run.length, values.shape[-1])
            laid_out = laid_out.index_put(self._index(places), values)
            where = (np.arange(run.length) == places[..., None]).any(axis=1)
            edit = Edit(site, where, site.widen(laid_out, laid_out))
            return run.at_read(run.forward([edit])[0])[:, 0]
        stream, *earlier = (each[send(which, model.device)] for each in self._kept[2:])
        cached = CachedKeys(self._bias.shape[3])
        for layer, k, v in zip(self._layers, earlier[::2], earlier[1::2], strict=True):
            cached.add(layer, k, v)
        stream = stream.index_put(self._index(places - self._first), values)
        start = Start(self._layers.start, stream)
        return run_layers(model, start, self._bias, self._rotate, slice(-1, None), cached)[:, 0]
