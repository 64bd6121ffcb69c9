"""`fine_tune`: a few more updates on a copy of a model, in memory."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
import torch

from sudoku_interp.errors import InputError, check_float, check_int, listed, unknown
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.model.modes import own_modes, seeded, uncompiled
from sudoku_interp.model.record import condition_of, experience_of
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems, batches
from sudoku_interp.tasks.conditions import USUAL_HELD_OUT
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.scored_sets import usual_sets
from sudoku_interp.training.loss import Batch, task_losses

_MOST_REHEARSED = 20_000


def _chosen(model: HookedSudokuTransformer, patterns: str | Sequence[str]) -> list[torch.Tensor]:
    named, patterns = dict(model.named_parameters()), listed(patterns)
    for pattern in patterns or [""]:
        if not any(fnmatchcase(name, pattern) for name in named):
            raise unknown("weights", pattern, named)
    for name, weight in named.items():
        weight.requires_grad_(any(fnmatchcase(name, pattern) for pattern in patterns))
    return [weight for weight in named.values() if weight.requires_grad]


def _batch(model: HookedSudokuTransformer, problems: Problems) -> Batch:
    read = np.flatnonzero(problems.format.written(model.cfg.question_supplied)) - 1
    weights = np.full(len(read), 1 / len(read), dtype=np.float32)
    grid, text = (
        send(x.astype(np.int64), model.device)
        for x in np.split(problems.tokens_for(model.cfg.new_words), [N_CELLS], axis=1)
    )
    ids = model.positions.ids(len(text), text.shape[1] - 1, model.device)
    return Batch(grid, text, ids, send(read, model.device), send(weights, model.device))


def fine_tune(
    model: HookedSudokuTransformer,
    problems: Problems | Sequence[Problems],
    *,
    steps: int = 100,
    weights: str | Sequence[str] = "*",
    rate: float = 2e-4,
    batch_size: int = 16,
    rehearse: bool = True,
    seed: int = 0,
) -> HookedSudokuTransformer:
    """Return a copy in eval mode, after Adam updates at a rate that falls linearly to zero.

    `weights` are names or patterns such as "blocks.0.attn.*". Each update takes a batch of each
    format in `problems`, and with `rehearse` one of each task that the model was trained on.
    The copy's record takes in `problems`, so what they show it is no longer held out.
    """
    check_model(model)
    steps, batch_size = check_int("steps", steps, 1), check_int("batch_size", batch_size, 1)
    check_float("rate", rate, 0)
    seed, rate = check_int("the seed", seed, 0), float(rate)
    rng, source = np.random.default_rng(seed), model._current_provenance()
    if model.is_hooked():
        raise InputError("training cannot honour hooks; remove yours first.")
    given = [part for part in batches(problems) if len(part)]
    if not given:
        raise InputError("no problems were given.")
    forms = dict.fromkeys(part.format for part in given)
    sets = [Problems.of([part for part in given if part.format == form]) for form in forms]
    sets = [some[Pairs(some, some).order] for some in sets]
    experience = experience_of(model)
    if rehearse and not model._is_untrained():
        size = min(steps * batch_size, _MOST_REHEARSED)
        known = usual_sets(condition_of(model), size, seed, pool="train")
        sets += [some for name, some in known.items() if name != USUAL_HELD_OUT]
    for some in sets:
        experience = experience and experience.with_problems(some)

    tuned = model._copy().train()
    optimiser = torch.optim.Adam(trained := _chosen(tuned, weights), rate)
    with seeded(seed, model.device), own_modes(model.device, grad=True), uncompiled():
        for step in range(steps):
            drawn = [_batch(tuned, some[rng.integers(len(some), size=batch_size)]) for some in sets]
            task_losses(tuned, drawn).sum().backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimiser.param_groups[0]["lr"] = rate * (1 - step / steps)
            optimiser.step()
            optimiser.zero_grad()
    tuned.require_finite(f"fine-tuning at a rate of {rate:g} diverged, so the copy")
    if source:
        edit = f"fine-tuned {', '.join(listed(weights))} for {steps} updates"
        tuned.provenance = replace(
            source, scores={}, edits=[*source.edits, edit], experience=experience
        )
    else:
        tuned._first_samples = {}
    return tuned.requires_grad_().eval()
