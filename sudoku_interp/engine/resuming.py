"""Running the same problems many times, with a new value at one token each time."""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.engine.edits import Edit
from sudoku_interp.engine.runner import Run, in_batches
from sudoku_interp.engine.sites import Site, hook_name
from sudoku_interp.model.devices import send
from sudoku_interp.model.fast_paths import needs_plain_passes
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.memory import fits_in_half
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.pairs import Pairs

#: Takes which recipients to run, and the site's value in each. Gradients flow to those values.
Resume = Callable[[Int[np.ndarray, "batch"], Float[Tensor, "batch width"]], Tensor]


def resume_from(model: HookedSudokuTransformer, pairs: Pairs, site: Site) -> Resume:
    """Return a function that gives the read-out's logits for new values at a site of one token.

    For the stream at the read-out it runs that token alone, on stored keys and values.
    """
    layers = range(site.layer + (site.kind == "resid_post"), model.cfg.n_layers)
    readout, width = int(pairs.readout.max()), model.cfg.n_heads * model.cfg.d_head
    if (
        site.kind in ("resid_pre", "resid_post")
        and (pairs.positions(site.role) == readout).all()
        and (pairs.readout == readout).all()
        and not needs_plain_passes(model)
        and fits_in_half(model, 2 * len(layers) * len(pairs) * readout * width)
    ):
        return _from_stored(model, pairs, layers)

    def resume(index: np.ndarray, values: Tensor) -> Tensor:
        run, like = Run(model, pairs[index]), values.new_zeros(site.shape(model, 0))
        edit = Edit(site, run.where(site.role), site.widen(values, like)[:, None])
        return run.at_read(run.forward([edit])[0])[:, 0]

    return resume


def _from_stored(model: HookedSudokuTransformer, pairs: Pairs, layers: range) -> Resume:
    hooks = [hook_name(kind, layer) for layer in layers for kind in ("k", "v")]

    def work(at: slice) -> list[Tensor]:
        cache = Run(model, pairs[at]).forward((), hooks)[1]
        return [cache[hook][:, :-1] for hook in hooks]

    stored = [found.to(model.device) for found in in_batches(model, len(pairs), work)]
    tokens, blocks = Run(model, pairs[:1]).tokens, dict(model.each_block())
    ids = model.position_ids(tokens)
    bias = model.attention_bias(tokens[:, N_CELLS:], ids)[:, :, -1:]
    rotate_all, rotate_last = model.rotation(ids), model.rotation(ids[:, -1:])

    def resume(index: np.ndarray, values: Tensor) -> Tensor:
        x, at = values[:, None], send(index, model.device)
        for layer, keys, earlier_values in zip(layers, stored[::2], stored[1::2], strict=True):
            q, k, v = blocks[layer].project(x, fused=True)
            k, v = torch.cat([keys[at], k], dim=1), torch.cat([earlier_values[at], v], dim=1)
            x = blocks[layer].finish(x, rotate_last(q), rotate_all(k), v, bias, fused=True)
        return model.unembed(model.ln_final(x, fused=True))[:, 0]

    return resume
