"""Try a few edits, and keep the best that leaves the trained tasks as they were."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sudoku_interp.errors import InputError, check_int
from sudoku_interp.interp.evaluation import condition_of
from sudoku_interp.interp.mending.aim import aim_heads
from sudoku_interp.interp.mending.design import Design
from sudoku_interp.interp.mending.refit import Refitter
from sudoku_interp.model.generation import writes_correctly
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.scoring import HELD_OUT, WITHIN, generated_sets, scoring_ids

#: What an edit may cost any trained task, on the problems that choose it. It lies under one point
#: because the best of several edits does a little worse on fresh problems.
MOST_LOSS = 0.006
#: From the boldest edit to the most careful. The search starts at the second.
_CARES = (10.0, 30.0, 100.0, 300.0, 1000.0)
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
    loss: float

    @property
    def is_safe(self) -> bool:
        return self.loss <= MOST_LOSS


class _Search:
    def __init__(
        self, model: HookedSudokuTransformer, layers: list[int], n: int, seed: int
    ) -> None:
        self.layers, self.start = layers, model._copy()
        sets = generated_sets(condition_of(model), 4 * n, seed, pool="validation")
        sizes = {WITHIN: 4 * n, HELD_OUT: 2 * n}
        self.sets = {name: problems[: sizes.get(name, n)] for name, problems in sets.items()}
        self.before = self.accuracy(self.start)
        design = Design(self.start, n, np.random.default_rng((seed, 13)))
        self.refitter = Refitter(self.start, design)
        self.aimed = aim_heads(self.start, design) if 0 in layers else []

    def accuracy(self, model: HookedSudokuTransformer) -> dict[str, float]:
        return {
            name: float(writes_correctly(model, some, scoring_ids(model, len(some))).mean())
            for name, some in self.sets.items()
        }

    def trial(self, prompt: bool, care: float) -> _Trial:
        model = self.start._copy()
        matrices = self.refitter.apply(model, self.layers, prompt, care)
        tokens = "candidate, question and read-outs" if prompt else "read-outs"
        edits = [f"aimed L0H{head} at the candidate" for head in self.aimed]
        edits.append(f"refitted {len(matrices)} matrices to the Naked Single's {tokens}")
        after = self.accuracy(model)
        loss = max(self.before[name] - after[name] for name in after if name != HELD_OUT)
        return _Trial(model, edits, after[HELD_OUT], loss)

    def best(self) -> _Trial | None:
        tried = {prompt: self.trial(prompt, _CARES[1]) for prompt in (False, True)}
        # A point lost within distribution costs about four held out to win back.
        prompt = max(tried, key=lambda key: tried[key].held_out - 4 * tried[key].loss)
        trials = [tried[not prompt], tried[prompt]]
        if trials[-1].is_safe:
            trials.append(self.trial(prompt, _CARES[0]))
        else:
            for care in _CARES[2:]:
                trials.append(self.trial(prompt, care))
                if trials[-1].is_safe:
                    break
        useful = [t for t in trials if t.is_safe and t.held_out > self.before[HELD_OUT]]
        return max(useful, key=lambda trial: trial.held_out, default=None)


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
