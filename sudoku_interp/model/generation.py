"""Greedy generation."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from sudoku_interp.errors import InputError
from sudoku_interp.model.fast_paths import what_is_changed
from sudoku_interp.model.hooks import Change, changing
from sudoku_interp.model.kv_cache import KeyValueCache
from sudoku_interp.model.measuring import measuring
from sudoku_interp.model.memory import reply_batches
from sudoku_interp.model.network import Network, PositionIds
from sudoku_interp.model.shared_grid import Text, read_texts
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import Format
from sudoku_interp.tasks.vocabulary import EOS, FIRST_WORD, MAX_TEXT, PAD

#: Takes some of the problems, and the position in the text that is about to be written. Returns
#: what to do at which hooks for that step.
Steps = Callable[[slice, int], Iterable[tuple[str, Change]]]
#: The fastest batches on a CPU, for one new token at a time and for a whole text.
_WRITING, _READING = 256, 64


def generate(
    model: Network, problems: Problems, steps: Steps | None = None
) -> Int[np.ndarray, "n max_text"]:
    """Return each problem's text as the model completes it, with `<PAD>` after the first `<EOS>`.

    A plain pass takes a sequence of the text's full length, with `<PAD>` wherever nothing has been
    written yet. So a position means to a hook what it means in `to_tokens`.
    """
    with measuring(model, "generation"):
        is_plain = steps is not None or what_is_changed(model) is not None
        parts = [
            _complete(model, problems, at, steps, is_plain)
            for at in reply_batches(model, len(problems), _READING if is_plain else _WRITING)
        ]
        return torch.cat(parts).cpu().numpy()


def generate_answers_first(model: Network, problems: Problems) -> Int[np.ndarray, "n max_text"]:
    """Return what `generate` does, sooner if the model goes wrong only at its yeses and noes.

    Each step supplies the right words up to the next answer, and checks that the model would have
    written them. A reply for which it would not is then written word by word.
    """
    if what_is_changed(model):
        return generate(model, problems)
    with measuring(model, "generation"):
        batches = reply_batches(model, len(problems), _READING)
        parts = zip(*(_answer(model, problems[at]) for at in batches), strict=True)
        texts, agrees = (torch.cat(part).cpu().numpy() for part in parts)
    if len(rest := np.flatnonzero(~agrees)):
        texts[rest] = generate(model, problems[rest])
    return texts


def _answer(
    model: Network, problems: Problems
) -> tuple[Int[Tensor, "n max_text"], Bool[Tensor, "n"]]:
    """Return the right texts with the model's own answers, and where that is its greedy reply."""
    form, seen = problems.format, 0
    tokens = torch.as_tensor(problems.tokens_for(model.cfg.new_words), device=model.device)
    grid, text = tokens[:, :N_CELLS], tokens[:, N_CELLS:].clone()
    written = torch.as_tensor(form.written(model.cfg.question_supplied), device=model.device)
    drawn = model.drawn_ids(grid, len(form))
    cache = _cache_of_cells(model, grid, text[:, : _to_write(model, form)[0]], drawn)
    agrees = torch.ones_like(text[:, 0], dtype=torch.bool)
    for end in [*np.flatnonzero(form.verdicts).tolist(), len(form) - 1]:
        logits, cache = cache.extend(text[:, seen:end], _ids(model, drawn, len(text), end))
        words = _likeliest(logits)
        if form.verdicts[end]:
            text[:, end] = words[:, -1]
            agrees &= words[:, -1] != EOS
        agrees &= ((words == text[:, seen + 1 : end + 1]) | ~written[seen + 1 : end + 1]).all(dim=1)
        seen = end
        if not agrees.any():
            break
    return F.pad(text, (0, MAX_TEXT - len(form)), value=PAD), agrees


def writes_correctly(model: Network, problems: Problems) -> Bool[np.ndarray, "n"]:
    """Return whether greedy generation would give each correct text.

    Where no token sees a later one, that takes one pass: the likeliest token after every correct
    prefix must be the correct one.
    """
    right = problems.tokens_for(model.cfg.new_words)
    if what_is_changed(model):
        return (generate(model, problems)[:, : len(problems.format)] == right[:, N_CELLS:]).all(
            axis=1
        )
    with measuring(model, "generation"):
        written, found = torch.as_tensor(_to_write(model, problems.format), device=model.device), []
        for at in reply_batches(model, len(problems), _READING):
            grid, text = torch.as_tensor(right[at], device=model.device).tensor_split([N_CELLS], 1)
            drawn = model.drawn_ids(grid, text.shape[1])
            given = _ids(model, drawn, len(text), text.shape[1] - 1)
            # Problems mostly come in pairs, and then each grid is read once.
            step = 2 if grid.is_cpu and grid[::2].equal(grid[1::2]) else 1
            texts = [
                Text(text[i::step, :-1], given[i % len(given) :: step], written - 1)
                for i in range(step)
            ]
            logits = torch.stack(list(read_texts(model, grid[::step], texts)), dim=1).flatten(0, 1)
            found.append((_likeliest(logits) == text[:, written]).all(dim=1))
        return torch.cat(found).cpu().numpy()


def _to_write(model: Network, form: Format) -> list[int]:
    return np.flatnonzero(form.written(model.cfg.question_supplied)).tolist()


def _ids(model: Network, drawn: PositionIds | None, batch: int, length: int) -> PositionIds:
    return model.positions.ids(batch, length, model.device) if drawn is None else drawn[:, :length]


def _cache_of_cells(
    model: Network,
    grid: Int[Tensor, "batch 36"],
    prompt: Int[Tensor, "batch text"],
    drawn: PositionIds | None,
) -> KeyValueCache:
    return KeyValueCache.of_prompted_grid(model, grid, prompt, _ids(model, drawn, *prompt.shape))


def _likeliest(logits: Tensor) -> Tensor:
    best, word = logits[..., FIRST_WORD:].max(dim=-1)
    if best.isnan().any():
        raise InputError("the model's logits are not numbers (NaN), so it has no reply.")
    return word + FIRST_WORD


def _complete(
    model: Network,
    problems: Problems,
    at: slice,
    steps: Steps | None,
    is_plain: bool,
) -> Int[Tensor, "n max_text"]:
    """Write some of the replies, with plain passes or with the key-value cache."""
    form, to_write = problems.format, _to_write(model, problems.format)
    tokens = torch.as_tensor(problems[at].tokens_for(model.cfg.new_words), device=model.device)
    grid, text = tokens[:, :N_CELLS], tokens.new_full((len(tokens), MAX_TEXT), PAD)
    text[:, : len(form)] = tokens[:, N_CELLS:]
    if form.rules.has_goal:
        # The prompt does not say whether to show the steps, so the reply may outrun the format.
        to_write = list(range(to_write[0], MAX_TEXT))
    text[:, to_write] = PAD

    drawn = model.drawn_ids(grid, len(form))
    cache = None if is_plain else _cache_of_cells(model, grid, text[:, : to_write[0]], drawn)
    ended, seen = torch.zeros_like(text[:, 0], dtype=torch.bool), 0
    for position in to_write:
        if cache:
            given = _ids(model, drawn, len(text), position)
            logits, cache = cache.extend(text[:, seen:position], given, slice(-1, None))
        else:
            length = max(len(form), position + 1)
            # A model's own `forward` need take position ids only if its scheme draws them.
            more = [] if drawn is None else [drawn[:, :length]]
            with changing(model, steps(at, position) if steps else ()):
                logits = model(torch.cat([grid, text[:, :length]], dim=1), *more)
            logits = logits[:, : N_CELLS + position]
        text[:, position] = _likeliest(logits[:, -1])
        ended, seen = ended | (text[:, position] == EOS), position
        if position == len(form) - 1 and ended.all():
            break
    is_end = (text == EOS).long()
    return text.masked_fill(is_end.cumsum(dim=1) - is_end > 0, PAD)
