"""Minimal pairs for any token of a reply, such as a line's row number or the final answer."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.errors import InputError, check_choice
from sudoku_interp.sudoku import rules
from sudoku_interp.sudoku.geometry import COLUMN_OF, DIGITS, HOUSES, N_CELLS, ROW_OF, SIZE
from sudoku_interp.tasks.batch import AnyProblems, Problems
from sudoku_interp.tasks.formats import FULL_HOUSE, HIDDEN_SINGLE
from sudoku_interp.tasks.generate import Seed, make_rng
from sudoku_interp.tasks.pairs import Pairs, TokenPairs
from sudoku_interp.tasks.roles import EARLIER
from sudoku_interp.tasks.splits import Scope
from sudoku_interp.tasks.twins import NoTwinsError


def _variations(problems: Problems, role: str) -> Iterator[Problems]:
    """Yield the problems with another house, goal row, goal column, digit or task."""
    form, grids, digits = problems.format, problems.grids, problems.digits
    goals = problems.goals
    for house, value in product(range(len(HOUSES)), range(SIZE)):
        for goal in (SIZE * value + COLUMN_OF[goals], SIZE * ROW_OF[goals] + value):
            yield Problems.about_goals(form, grids, digits, goal, np.full(len(goals), house))
    for digit in DIGITS:
        yield replace(problems, digits=np.full_like(digits, digit))
        yield problems.with_digit(digit)
    if role == "question":
        yield replace(problems, format=FULL_HOUSE)


def _can_be_asked(problems: Problems) -> Bool[np.ndarray, "n"]:
    """Return whether each goal cell is empty and can take its digit."""
    grids, goals = problems.grids, problems.goals
    is_blocked = rules.blockers(grids, goals, problems.digits).any(axis=1)
    return (grids[np.arange(len(grids)), goals] == 0) & ~is_blocked


def make_minimal_pairs(
    problems: AnyProblems,
    role: str,
    scope: Scope | None = None,
    *,
    written: Int[np.ndarray, "n"] | None = None,
    seed: Seed = 0,
) -> Pairs:
    """Return each Hidden Single as a donor, with the nearest problem that differs at `role`.

    `role` is a token of the reply, such as "line1.row", "line2.readout" (the column number),
    "question" or "solution". The recipient lies in `scope`. It has one word of the prompt changed
    (or its digits rotated) where that is enough, and otherwise its house and one of its goal's
    numbers. Problems with no such neighbour are left out. `written` gives each donor another token
    id at `role`, such as a model's mistake. The pairs are read just before that token,
    and every method's default metric on them is `token_difference`. The cells have their roles
    with respect to that token's line, or to the first line if it lies in none.
    """
    problems, rng = Problems.of(problems), make_rng(seed)
    form = problems.format
    if form.task != HIDDEN_SINGLE.task:
        raise InputError(f"minimal pairs are made of Hidden Singles, not of a {form.task}.")
    check_choice(
        "role", role, [r for r, its in zip(form.roles, form.generated, strict=True) if its]
    )
    at, donors = N_CELLS + form.position(role), problems.tokens
    if written is not None:
        if np.shape(written) != (len(problems),):
            raise InputError(f"written needs one token id for each of {len(problems)} problems.")
        donors[:, at] = written
    # A changed word of the prompt counts for more than all the cells and lines that follow from it.
    prompt = range(N_CELLS, N_CELLS + form.position("candidate") + 1)
    weights = np.where(np.isin(range(at), prompt), at, 1)
    best = np.full(len(problems), np.inf)
    tokens = donors.copy()
    arrays = [array.copy() for array in problems._arrays()]
    for other in _variations(problems, role):
        theirs = other.tokens
        distance = (theirs[:, :at] != donors[:, :at]) @ weights
        is_usable = (distance > 0) & (theirs[:, at] != donors[:, at]) & _can_be_asked(other)
        drawn = distance + rng.random(len(problems))
        nearer = is_usable & (scope or Scope()).contains(other) & (drawn < best)
        for kept, new in zip(
            (best, tokens, *arrays), (drawn, theirs, *other._arrays()), strict=True
        ):
            kept[nearer] = new[nearer]
    if not (found := np.isfinite(best)).any():
        raise NoTwinsError(f"no nearby problem has another token at {role}.")
    roles: dict[str, int | list[int]] = {
        name: N_CELLS + index for index, name in enumerate(form.roles[: at - N_CELLS])
    }
    if earlier := [N_CELLS + i for i, name in enumerate(list(roles)[:-1]) if "." in name]:
        roles[EARLIER] = earlier
    pairs = TokenPairs(donors[found], tokens[found], at - 1, roles, form)
    pairs.differ_next = True
    line = next((i for i in range(1, form.lines + 1) if role.startswith(f"line{i}.")), 1)
    pairs.line = np.full(len(pairs), line)
    # A Full House has the cells and the positions of the Hidden Single that it was made from.
    recipients = Problems(form, *arrays)[found]
    return pairs._with_sides([(recipients, pairs.line), (problems[found], pairs.line)])
