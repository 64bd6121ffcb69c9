"""Minimal pairs for any token of a reply, such as a line's row number or the final answer."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
from jaxtyping import Int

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
    form, each = problems.format, np.arange(len(problems))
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
    others = list(_variations(problems, role))
    tokens = np.stack([other.tokens for other in others])
    is_usable = (tokens[..., at] != donors[:, at]) & [
        (scope or Scope()).contains(other)
        & rules.candidates(other.grids)[each, other.goals, other.digits - 1]
        for other in others
    ]
    # A changed word of the prompt counts for more than all the cells and lines that follow from it.
    prompt = range(N_CELLS, N_CELLS + form.position("candidate") + 1)
    distance = (tokens[..., :at] != donors[:, :at]) @ np.where(np.isin(range(at), prompt), at, 1)
    is_usable &= distance > 0
    nearest = np.where(is_usable, distance + rng.random(distance.shape), np.inf).argmin(axis=0)
    if not (found := is_usable.any(axis=0)).any():
        raise NoTwinsError(f"no nearby problem has another token at {role}.")
    roles: dict[str, int | list[int]] = {
        name: N_CELLS + index for index, name in enumerate(form.roles[: at - N_CELLS])
    }
    if earlier := [N_CELLS + i for i, name in enumerate(list(roles)[:-1]) if "." in name]:
        roles[EARLIER] = earlier
    pairs = TokenPairs(donors[found], tokens[nearest, each][found], at - 1, roles, form)
    pairs.differ_next = True
    line = next((i for i in range(1, form.lines + 1) if role.startswith(f"line{i}.")), 1)
    pairs.line = np.full(len(pairs), line)
    # A Full House has the cells and the positions of the Hidden Single that it was made from.
    every = Problems.of([replace(other, format=form) for other in others])
    recipients = every[(nearest * len(problems) + each)[found]]
    return pairs._with_sides([(recipients, pairs.line), (problems[found], pairs.line)])
