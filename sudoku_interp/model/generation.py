"""Greedy generation."""

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from sudoku_interp.model.memory import slices
from sudoku_interp.model.network import Network, PositionIds
from sudoku_interp.model.prefix import Prefix
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import Format
from sudoku_interp.tasks.vocabulary import EOS, FIRST_WORD, MAX_TEXT, PAD

#: The fastest batches on a CPU, for one new token at a time and for a whole text.
_WRITING, _READING = 256, 64


@torch.no_grad()
def generate(
    model: Network, problems: Problems, ids: PositionIds | None = None
) -> Int[np.ndarray, "n max_text"]:
    """Each problem's text as the model completes it, with `<PAD>` after the first `<EOS>`.

    A hooked model reruns the whole sequence for each token, so that its hooks see what they expect.
    """
    model.require_eval("generation")
    if ids is None:
        ids = model.positions.ids(1, MAX_TEXT, model.device)
    ids = ids.to(model.device).expand(len(problems), -1)
    parts = slices(model, len(problems), _WRITING)
    return torch.cat([_complete(model, problems[at], ids[at]) for at in parts]).cpu().numpy()


@torch.no_grad()
def writes_correctly(model: Network, problems: Problems, ids: PositionIds) -> Bool[np.ndarray, "n"]:
    """Whether greedy generation would give each correct text, found in one pass.

    It does exactly when the likeliest token after every correct prefix is the correct one.
    """
    written = torch.as_tensor(_to_write(model, problems.format), device=model.device)
    ids, found = ids.to(model.device).expand(len(problems), -1), []
    for at in slices(model, len(problems), _READING):
        tokens = torch.as_tensor(problems[at].tokens, device=model.device)
        grid, text = tokens[:, :N_CELLS], tokens[:, N_CELLS:]
        given = ids[at, : text.shape[1] - 1]
        if model.needs_plain_passes():
            logits = model(tokens[:, :-1], given)[:, N_CELLS + written - 1]
        else:
            logits, _ = Prefix.of_grid(model, grid).extend(text[:, :-1], given, written - 1)
        found.append(
            (logits[..., FIRST_WORD:].argmax(dim=-1) + FIRST_WORD == text[:, written]).all(dim=1)
        )
    return torch.cat(found).cpu().numpy()


def _to_write(model: Network, form: Format) -> list[int]:
    return np.flatnonzero(form.written(model.cfg.question_supplied)).tolist()


def _complete(model: Network, problems: Problems, ids: PositionIds) -> Int[Tensor, "n max_text"]:
    form = problems.format
    tokens = torch.as_tensor(problems.tokens, device=model.device)
    grid, text = tokens[:, :N_CELLS], tokens.new_full((len(tokens), MAX_TEXT), PAD)
    text[:, : len(form)] = tokens[:, N_CELLS:]
    to_write = _to_write(model, form)
    if form.task != "naked_single":
        # The prompt does not say whether to show the steps, so the reply may outrun the format.
        to_write = list(range(to_write[0], MAX_TEXT))

    prefix = None if model.needs_plain_passes() else Prefix.of_grid(model, grid)
    ended, seen = torch.zeros_like(text[:, 0], dtype=torch.bool), 0
    for position in to_write:
        if prefix is None:
            logits = model(torch.cat([grid, text[:, :position]], dim=1), ids[:, :position])
        else:
            logits, prefix = prefix.extend(
                text[:, seen:position], ids[:, :position], slice(-1, None)
            )
        text[:, position] = logits[:, -1, FIRST_WORD:].argmax(dim=-1) + FIRST_WORD
        ended, seen = ended | (text[:, position] == EOS), position
        if position == len(form) - 1 and ended.all():
            break
    is_end = (text == EOS).long()
    return text.masked_fill(is_end.cumsum(dim=1) - is_end > 0, PAD)
