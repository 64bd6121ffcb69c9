"""Give heads another run's attention to the digit token, and change nothing else."""

from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.interp.engine import activations, logit_difference, pick
from sudoku_interp.interp.hooks import changing
from sudoku_interp.interp.pairs import Pairs
from sudoku_interp.interp.subjects import Subjects
from sudoku_interp.interp.twins import Twins
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.memory import chunks


def _odds(scores: Float[Tensor, "both head query key"], key: int) -> Float[Tensor, "n head query"]:
    """The log odds of attending to one token, averaged over the two twins."""
    others = torch.cat([scores[..., :key], scores[..., key + 1 :]], dim=-1)
    return torch.add(*(scores[..., key] - others.logsumexp(dim=-1)).chunk(2)) / 2


def _shifted(wanted: Tensor, moved: Tensor, key: int, scores: Tensor) -> Tensor:
    shift = torch.where(moved[:, None], wanted - _odds(scores, key), 0)
    scores = scores.clone()
    scores[..., key] += torch.cat([shift, shift])
    return scores


@torch.no_grad()
def looking_like(
    model: HookedSudokuTransformer, twins: Twins, donor: Twins
) -> Float[np.ndarray, "layer n"]:
    """The twin difference when every head up to each layer attends to the digit as in `donor`.

    Both twins' scores for that token move by the same amount, so no answer can leak.
    """
    hooks = [f"blocks.{layer}.attn.hook_attn_scores" for layer in range(model.cfg.n_layers)]
    found = []
    for at in chunks(model, 2 * len(twins)):
        rows = slice(at.start // 2, at.stop // 2)
        if not len(twins[rows]):
            continue
        mine, theirs = Subjects.of(twins[rows]), Subjects.of(donor[rows])
        key, their_key = (int(side.positions("candidate")[0]) for side in (mine, theirs))
        read = mine.positions()
        tokens = send(mine.problems.tokens[:, : read.max() + 1], model.device)
        pairs = Pairs(donor.blocked[rows], twins.blocked[rows], twins.line[rows], donor.line[rows])
        source = pairs.source[:, : tokens.shape[1]]
        index = send(source.clip(min=0)[:, None], model.device)
        moved = send(source >= their_key, model.device)
        cache = activations(model, theirs.problems.tokens, hooks)[1]
        wanted = [_odds(cache[hook], their_key).take_along_dim(index, dim=2) for hook in hooks]
        changes = [
            (h, partial(_shifted, w, moved, key)) for h, w in zip(hooks, wanted, strict=True)
        ]
        values = []
        for depth in range(len(hooks)):
            with changing(model, changes[: depth + 1]):
                logits = pick(model(tokens), send(read[:, None], model.device))
            values.append(torch.sub(*logit_difference(logits)[:, 0].chunk(2)))
        found.append(torch.stack(values))
    return torch.cat(found, dim=1).float().cpu().numpy()
