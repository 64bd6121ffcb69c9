"""Accuracy by greedy generation, on the test sets of a condition or on given grids."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from sudoku_interp.errors import InputError, check_int
from sudoku_interp.model.fast_paths import what_is_changed
from sudoku_interp.model.generation import generate_answers_first, writes_correctly
from sudoku_interp.model.network import Network, PositionIds
from sudoku_interp.model.positions import SortedRandomLabels
from sudoku_interp.sudoku.geometry import DIGITS
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.sudoku.puzzles import stack_grids
from sudoku_interp.sudoku.sampling import Pool
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.conditions import Condition, as_own_naked_singles
from sudoku_interp.tasks.generate import (
    every_hidden_single,
    every_strict_pair,
    full_houses,
    hidden_singles,
    make_rng,
    naked_singles,
    task_problems,
)
from sudoku_interp.tasks.replies import mark
from sudoku_interp.tasks.vocabulary import MAX_TEXT

Scores = dict[str, dict[str, float]]
Marks = tuple[Bool[np.ndarray, "n"], Bool[np.ndarray, "n"]]

WITHIN, HELD_OUT = "within", "held_out"
#: A grid holds about 200 questions, so a long file is sampled before they are listed.
_MOST_GRIDS = 2000


def scoring_ids(model: Network, n: int, length: int = MAX_TEXT) -> PositionIds | None:
    """Return position ids for each problem, or None if the scheme's usual ones will do.

    One draw of sorted random labels can be a lucky one, so each problem gets its own.
    """
    is_drawn = isinstance(model.positions, SortedRandomLabels)
    return model.positions.draw(n, model.cfg.srl_seed, length) if is_drawn else None  # type: ignore[operator]


def mark_model(model: Network, problems: Problems) -> Marks:
    """Return which final answers and which whole sequences the model gets right."""
    ids = scoring_ids(model, len(problems), len(problems.format))
    # Only replies that go wrong have to be written out token by token.
    whole = (
        np.zeros(len(problems), bool)
        if what_is_changed(model)
        else writes_correctly(model, problems, ids)
    )
    final, rest = whole.copy(), np.flatnonzero(~whole)
    if len(rest):
        texts = generate_answers_first(model, problems[rest], None if ids is None else ids[rest])
        final[rest], whole[rest] = mark(problems[rest], texts, model.cfg.new_words)
    return final, whole


def whole_sequence_accuracy(model: Network, problems: Problems) -> float:
    """Return the share of replies that are wholly right, without writing out the wrong ones."""
    ids = scoring_ids(model, len(problems), len(problems.format))
    return float(writes_correctly(model, problems, ids).mean())


def summarise(final: Bool[np.ndarray, "n"], whole: Bool[np.ndarray, "n"]) -> dict[str, float]:
    return {
        "n": len(final),
        "final_answer": float(final.mean()),
        "whole_sequence": float(whole.mean()),
    }


def generated_sets(
    condition: Condition, n: int, seed: int = 0, pool: Pool = "test", strict: bool = False
) -> dict[str, Problems]:
    """Fresh problems of every kind that a condition trains on or holds out."""
    check_int("the seed", seed, 0)
    scopes = {WITHIN: condition.split.trained, HELD_OUT: condition.split.held_out}
    sets = {
        name: hidden_singles(
            n, scope, seed=(seed, i), pool=pool, steps=condition.stepwise, strict=strict
        )
        for i, (name, scope) in enumerate(scopes.items())
        if scope
    }
    if condition.has_subtasks:
        sets["full_house"] = full_houses(
            n, seed=(seed, 2), pool=pool, wrong_digit_share=condition.wrong_digit_share
        )
        sets["naked_single"] = naked_singles(
            n, lines=condition.naked_lines, layout=condition.naked_layout, seed=(seed, 3), pool=pool
        )
    for number, task in enumerate(condition.extra_tasks):
        sets[task] = task_problems(task, n, seed=(seed, 4, number), pool=pool)
    return sets


def puzzle_sets(
    condition: Condition, puzzles: Sequence[Grid], n: int, seed: int = 0, strict: bool = False
) -> dict[str, Problems]:
    """The Hidden Singles that these grids hold: up to `n` a set, and half of that an answer."""
    n, rng = check_int("the number of problems", n, 1), make_rng(seed)
    grids = stack_grids(puzzles)
    if len(grids) > max(n, _MOST_GRIDS):
        grids = grids[rng.permutation(len(grids))[: max(n, _MOST_GRIDS)]]
    every = every_hidden_single(grids, steps=condition.stepwise)
    if not len(every):
        raise InputError("these grids have no empty cell that can take a digit, so nothing to ask.")
    sets, pairs = {}, every_strict_pair(grids, steps=condition.stepwise) if strict else None
    for name, scope in {
        WITHIN: condition.split.trained,
        HELD_OUT: condition.split.held_out,
    }.items():
        if scope and pairs is not None:
            whole_pairs = np.flatnonzero(scope.contains(pairs).reshape(-1, 2).all(axis=1))
            if len(chosen := rng.permutation(whole_pairs)[: -(-n // 2)]):
                sets[name] = pairs[(2 * chosen[:, None] + (0, 1)).ravel()]
        elif scope and (inside := scope.contains(every)).any():
            sets[name] = balanced(every[inside], n, rng)
    if strict and not sets:
        raise InputError(
            f"these {len(grids)} grids hold no strict pair of Hidden Singles. Give more grids, or "
            "score them on the usual problems."
        )
    if condition.has_subtasks:
        asked = every[rng.permutation(len(every))[:n]]
        sets["naked_single"] = as_own_naked_singles(condition, asked)
    return sets


def balanced(problems: Problems, n: int, rng: np.random.Generator) -> Problems:
    """A sample with up to half of `n` of each answer."""
    sides = [np.flatnonzero(problems.answers == answer) for answer in (True, False)]
    return problems[np.concatenate([rng.permutation(side)[: -(-n // 2)] for side in sides])]


def score_sets(model: Network, sets: dict[str, Problems]) -> Scores:
    """Accuracy on each set, and on its parts: "within/yes", "held_out/digit 4" and so on."""
    scores: Scores = {}
    for name, problems in sets.items():
        final, whole = mark_model(model, problems)
        parts = {name: np.ones(len(problems), dtype=bool)}
        if name in (WITHIN, HELD_OUT):
            parts |= {f"{name}/yes": problems.answers, f"{name}/no": ~problems.answers}
        if name != "full_house":
            parts |= {f"{name}/digit {digit}": problems.digits == digit for digit in DIGITS}
        scores |= {key: summarise(final[at], whole[at]) for key, at in parts.items() if at.any()}
    return scores
