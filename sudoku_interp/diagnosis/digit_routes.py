"""By which route the prompt's digit reaches the read-out, for trained digits and a held-out one.

The twins are asked about a digit that neither has in the cell where they differ, so their twin
difference vanishes. The stream at some tokens is then patched from the run with the right digit.
What comes back of the twin difference has travelled by those tokens.
"""

from dataclasses import replace

import numpy as np

from sudoku_interp.diagnosis.records import Carried, DigitRoutes
from sudoku_interp.diagnosis.route import in_turns
from sudoku_interp.diagnosis.shift import Sides
from sudoku_interp.engine.sites import Site
from sudoku_interp.engine.statistics import Estimate, as_estimate, mean_interval
from sudoku_interp.methods.activation_patching import patch
from sudoku_interp.methods.attention_knockout import knocked_out
from sudoku_interp.methods.cross_task_patching import naked_twins
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.record import condition_of
from sudoku_interp.sudoku.geometry import DIGITS
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import LINE_ROLES
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.problems_or_twins import blocked_minus_free
from sudoku_interp.tasks.twins import NoTwinsError, Twins

_AFTER_THE_DIGIT = ("question", *LINE_ROLES[: LINE_ROLES.index("answer")])


def _routes(n_layers: int, n_lines: int) -> dict[str, list[Site]]:
    """Only the first layer's work is patched in the lines, since later ones may hold the answer."""
    later = range(1, n_layers)
    in_lines = [f"line{line}.{role}" for line in range(1, n_lines + 1) for role in LINE_ROLES]
    return {
        "candidate": [Site("resid_pre", layer, "candidate") for layer in later],
        "question": [Site("resid_pre", layer, "question") for layer in later],
        "lines": [Site("resid_pre", 1, role) for role in in_lines],
    }


def _idle_digits(twins: Twins, held_out: tuple[int, ...]) -> np.ndarray:
    """Return for each pair a digit that neither has where they differ.

    It is of the right digit's kind if it can be, or a trained one would drown out a held-out one.
    """
    others = twins.free.grids[twins.free.grids != twins.blocked.grids]
    digits = []
    for turn, (own, other) in enumerate(zip(twins.blocked.digits, others, strict=True)):
        idle = [digit for digit in np.roll(DIGITS, turn) if digit not in (own, other)]
        digits.append(max(idle, key=lambda digit: (digit in held_out) == (own in held_out)))
    return np.array(digits, twins.blocked.digits.dtype)


def _mean(values: np.ndarray, twins: Twins) -> Estimate:
    return as_estimate(mean_interval(values, twins.puzzles))


def _carried(model: HookedSudokuTransformer, twins: Twins) -> Carried:
    right = Problems.of([twins.blocked, twins.free])
    idle = _idle_digits(twins, condition_of(model).split.held_out_digits)
    pairs = Pairs(right, replace(right, digits=np.tile(idle, 2)), np.tile(twins.line, 2))
    routes = _routes(model.cfg.n_layers, right.format.lines)
    result = patch(model, pairs, list(routes.values()))
    alone = dict(zip(routes, result.effect[0], strict=True))
    return {
        "whole": _mean(blocked_minus_free(result.donor[0]), twins),
        "routes": {name: _mean(blocked_minus_free(each), twins) for name, each in alone.items()},
    }


def trace_digit(model: HookedSudokuTransformer, sides: Sides) -> DigitRoutes:
    """Return what each route carries of trained digits, and of the held-out one in both tasks."""
    if model.cfg.n_layers < 2:
        raise NoTwinsError("a model of one layer has only one route for the digit.")
    twins, within = sides
    found: DigitRoutes = {
        "digit": int(twins.blocked.digits[0]),
        "n": len(twins),
        "trained": _carried(model, in_turns(within)),
        "held_out": _carried(model, twins),
        "naked": None,
        "without_extra_words": None,
    }
    if condition_of(model).has_subtasks:
        naked = naked_twins(model, twins)
        roles = twins.blocked.format.roles
        prompt = roles[: roles.index("candidate")]
        extra = [role for role in prompt if role not in naked.blocked.format.roles]
        first_layer = [Site("pattern", 0, role) for role in _AFTER_THE_DIGIT]
        found["naked"] = _carried(model, naked)
        found["without_extra_words"] = _mean(
            knocked_out(model, twins, [first_layer], extra)[1], twins
        )
    return found
