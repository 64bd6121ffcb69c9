"""Greedy generation."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sudoku_interp.errors import InputError
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooks import Change, Changes, changing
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


class Window(NamedTuple):
    """What a step with cached keys runs. Positions here count from the first cell."""

    #: These count within the step's batch.
    rows: Int[np.ndarray, "row"]
    tokens: Places
    #: After its queries, keys and values, the last layer runs only at these.
    read: Places
    #: Of a pass over the cells, each row may run only these.
    cells: Int[np.ndarray, "row cell"] | None = None


class CachedSteps(NamedTuple):
    """The same changes as some `Steps`, for a few tokens at a time, so that keys can be cached."""

    changes: Callable[[slice, int, Window], Changes]
    #: After writing each of these words the changes are others, and the text is read afresh.
    restarts: Places
    #: If the changes on cells reach only the last layer's keys and values, these are the cells that
    #: they act on, at first and after each restart. A restart then reads no other token afresh.
    late_cells: Bool[np.ndarray, "stage n 36"] | None = None
    #: Problems with the same number have the same grid, and the same changes on its cells.
    alike: Int[np.ndarray, "n"] | None = None


class Plan(NamedTuple):
    """Which words of a text the model writes, and how. The right text supplies the others."""

    written: Places
    #: In a try, each step ends by choosing one of these words. A written word between two of them
    #: is taken from the right text, and the step only checks that the model would have chosen it.
    #: A reply for which it would not goes on to the next try.
    tries: list[Places]
    #: With these, each step is a plain pass under their changes. Otherwise keys are cached.
    steps: Steps | None = None
    cached: CachedSteps | None = None


def generate(
    model: Network,
    problems: Problems,
    steps: Steps | None = None,
    *,
    cached: CachedSteps | None = None,
    written: Places | None = None,
    mostly_right: bool = False,
) -> Texts:
    """Return each problem's text as the model completes it, with `<PAD>` after the first `<EOS>`.

    `written` says which words the model writes, by default all that it is trained to. A plain pass
    takes a sequence of the text's full length, with `<PAD>` wherever nothing has been written yet.
    So a position means to a hook what it means in `to_tokens`. `mostly_right` changes no reply,
    and saves time if most are wholly right. Nor does `cached`, with which `steps` need no plain
    passes.
    """
    form = problems.format
    written = _to_write(model, form) if written is None else written
    with measuring(model, "generation") as is_unchanged:
        if not is_unchanged or (steps and not cached):
            return _decode(model, problems, Plan(written, [written], steps or _no_changes))[0]
        end = written[written < len(form)][-1:]
        if cached:
            # No step may check words from both sides of a restart.
            end = np.union1d(end, written[written.searchsorted(cached.restarts, "right") - 1])
        answers = np.union1d(np.intersect1d(written, np.flatnonzero(form.verdicts)), end)
        tries = [end, answers, written] if mostly_right else [answers, written]
        return _decode(model, problems, Plan(written, tries, cached=cached))[0]


def writes_correctly(model: Network, problems: Problems) -> Bool[np.ndarray, "n"]:
    """Return whether greedy generation would give each correct text.

    Where no token sees a later one, that takes one step: the likeliest word after every correct
    prefix must be the correct one.
    """
    length = len(problems.format)
    written = _to_write(model, problems.format)
    written = written[written < length]
    with measuring(model, "generation") as is_unchanged:
        plain = Plan(written, [written], _no_changes)
        plan = Plan(written, [written[-1:]]) if is_unchanged else plain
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
    right = F.pad(tokens[:, N_CELLS:], (0, MAX_TEXT - length), value=PAD)
    found = right.clone()
    reader = _Reader(model, tokens[:, :N_CELLS], length, at, plan)
    is_open = np.ones(len(tokens), dtype=bool)
    # Before this position, every reply that is still open has the greedy words.
    start = 0
    for chosen in plan.tries:
        if not len(chosen := chosen[chosen >= start]):
            continue
        reader.keep(is_open[reader.rows], start)
        rows = send(reader.rows, model.device)
        text = torch.cat([found[rows, :start], right[rows, start:]], dim=1)
        sure = _try(reader, text, plan.written[plan.written >= start], chosen)
        found[rows] = text
        is_open[reader.rows] = sure < MAX_TEXT
        if not is_open.any():
            break
        start = int(sure.min())
    is_end = (found == EOS).long()
    return found.masked_fill(is_end.cumsum(dim=1) - is_end > 0, PAD), torch.from_numpy(~is_open)


class _Reader:
    """Gives the model's logits on one batch's texts, as those grow."""

    def __init__(
        self, model: Network, grid: Int[Tensor, "batch 36"], length: int, at: slice, plan: Plan
    ) -> None:
        self.model = model
        self.length = length
        self.rows = np.arange(len(grid))
        self._grid = grid
        self._at = at
        self._plan = plan
        self._drawn = model.drawn_ids(grid, length)
        self._cache: KeyValueCache | None = None
        self._restarts_passed = 0

    def keep(self, stays: Bool[np.ndarray, "row"], start: int) -> None:
        """Go on with only some of the rows, and be ready to choose the word at `start` again."""
        rows = None if stays.all() else send(np.flatnonzero(stays), self.model.device)
        if self._cache:
            self._cache.keep(start - 1, rows)
        if rows is not None:
            self.rows = self.rows[stays]
            self._grid = self._grid[rows]
            self._drawn = None if self._drawn is None else self._drawn[rows]

    def logits_before(
        self, text: Int[Tensor, "row max_text"], wanted: Places
    ) -> Float[Tensor, "row wanted d_vocab"]:
        model = self.model
        end = int(wanted[-1])
        read = N_CELLS + wanted - 1
        if steps := self._plan.steps:
            shown = max(self.length, end + 1)
            # A model's own `forward` need take position ids only if its scheme draws them.
            more = [] if self._drawn is None else [self._drawn[:, :shown]]
            with changing(model, steps(self._at, end)):
                logits = model(torch.cat([self._grid, text[:, :shown]], dim=1), *more)
            return logits[:, send(read, model.device)]
        cache = self._cache_for(end)
        first = N_CELLS + cache.words_read
        ids = self._drawn
        ids = model.positions.ids(len(text), end, model.device) if ids is None else ids[:, :end]
        on_words = self._changes(end, Window(self.rows, np.arange(first, N_CELLS + end), read))
        return cache.extend(text[:, :end], ids, send(read - first, model.device), on_words)

    def _changes(self, end: int, window: Window) -> Changes:
        return self._plan.cached.changes(self._at, end, window) if self._plan.cached else []

    def _cache_for(self, end: int) -> KeyValueCache:
        """Return a cache whose cells have the changes that hold while word `end` is written."""
        device = self.model.device
        cached = self._plan.cached
        if not cached:
            self._cache = self._cache or KeyValueCache(self.model, self._grid)
            return self._cache
        before = self._restarts_passed
        self._restarts_passed = passed = int((cached.restarts < end).sum())
        if self._cache and passed == before:
            return self._cache
        window = Window(self.rows, np.arange(N_CELLS), np.arange(0))
        late = cached.late_cells
        if self._cache and late is not None:
            stale = (late[before, self._at] | late[passed, self._at])[self.rows]
            # A row with fewer such cells is filled up with others, which come out as they were.
            cells = np.argsort(~stale, axis=1)[:, : max(1, stale.sum(axis=1).max())]
            self._cache.revise(
                send(cells, device), self._changes(end, window._replace(cells=cells))
            )
            return self._cache
        grid = self._grid
        repeats = None
        if cached.alike is not None:
            numbers = cached.alike[self._at][self.rows]
            _, firsts, each = np.unique(numbers, return_index=True, return_inverse=True)
            window = window._replace(rows=self.rows[firsts])
            grid = grid[send(firsts, device)]
            repeats = send(each, device)
        on_cells = self._changes(end, window)
        self._cache = KeyValueCache(self.model, grid, on_cells, late is not None, repeats)
        return self._cache


def _try(
    reader: _Reader, text: Int[Tensor, "row max_text"], written: Places, chosen: Places
) -> Int[np.ndarray, "row"]:
    """Write the chosen words into `text`, and return how far each reply is the greedy one."""
    device = text.device
    text[:, send(chosen, device)] = PAD
    sure = torch.full_like(text[:, 0], MAX_TEXT)
    has_ended = torch.zeros_like(sure, dtype=torch.bool)
    previous = -1
    for position in chosen.tolist():
        wanted = written[(written > previous) & (written <= position)]
        words = _likeliest(reader.logits_before(text, wanted))
        text[:, position] = words[:, -1]
        places = send(wanted, device)
        is_wrong = (words != text[:, places]) & ~has_ended[:, None]
        sure = sure.minimum(torch.where(is_wrong, places, MAX_TEXT).amin(dim=1))
        has_ended |= words[:, -1] == EOS
        previous = position
        if (sure < MAX_TEXT).all() or (position == reader.length - 1 and has_ended.all()):
            break
    if previous < written[-1]:
        sure = torch.where(has_ended, sure, sure.clamp(max=previous + 1))
    return sure.cpu().numpy()


def _likeliest(logits: Tensor) -> Tensor:
    best, word = logits[..., FIRST_WORD:].max(dim=-1)
    if best.isnan().any():
        raise InputError("the model's logits are not numbers (NaN), so it has no reply.")
    return word + FIRST_WORD
