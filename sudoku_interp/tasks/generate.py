"""Seeded, vectorised generators for the three tasks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.errors import InputError, check_float, check_int, check_type
from sudoku_interp.sudoku import rules
from sudoku_interp.sudoku.geometry import DIGITS, HOUSEMATES, HOUSES, N_CELLS, ROW_OF, SIZE, Grids
from sudoku_interp.sudoku.sampling import CLUES, Pool, random_grids
from sudoku_interp.sudoku.symmetry import random_names, relabel
from sudoku_interp.tasks import formats
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import Layout
from sudoku_interp.tasks.splits import Scope

Seed = int | Sequence[int] | np.random.Generator

#: With fewer empty cells in the house, a Hidden Single is nearly a Full House.
MIN_EMPTY_HOUSEMATES = 3
#: How much likelier a Naked Single is to ask about a given empty cell than a given filled one.
EMPTY_CELL_ODDS = 4.0
MOST_PROBLEMS = 50_000_000
_ROUND = 4096


class NoProblemsError(InputError):
    """A scope holds too few Hidden Singles to draw from."""


def how_many(n: int) -> int:
    """Return a number of problems as an int, if that many can be made."""
    if check_int("the number of problems", n, 1) > MOST_PROBLEMS:
        raise InputError(f"{n:,} problems would be made; the limit is {MOST_PROBLEMS:,}.")
    return int(n)


def make_rng(seed: Seed) -> np.random.Generator:
    if not isinstance(seed, np.random.Generator | list | tuple):
        check_int("the seed", seed, 0)
    return np.random.default_rng(seed)


def choose(allowed: Bool[np.ndarray, "n option"], rng: np.random.Generator) -> Int[np.ndarray, "n"]:
    """One allowed option a row, uniformly."""
    return np.where(allowed, rng.random(allowed.shape), -1).argmax(axis=1)


def hidden_singles(
    n: int,
    scope: Scope | None = None,
    *,
    seed: Seed = 0,
    pool: Pool = "test",
    steps: bool = True,
    clues: tuple[int, int] = CLUES,
    clumping: float = 0,
    strict: bool = False,
) -> Problems:
    """Return Hidden Singles in pairs: one grid, goal and house, with a "yes" and a "no" digit.

    Pairing makes it useless to guess the candidate from the grid. Pairs are found with any digits
    and then renamed into `scope`, so trained and held-out digits meet equally hard problems. A
    scope of one digit renames each half of a pair on its own.

    In a `strict` pair, the "yes" holds in the asked house alone, and the grid has equally many
    copies of the two digits. Checking another house or counting copies then scores 50%.

    A grid is a uniformly drawn solution with some clues left showing. The goal is empty and can
    take the digit, and at least three other cells of its house are empty. Houses are equally
    common. A "no" has one to five open cells, so one "yes" line does not predict the rest. A strict
    pair about a box has only two other empty cells, because the box alone can force a cell only
    when its other row is full.
    """
    n = how_many(n)
    scope = scope or Scope()
    rng = make_rng(seed)
    check_type("scope", scope, Scope, "A split has two: .trained and .held_out.")
    if scope.where:
        options: Any = {"pool": pool, "steps": steps, "clues": clues, "clumping": clumping}
        draw = partial(
            hidden_singles, scope=replace(scope, where=None), seed=rng, strict=strict, **options
        )
        return _those_in(scope, n, draw)
    n_pairs = -(-n // 2)
    per_house = -(-n_pairs // len(scope.houses))
    found = [
        _find_pairs(per_house, HOUSES.index(house), scope, rng, pool, clues, clumping, strict)
        for house in scope.houses
    ]
    order = rng.permutation(per_house * len(found))[:n_pairs]
    grids, goals, houses, digits = (
        np.concatenate(part)[order] for part in zip(*found, strict=True)
    )

    form = formats.HIDDEN_SINGLE if steps else formats.DIRECT_HIDDEN_SINGLE
    pairs = Problems.about_goals(
        form, grids.repeat(2, axis=0), digits.ravel(), goals.repeat(2), houses.repeat(2)
    )
    return renamed_into(pairs, scope.digits, rng)[:n]


def renamed_into(pairs: Problems, digits: Sequence[int], rng: np.random.Generator) -> Problems:
    """Return pairs of problems on one grid each, renamed so that they ask about these digits."""
    if len(digits) == 1:
        return pairs.with_digit(digits[0])
    wanted = rng.permuted(np.tile(digits, (len(pairs) // 2, 1)), axis=1)[:, :2]
    grids = _rename(pairs.grids[::2], pairs.digits.reshape(-1, 2), wanted, rng)
    return replace(pairs, grids=grids.repeat(2, axis=0), digits=wanted.ravel())


def _those_in(scope: Scope, n: int, draw: Callable[[int], Problems]) -> Problems:
    """Draw until `n` problems pass the scope's own test. A pair that it divides loses a half."""
    found: list[Problems] = []
    while (total := sum(map(len, found))) < n:
        if len(found) > 30 and total < len(found):
            raise NoProblemsError(
                "hardly any Hidden Single is in this scope or on this side of a split."
            )
        some = draw(2 * min(n + 64, _ROUND))
        found.append(some[scope.contains(some)])
    return Problems.of(found)[:n]


def _digits_by_answer(
    grids: Grids, house: int, strict: bool
) -> tuple[Bool[np.ndarray, "n 36 6"], Bool[np.ndarray, "n 36 6"]]:
    """Return the digits that each goal cell can be asked about for a "yes", and for a "no"."""
    can = rules.candidates(grids)

    def fits_elsewhere(house: int) -> np.ndarray:
        return np.asarray(can[:, HOUSEMATES[house]].any(axis=2))

    elsewhere = fits_elsewhere(house)
    yes, no = can & ~elsewhere, can & elsewhere
    if strict:
        others = [fits_elsewhere(other) for other in range(len(HOUSES)) if other != house]
        yes, no = yes & others[0] & others[1], no & others[0] & others[1]
        # A solvable grid has at most one "yes" digit for a cell.
        copies = (grids[..., None] == DIGITS).sum(axis=1)[:, None]
        no &= copies == np.where(yes, copies, -1).max(axis=2, keepdims=True)
    return yes, no


def _has_lone_hidden_single(grids: Grids, house: int) -> Bool[np.ndarray, "n"]:
    """Return which grids have a cell forced in this kind of house alone. It is a quick sieve."""
    can = np.ascontiguousarray(rules.candidate_bits(grids).T)
    elsewhere = list(np.bitwise_or.reduce(can[HOUSEMATES], axis=2))
    return np.asarray((can & ~elsewhere.pop(house) & elsewhere[0] & elsewhere[1]).any(axis=0))


def _find_pairs(
    n: int,
    house: int,
    scope: Scope,
    rng: np.random.Generator,
    pool: Pool,
    clues: tuple[int, int],
    clumping: float,
    strict: bool,
) -> list[np.ndarray]:
    rounds, total = [], 0
    # Where only its box forces a cell, the box's other row is full, so two cells at most are empty.
    fewest_empty = 2 if strict and HOUSES[house] == "box" else MIN_EMPTY_HOUSEMATES
    while total < n:
        size = _ROUND if strict else min(_ROUND, 4 * n + 64)
        grids = random_grids(size, rng, pool, clues, clumping)
        if strict:
            grids = grids[_has_lone_hidden_single(grids, house)]
        yes, no = _digits_by_answer(grids, house, strict)
        roomy = (grids[:, HOUSEMATES[house]] == 0).sum(axis=2) >= fewest_empty
        usable = yes.any(axis=2) & no.any(axis=2) & roomy & np.isin(ROW_OF + 1, scope.rows)
        kept = np.flatnonzero(usable.any(axis=1))
        goals = choose(usable[kept], rng)
        digits = np.column_stack([choose(side[kept, goals], rng) + 1 for side in (yes, no)])
        rounds.append((grids[kept], goals, np.full(len(kept), house), digits))
        total += len(kept)
        if len(rounds) > 200 and total < len(rounds):
            raise InputError(
                f"grids of {clues[0]} to {clues[1]} clues hold too few Hidden Singles."
            )
    return [np.concatenate(part)[:n] for part in zip(*rounds, strict=True)]


def _rename(
    grids: Grids, old: Int[np.ndarray, "n k"], new: Int[np.ndarray, "n k"], rng: np.random.Generator
) -> Grids:
    """Rename digits at random, except that `old` become `new`."""
    names, each = random_names(len(grids), rng), np.arange(len(grids))
    for source, target in zip(old.T, new.T, strict=True):
        holder = (names == target[:, None]).argmax(axis=1)
        names[each, holder] = names[each, source - 1]
        names[each, source - 1] = target
    return relabel(grids, names)


def _housemates_filled(grids: Grids) -> Bool[np.ndarray, "3 36 n"]:
    """With the grids on the last axis, each step works on long rows."""
    return np.asarray(np.ascontiguousarray(grids.T > 0)[HOUSEMATES].all(axis=2))


def _full_house_slots(grids: Grids) -> tuple[Bool[np.ndarray, "n 108"], Bool[np.ndarray, "n 108"]]:
    """For each (house, goal), whether it is a full house and whether it is an unfinished one."""
    askable = np.ascontiguousarray(rules.candidate_bits(grids).T > 0)
    full = _housemates_filled(grids)
    return (askable & full).reshape(-1, len(grids)).T, (askable & ~full).reshape(-1, len(grids)).T


def full_houses_on(
    grids: Grids, rng: np.random.Generator, wrong_digit_share: float = 0
) -> Problems:
    """One Full House a grid. Half are "yes", or as many as the grids allow."""
    check_float("wrong_digit_share", wrong_digit_share, 0, 1)
    n = len(grids)
    full, unfinished = _full_house_slots(grids)
    able = rng.permutation(np.flatnonzero(full.any(axis=1)))
    n_full = min(len(able), int(n * (1 + wrong_digit_share) / 2))
    ask_full = np.isin(np.arange(n), able[:n_full]) | ~unfinished.any(axis=1)
    houses, goals = np.divmod(choose(np.where(ask_full[:, None], full, unfinished), rng), N_CELLS)
    bits = rules.candidate_bits(grids)[np.arange(n), goals]
    digits = choose((bits[:, None] >> DIGITS) & 1 == 1, rng) + 1
    wrong = able[: round(n_full * wrong_digit_share / (1 + wrong_digit_share))]
    digits[wrong] = (digits[wrong] - 1 + rng.integers(1, SIZE, len(wrong))) % SIZE + 1
    return Problems.about_goals(formats.FULL_HOUSE, grids, digits, goals, houses)


def full_houses(
    n: int,
    *,
    seed: Seed = 0,
    pool: Pool = "test",
    wrong_digit_share: float = 0,
    clues: tuple[int, int] = CLUES,
    clumping: float = 0,
) -> Problems:
    """Return Full Houses, half of them "yes". Every grid has one, so its clues give no hint.

    By default none asks a full house about a wrong digit, since that would teach all six digits at
    the place where a Hidden Single has its own. `wrong_digit_share` changes that.
    """
    n = how_many(n)
    rng = make_rng(seed)
    rounds: list[Grids] = []
    while (total := sum(map(len, rounds))) < n:
        if len(rounds) > 200 and total < len(rounds):
            raise InputError(f"grids of {clues[0]} to {clues[1]} clues hold too few Full Houses.")
        grids = random_grids(min(_ROUND, 4 * n + 64), rng, pool, clues, clumping)
        # These grids have solutions, so a house's last empty cell can always be asked about.
        is_last = _housemates_filled(grids).any(axis=0) & (grids.T == 0)
        rounds.append(grids[is_last.any(axis=0)])
    return full_houses_on(np.concatenate(rounds)[:n], rng, wrong_digit_share)


def naked_singles_on(
    grids: Grids,
    rng: np.random.Generator,
    lines: int,
    layout: Layout,
    empty_odds: float = EMPTY_CELL_ODDS,
) -> Problems:
    """One Naked Single a grid, about any digit and distinct cells, most of them empty."""
    form = formats.naked_single_format(lines, layout)
    waits = rng.exponential(size=grids.shape) / np.where(grids == 0, empty_odds, 1)
    cells = rng.permuted(waits.argsort(axis=1)[:, : form.lines], axis=1)
    return Problems.about_cells(layout, grids, rng.integers(1, SIZE + 1, len(grids)), cells)


def naked_singles(
    n: int,
    *,
    lines: int = formats.N_LINES,
    layout: Layout = "unpadded",
    seed: Seed = 0,
    pool: Pool = "test",
    clues: tuple[int, int] = CLUES,
) -> Problems:
    """Return Naked Singles of `lines` lines on fresh grids.

    Each has any digit and distinct cells, and an empty cell is four times as likely as a filled
    one. The layout "padded" has eight `<PAD>` after `<SOS>`. "digit-aligned" has those eight and
    "spaced" has five, and both have two more after `can_contain`.
    """
    n = how_many(n)
    rng = make_rng(seed)
    return naked_singles_on(random_grids(n, rng, pool, clues), rng, lines, layout)


def task_problems(task: str, n: int, *, seed: Seed = 0, pool: Pool = "test") -> Problems:
    """Return problems of a task that you have registered, on fresh grids."""
    n = how_many(n)
    rng = make_rng(seed)
    if task in formats.TASKS.built_in:
        raise InputError(f"{task} problems come from {task}s(n), which balances their answers.")
    return problems_on(task, random_grids(n, rng, pool), rng)


def problems_on(task: str, grids: Grids, rng: np.random.Generator) -> Problems:
    problems = formats.TASKS.find(task).draw(grids, rng)
    if not (isinstance(problems, Problems) and np.array_equal(problems.grids, grids)):
        raise InputError(
            f"draw of the task {task!r} must return one problem for each grid, in order."
        )
    return problems


def every_hidden_single(grids: Grids, *, steps: bool = True) -> Problems:
    """Every question that these grids allow: each empty cell, digit that it can take, and house."""
    index, goals, digits = (a.repeat(len(HOUSES)) for a in np.nonzero(rules.candidates(grids)))
    houses = np.arange(len(index)) % len(HOUSES)
    problems = Problems.about_goals(formats.HIDDEN_SINGLE, grids[index], digits + 1, goals, houses)
    return problems if steps else replace(problems, format=formats.DIRECT_HIDDEN_SINGLE)


def every_strict_pair(grids: Grids, *, steps: bool = True) -> Problems:
    """Return every strict pair that these grids hold, each "yes" followed by its "no"."""
    found = []
    for house in range(len(HOUSES)):
        yes, no = _digits_by_answer(grids, house, strict=True)
        index, goals, wrong = np.nonzero(no)
        digits = np.column_stack([yes[index, goals].argmax(axis=1), wrong]).ravel() + 1
        form = formats.HIDDEN_SINGLE if steps else formats.DIRECT_HIDDEN_SINGLE
        asked = grids[index.repeat(2)], digits, goals.repeat(2), np.full(len(digits), house)
        found.append(Problems.about_goals(form, *asked))
    return Problems.of(found)
