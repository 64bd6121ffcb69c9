"""The sets of problems on which a model is scored: generated ones, or those that grids hold.

Strict Hidden Singles lead, since a shortcut answers most of the usual ones.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from sudoku_interp.errors import InputError, check_int
from sudoku_interp.sudoku.geometry import Grids
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.sudoku.puzzles import stack_grids
from sudoku_interp.sudoku.sampling import Pool
from sudoku_interp.tasks import generate
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.conditions import STRICT_SETS, USUAL_SETS, Condition, as_own_naked_singles
from sudoku_interp.tasks.formats import DIRECT_HIDDEN_SINGLE, HIDDEN_SINGLE
from sudoku_interp.tasks.splits import Scope

Sets = dict[str, Problems]

#: A grid holds about 200 questions, so a long file is sampled before they are listed.
_MOST_GRIDS = 2000


def _sides(condition: Condition, names: tuple[str, str]) -> dict[str, Scope]:
    scopes = condition.split.trained, condition.split.held_out
    return {name: scope for name, scope in zip(names, scopes, strict=True) if scope}


def usual_sets(condition: Condition, n: int, seed: int = 0, pool: Pool = "test") -> Sets:
    """Return Hidden Singles like those of training, within and held out, and every other task."""
    check_int("the seed", seed, 0)
    sets = {
        name: generate.hidden_singles(n, scope, seed=(seed, i), pool=pool, steps=condition.stepwise)
        for i, (name, scope) in enumerate(_sides(condition, USUAL_SETS).items())
    }
    return sets | _other_tasks(condition, n, seed, pool)


def _other_tasks(condition: Condition, n: int, seed: int, pool: Pool) -> Sets:
    sets = {}
    if condition.has_subtasks:
        sets["full_house"] = generate.full_houses(
            n, seed=(seed, 2), pool=pool, wrong_digit_share=condition.wrong_digit_share
        )
        sets["naked_single"] = generate.naked_singles(
            n, lines=condition.naked_lines, layout=condition.naked_layout, seed=(seed, 3), pool=pool
        )
    for number, task in enumerate(condition.extra_tasks):
        sets[task] = generate.task_problems(task, n, seed=(seed, 4, number), pool=pool)
    return sets


def generated_sets(
    condition: Condition, n: int, seed: int = 0, pool: Pool = "test", strict: bool = False
) -> Sets:
    """Return strict Hidden Singles and then `usual_sets`, less their Hidden Singles if `strict`."""
    check_int("the seed", seed, 0)
    form = HIDDEN_SINGLE if condition.stepwise else DIRECT_HIDDEN_SINGLE
    found = {
        name: replace(pairs, format=form)
        for i, (name, scope) in enumerate(_sides(condition, STRICT_SETS).items())
        if (pairs := _strict_pairs(generate.how_many(n), scope, (seed, i), pool))
    }
    others = (_other_tasks if strict else usual_sets)(condition, n, seed, pool)
    return _joined(found, others, strict)


@lru_cache(maxsize=8)
def _strict_pairs(n: int, scope: Scope, seed: tuple[int, int], pool: Pool) -> Problems | None:
    """Strict pairs are rare, and slow to find. A user's own split may hold none at all."""
    try:
        return generate.hidden_singles(n, scope, seed=seed, pool=pool, strict=True)
    except generate.NoProblemsError:
        return None


def _joined(found: Sets, usual: Sets, strict: bool) -> Sets:
    if strict and not found:
        raise InputError(
            "there is no strict pair of Hidden Singles here. Give more grids, or score the usual "
            "problems too."
        )
    return found | {
        name: some for name, some in usual.items() if not strict or name not in USUAL_SETS
    }


def puzzle_sets(
    condition: Condition, puzzles: Sequence[Grid], n: int, seed: int = 0, strict: bool = False
) -> Sets:
    """Return the Hidden Singles that these grids hold: up to `n` a set, and half of that an answer.

    A set of which they hold none is left out.
    """
    n, rng = check_int("the number of problems", n, 1), generate.make_rng(seed)
    grids = stack_grids(puzzles)
    if len(grids) > max(n, _MOST_GRIDS):
        grids = grids[rng.permutation(len(grids))[: max(n, _MOST_GRIDS)]]
    every = generate.every_hidden_single(grids, steps=condition.stepwise)
    if not len(every):
        raise InputError("these grids have no empty cell that can take a digit, so nothing to ask.")
    usual = {
        name: balanced(every[inside], n, rng)
        for name, scope in _sides(condition, USUAL_SETS).items()
        if (inside := scope.contains(every)).any()
    }
    if condition.has_subtasks:
        asked = every[rng.permutation(len(every))[:n]]
        usual["naked_single"] = as_own_naked_singles(condition, asked)
    return _joined(_strict_pairs_in(grids, condition, n, rng), usual, strict)


def _strict_pairs_in(grids: Grids, condition: Condition, n: int, rng: np.random.Generator) -> Sets:
    """Few pairs would have two held-out digits by chance, so each is renamed into either side."""
    every, sets = generate.every_strict_pair(grids, steps=condition.stepwise), {}
    for name, scope in _sides(condition, STRICT_SETS).items():
        is_renamed = condition.split.held_out_digits and len(every)
        pairs = generate.renamed_into(every, scope.digits, rng) if is_renamed else every
        whole_pairs = np.flatnonzero(scope.contains(pairs).reshape(-1, 2).all(axis=1))
        if len(chosen := rng.permutation(whole_pairs)[: -(-n // 2)]):
            sets[name] = pairs[(2 * chosen[:, None] + (0, 1)).ravel()]
    return sets


def balanced(problems: Problems, n: int, rng: np.random.Generator) -> Problems:
    """Return a sample with up to half of `n` of each answer."""
    sides = [np.flatnonzero(problems.answers == answer) for answer in (True, False)]
    return problems[np.concatenate([rng.permutation(side)[: -(-n // 2)] for side in sides])]
