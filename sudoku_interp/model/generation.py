"""Greedy generation."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sudoku_interp.errors import InputError
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooks import Change, changing
from sudoku_interp.model.kv_cache import KeyValueCache
from sudoku_interp.model.measuring import measuring
from sudoku_interp.model.memory import reply_batches
from sudoku_interp.model.network import Network
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import Format
from sudoku_interp.tasks.vocabulary import EOS, FIRST_WORD, MAX_TEXT, PAD

#: Takes some of the problems, and the position in the text that is about to be written. Returns
#: what to do at which hooks for that step, such as interventions or a donor's activations.
Steps = Callable[[slice, int], Iterable[tuple[str, Change]]]
Texts = Int[np.ndarray, "n max_text"]
Places = Int[np.ndarray, "position"]
#: The fastest batches on a CPU, for plain passes and with cached keys.
_PLAIN_BATCH = 64
_CACHED_BATCH = 128


class Plan(NamedTuple):
    """Which words of a text the model writes, and how. The right text supplies the others."""

    written: Places
    #: Each step ends by choosing one of these words. A written word between two of them is taken
    #: from the right text, and the step only checks that the model would have chosen it.
    chosen: Places
    #: With these, each step is a plain pass under their changes. Otherwise keys are cached.
    steps: Steps | None = None


def generate(
    model: Network,
    problems: Problems,
    steps: Steps | None = None,
    *,
    written: Places | None = None,
    mostly_right: bool = False,
) -> Texts:
    """Return each problem's text as the model completes it, with `<PAD>` after the first `<EOS>`.

    `written` says which words the model writes, by default all that it is trained to. A plain pass
    takes a sequence of the text's full length, with `<PAD>` wherever nothing has been written yet.
    So a position means to a hook what it means in `to_tokens`. `mostly_right` changes no reply,
    and saves time if most are wholly right.
    """
    form = problems.format
    written = _to_write(model, form) if written is None else written
    with measuring(model, "generation") as is_unchanged:
        if steps or not is_unchanged:
            return _decode(model, problems, Plan(written, written, steps or _no_changes))[0]
        # Each plan takes more steps than the one before, and gets the replies that it left open.
        end = written[written < len(form)][-1:]
        answers = np.union1d(np.intersect1d(written, np.flatnonzero(form.verdicts)), end)
        texts = np.empty((len(problems), MAX_TEXT), dtype=np.int64)
        rest = np.arange(len(problems))
        for chosen in [end, answers, written] if mostly_right else [answers, written]:
            if len(rest):
                texts[rest], is_greedy = _decode(model, problems[rest], Plan(written, chosen))
                rest = rest[~is_greedy]
        return texts


def writes_correctly(model: Network, problems: Problems) -> Bool[np.ndarray, "n"]:
    """Return whether greedy generation would give each correct text.

    Where no token sees a later one, that takes one step: the likeliest word after every correct
    prefix must be the correct one.
    """
    length = len(problems.format)
    written = _to_write(model, problems.format)
    written = written[written < length]
    with measuring(model, "generation") as is_unchanged:
        plan = Plan(written, written[-1:]) if is_unchanged else Plan(written, written, _no_changes)
        texts, is_greedy = _decode(model, problems, plan)
    right = problems.tokens_for(model.cfg.new_words)[:, N_CELLS:]
    return is_greedy & (texts[:, :length] == right).all(axis=1)


def _no_changes(at: slice, position: int) -> Iterable[tuple[str, Change]]:
    return ()


def _to_write(model: Network, form: Format) -> Places:
    written = np.flatnonzero(form.written(model.cfg.question_supplied))
    # A goal's prompt does not say whether to show the steps, so the reply may outrun the format.
    return np.arange(written[0], MAX_TEXT) if form.rules.has_goal else written


def _decode(model: Network, problems: Problems, plan: Plan) -> tuple[Texts, Bool[np.ndarray, "n"]]:
    """Return the texts that this plan gives, and which of them are the whole greedy reply."""
    batches = reply_batches(model, len(problems), _PLAIN_BATCH if plan.steps else _CACHED_BATCH)
    parts = [_decode_batch(model, problems, at, plan) for at in batches]
    texts, is_greedy = (torch.cat(part).cpu().numpy() for part in zip(*parts, strict=True))
    return texts, is_greedy


def _decode_batch(
    model: Network, problems: Problems, at: slice, plan: Plan
) -> tuple[Int[Tensor, "batch max_text"], Bool[Tensor, "batch"]]:
    length = len(problems.format)
    tokens = send(problems[at].tokens_for(model.cfg.new_words), model.device)
    grid = tokens[:, :N_CELLS]
    text = tokens.new_full((len(tokens), MAX_TEXT), PAD)
    text[:, :length] = tokens[:, N_CELLS:]
    text[:, send(plan.chosen, model.device)] = PAD
    drawn = model.drawn_ids(grid, length)
    cache = KeyValueCache(model, grid)

    def logits_before(wanted: Places) -> Float[Tensor, "batch wanted d_vocab"]:
        end = int(wanted[-1])
        if plan.steps is None:
            ids = model.positions.ids(len(text), end, model.device) if drawn is None else drawn
            read = send(wanted - 1 - cache.words_read, model.device)
            return cache.extend(text[:, :end], ids[:, :end], read)
        shown = max(length, end + 1)
        # A model's own `forward` need take position ids only if its scheme draws them.
        more = [] if drawn is None else [drawn[:, :shown]]
        with changing(model, plan.steps(at, end)):
            logits = model(torch.cat([grid, text[:, :shown]], dim=1), *more)
        return logits[:, send(N_CELLS + wanted - 1, model.device)]

    agrees = torch.ones_like(text[:, 0], dtype=torch.bool)
    has_ended = ~agrees
    previous = -1
    for position in plan.chosen.tolist():
        wanted = plan.written[(plan.written > previous) & (plan.written <= position)]
        words = _likeliest(logits_before(wanted))
        text[:, position] = words[:, -1]
        agrees &= (words == text[:, send(wanted, model.device)]).all(dim=1) | has_ended
        has_ended |= words[:, -1] == EOS
        previous = position
        if not agrees.any() or (position == length - 1 and has_ended.all()):
            break
    is_end = (text == EOS).long()
    is_complete = has_ended | (previous == int(plan.written[-1]))
    return text.masked_fill(is_end.cumsum(dim=1) - is_end > 0, PAD), agrees & is_complete


def _likeliest(logits: Tensor) -> Tensor:
    best, word = logits[..., FIRST_WORD:].max(dim=-1)
    if best.isnan().any():
        raise InputError("the model's logits are not numbers (NaN), so it has no reply.")
    return word + FIRST_WORD
