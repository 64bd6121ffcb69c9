"""Give heads another run's attention to the digit token, and change nothing else."""

from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.engine.edits import Edit
from sudoku_interp.engine.measure import activations
from sudoku_interp.engine.metrics import logit_difference
from sudoku_interp.engine.runner import Run, as_numpy, in_batches
from sudoku_interp.engine.sites import Site
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.problems_or_twins import both_twins
from sudoku_interp.tasks.twins import Twins


def _odds(scores: Float[Tensor, "both query head key"], key: int) -> Float[Tensor, "n query head"]:
    """Return the log odds of attending to one token, averaged over the two twins."""
    others = torch.cat([scores[..., :key], scores[..., key + 1 :]], dim=-1)
    return torch.add(*(scores[..., key] - others.logsumexp(dim=-1)).chunk(2)) / 2


def _shifted(wanted: Tensor, key: int, scores: Tensor) -> Tensor:
    shift = wanted - _odds(scores, key)
    scores = scores.clone()
    scores[..., key] += torch.cat([shift, shift])
    return scores


def patch_attention_to_digit(
    model: HookedSudokuTransformer, twins: Twins, donor: Twins
) -> Float[np.ndarray, "layer n"]:
    """Return the twin difference when heads up to each layer attend to the digit as in `donor`.

    Both twins' scores for that token move by the same amount, so no answer can leak.
    """
    sites = [Site("attn_scores", layer) for layer in range(model.cfg.n_layers)]

    def work(at: slice) -> list[Tensor]:
        run = Run(model, both_twins(twins[at]))
        theirs = activations(model, donor[at], sites)
        key = int(run.pairs.positions("candidate")[0])
        matched = Pairs(donor.blocked[at], twins.blocked[at], twins.line[at], donor.line[at])
        their_key = int(matched.reversed().positions("candidate")[0])
        source = matched.source[:, : run.length]
        index = send(source.clip(min=0)[..., None], model.device)
        moved = np.tile(source >= their_key, (2, 1))
        edits = []
        for site in sites:
            wanted = _odds(theirs[site], their_key).take_along_dim(index, 1)
            edits.append(Edit(site, moved, change=partial(_shifted, wanted, key)))
        logits = torch.cat(list(run.rerun([edits[: depth + 1] for depth in range(len(sites))])))
        return [torch.sub(*logit_difference(logits)[..., 0].T.chunk(2))]

    return as_numpy(in_batches(model, len(twins), work, cost=2)[0]).T
