"""Try a few edits, and keep the best that leaves the trained tasks as they were."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sudoku_interp.errors import InputError, check_int
from sudoku_interp.interp.evaluation import condition_of
from sudoku_interp.interp.mending.aim import aim_head, heads_to_aim
from sudoku_interp.interp.mending.design import Design
from sudoku_interp.interp.mending.refit import Refitter
from sudoku_interp.model.generation import writes_correctly
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.scoring import HELD_OUT, WITHIN, generated_sets, scoring_ids

#: What an edit may cost each trained task, on the problems that choose it. For Hidden Singles that
#: is under one point, because the best of several edits does a little worse on fresh problems.
MOST_LOSS = {"full_house": 0.025, "naked_single": 0.025, WITHIN: 0.007}
#: From the boldest edit to the most careful.
_CARES = (25.0, 60.0, 150.0, 600.0)
#: An aimed head gets these shares of the attention that it gives the digit in a Naked Single.
_AIMS = (0.5, 1.0)
_MOST_PUZZLES = 2048


def why_not_repair(model: HookedSudokuTransformer) -> str | None:
    condition = condition_of(model)
    if condition.split.kind != "digits":
        return f"a repair is for held-out digits, and this model holds out {condition.split}"
    if not condition.has_subtasks:
        return "this model was never trained on Naked Singles"
    if not condition.stepwise:
        return "a direct answer has no lines to mend"
    return "an edit of the weights cannot honour hooks" if model.is_hooked() else None


@dataclass(frozen=True)
class _Trial:
    model: HookedSudokuTransformer
    edits: list[str]
    held_out: float


class _Search:
    def __init__(
        self, model: HookedSudokuTransformer, layers: list[int], n: int, seed: int
    ) -> None:
        self.model, self.layers = model._copy(), layers
        sets = generated_sets(condition_of(model), 4 * n, seed, pool="validation")
        sizes = {WITHIN: 4 * n, HELD_OUT: 2 * n}
        self.sets = {name: problems[: sizes.get(name, n)] for name, problems in sets.items()}
        self.before = {name: self.accuracy(self.model, name) for name in self.sets}
        self.design = Design(self.model, n, np.random.default_rng((seed, 13)))
        self.refitter = Refitter(self.model, self.design)

    def accuracy(self, model: HookedSudokuTransformer, name: str) -> float:
        some = self.sets[name]
        return float(writes_correctly(model, some, scoring_ids(model, len(some))).mean())

    def trial(self, start: HookedSudokuTransformer, heads: list[int], care: float) -> _Trial | None:
        """None if the edit costs a trained task too much."""
        model = start._copy()
        count = self.refitter.apply(model, self.layers, care)
        for name, most in MOST_LOSS.items():
            if self.before[name] - self.accuracy(model, name) > most:
                return None
        edits = [f"aimed L0H{head} at the candidate" for head in heads]
        edits.append(f"refitted {count} matrices to the Naked Single's read-outs")
        return _Trial(model, edits, self.accuracy(model, HELD_OUT))

    def best(self) -> _Trial | None:
        """For each strength of aim, the boldest safe edit; and of those the best."""
        heads = heads_to_aim(self.model, self.design) if 0 in self.layers else []
        found = []
        for strength in _AIMS if heads else ():
            start = self.model._copy()
            for head, share in heads:
                aim_head(start, self.design, head, strength * share)
            found.append(self.boldest(start, [head for head, _ in heads]))
            if found[-1] is None:
                break
        if not any(found):
            found.append(self.boldest(self.model, []))
        useful = [trial for trial in found if trial and trial.held_out > self.before[HELD_OUT]]
        return max(useful, key=lambda trial: trial.held_out, default=None)

    def boldest(self, start: HookedSudokuTransformer, heads: list[int]) -> _Trial | None:
        return next(filter(None, (self.trial(start, heads, care) for care in _CARES)), None)


def best_edit(
    model: HookedSudokuTransformer, layers: Sequence[int], n: int, seed: int
) -> HookedSudokuTransformer | None:
    best, source = _Search(model, list(layers), n, seed).best(), model.provenance
    if best is None or source is None:
        return None
    best.model.provenance = replace(source, scores={}, edits=[*source.edits, *best.edits])
    return best.model


def repair(
    model: HookedSudokuTransformer,
    *,
    layers: Sequence[int] | None = None,
    n: int = 256,
    sample_seed: int = 0,
) -> HookedSudokuTransformer:
    """An edited copy, whose Hidden Singles on held-out digits take the Naked Single's route.

    The edit is fitted to the model's own activations on `n` validation puzzles, in `layers` or else
    all. `provenance.edits` says what changed. If no edit is safe, it warns and makes none.
    """
    model.require_eval("a repair")
    if reason := why_not_repair(model):
        raise InputError(f"{reason}.")
    n, last = check_int("n", n, 8, _MOST_PUZZLES), model.cfg.n_layers - 1
    chosen = [
        check_int("layer", x, 0, last) for x in (range(last + 1) if layers is None else layers)
    ]
    if not chosen:
        raise InputError("layers is empty, so nothing would be edited.")
    edited = best_edit(model, chosen, n, check_int("the sample seed", sample_seed, 0))
    if edited is None:
        warnings.warn(
            "no edit gained on held-out digits without a loss elsewhere; the copy is unedited.",
            stacklevel=2,
        )
    return model._copy() if edited is None else edited
