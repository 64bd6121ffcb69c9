"""Try a few edits, and keep the best that leaves the trained tasks as they were."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from sudoku_interp.errors import InputError, check_int, listed
from sudoku_interp.extras.editing.first_layer_keys import aim_head, heads_to_aim
from sudoku_interp.extras.editing.fitting_problems import FittingProblems
from sudoku_interp.extras.editing.refit import Refitter, Weights
from sudoku_interp.model.block import unrotated
from sudoku_interp.model.fast_paths import what_is_changed
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model, measuring
from sudoku_interp.model.memory import most_under_own_budget
from sudoku_interp.model.record import condition_of
from sudoku_interp.model.scoring import whole_sequence_accuracy
from sudoku_interp.tasks.conditions import USUAL_HELD_OUT, USUAL_WITHIN
from sudoku_interp.tasks.scored_sets import usual_sets

#: What an edit may cost each trained task, on the problems that choose it. For Hidden Singles that
#: is under one point, because the best of several edits does a little worse on fresh problems.
_MOST_LOSS, _MOST_SUBTASK_LOSS = {USUAL_WITHIN: 0.007}, 0.025
#: From the boldest edit to the most careful.
_CARES, _DRAFT_CARE = (20.0, 50.0, 150.0, 600.0), 10.0
#: An aimed head gets this share of the attention that it gives the digit in a Naked Single.
_AIM = 0.5
USUAL_PUZZLES, _MOST_PUZZLES = 256, 2048


def why_not_repair(model: HookedSudokuTransformer, n: int) -> str | None:
    condition = condition_of(model)
    if condition.split.kind != "digits":
        return f"a repair is for held-out digits, and this model holds out {condition.split}"
    if not condition.has_subtasks:
        return "this model was never trained on Naked Singles"
    if model.rotary_positions(torch.zeros(1, 1)) is not unrotated:
        return "an edit of the weights does not allow for positions that rotate queries and keys"
    if not condition.stepwise:
        return "a direct answer has no lines to edit"
    # The fit holds ten matrices' targets for some three rows a puzzle, beside one pass over them.
    if n > (most := most_under_own_budget(model, cost=2)):
        return f"an edit is fitted on all {n} puzzles at once, and the memory budget holds {most}"
    changed = what_is_changed(model)
    return changed and f"an edit of the weights cannot honour hooks or changed code, and {changed}"


@dataclass(frozen=True)
class _Plan:
    #: The model once these first-layer heads are aimed.
    start: HookedSudokuTransformer
    heads: list[int]
    prompt: bool = False


@dataclass(frozen=True)
class _Trial:
    plan: _Plan
    model: HookedSudokuTransformer
    edits: list[str]
    held_out: float


class _Search:
    def __init__(
        self, model: HookedSudokuTransformer, layers: list[int], n: int, seed: int
    ) -> None:
        self.model = model._copy()
        self.layers = layers
        sets = usual_sets(condition_of(model), 4 * n, seed, pool="validation")
        sizes = {USUAL_WITHIN: 4 * n, USUAL_HELD_OUT: 2 * n}
        self.sets = {name: problems[: sizes.get(name, n)] for name, problems in sets.items()}
        self.before = {name: self.accuracy(self.model, name) for name in self.sets}
        self.fitting = FittingProblems(self.model, n, np.random.default_rng((seed, 13)))
        self.refitter = Refitter(self.model, self.fitting)

    def accuracy(self, model: HookedSudokuTransformer, name: str) -> float:
        return whole_sequence_accuracy(model, self.sets[name])

    def fit(self, plan: _Plan, care: float, emphasis: Weights | float = 1.0) -> _Trial:
        model = plan.start._copy()
        count = self.refitter.apply(model, self.layers, care, plan.prompt, emphasis)
        edits = [f"aimed L0H{head} at the candidate" for head in plan.heads]
        places = "prompt and read-outs" if plan.prompt else "read-outs"
        edits.append(f"refitted {count} matrices to the Naked Single's {places}")
        return _Trial(plan, model, edits, self.accuracy(model, USUAL_HELD_OUT))

    def is_safe(self, trial: _Trial) -> bool:
        return all(
            self.before[name] - self.accuracy(trial.model, name)
            <= _MOST_LOSS.get(name, _MOST_SUBTASK_LOSS)
            for name in sorted(
                self.sets.keys() - {USUAL_HELD_OUT}, key=lambda name: (name == USUAL_WITHIN, name)
            )
        )

    def drafts(self) -> list[_Trial]:
        """Best first: a fit without aiming, one with, and the better of them with the prompt."""
        plans = [_Plan(self.model, [])]
        if heads := heads_to_aim(self.model, self.fitting) if 0 in self.layers else []:
            plans.append(_Plan(self.model._copy(), [head for head, _ in heads]))
            for head, share in heads:
                aim_head(plans[-1].start, self.fitting, head, _AIM * share)
        drafts = [self.fit(plan, _DRAFT_CARE) for plan in plans]
        if min(self.layers) < self.refitter.last:
            better = max(drafts, key=lambda draft: draft.held_out)
            drafts.append(self.fit(replace(better.plan, prompt=True), _DRAFT_CARE))
        return sorted(drafts, key=lambda draft: -draft.held_out)

    def best(self) -> _Trial | None:
        """The boldest safe second fit, of the best draft that has one."""
        for draft in self.drafts():
            emphasis = self.refitter.emphasis(draft.model)
            for care in _CARES:
                trial = self.fit(draft.plan, care, emphasis)
                if trial.held_out <= self.before[USUAL_HELD_OUT]:
                    break
                if self.is_safe(trial):
                    return trial
        return None


def best_edit(
    model: HookedSudokuTransformer, layers: Sequence[int], n: int, seed: int
) -> tuple[HookedSudokuTransformer, list[str]] | None:
    """Return the edited copy, and what this edit did to it."""
    with measuring(model):
        best = _Search(model, list(layers), n, seed).best()
        source = model._current_provenance()
    if best is None or source is None:
        return None
    best.model.provenance = replace(source, scores={}, edits=[*source.edits, *best.edits])
    return best.model, best.edits


def repair(
    model: HookedSudokuTransformer,
    *,
    layers: Sequence[int] | None = None,
    n: int = USUAL_PUZZLES,
    sample_seed: int = 0,
) -> HookedSudokuTransformer:
    """Return an edited copy, whose Hidden Singles on held-out digits take the Naked Single's route.

    The edit is fitted to the model's own activations on `n` validation puzzles, in `layers` or else
    all. `provenance.edits` says what changed. If no edit is safe, it raises `InputError`.

    The model must hold out digits and know Naked Singles, and must not have rotary positions. No
    answer is a target, and no gradient passes through the network. The solver supplies only the
    texts and the scores. All `n` puzzles are held at once, so they must fit any memory budget that
    you have set. The edit has three steps:

    1. A first-layer head that reads the digit in Naked Singles alone has its keys refitted, by
       logistic regression on its attention, so that it reads held-out digits in Hidden Singles too.
    2. From the first layer up, `W_Q`, `W_O`, `W_in` and `W_out` each get a least-squares change. At
       held-out read-outs the target is the activation in the Naked Single, plus the mean by which
       the two tasks differ for trained digits. In the last layer, a held-out problem's other tokens
       aim at those of its rotation to a trained digit. All else aims to stay as it was.
    3. Drafts with and without the first step, and with the candidate and question tokens moved too,
       are scored on validation puzzles. The best is fitted again, with more weight where its
       answers near or cross the unedited model's. The boldest fit is kept that costs Hidden Singles
       at most 0.7 points, and each subtask at most 2.5.

    The edit refits many matrices, so its success is no evidence that the fault is small.
    """
    check_model(model)
    model.require_eval("a repair")
    n = check_int("n", n, 8, _MOST_PUZZLES)
    last = model.cfg.n_layers - 1
    if reason := why_not_repair(model, n):
        raise InputError(f"{reason}.")
    chosen = [
        check_int("layer", x, 0, last)
        for x in (range(last + 1) if layers is None else listed(layers))
    ]
    if not chosen:
        raise InputError("layers is empty, so nothing would be edited.")
    found = best_edit(model, chosen, n, check_int("the sample seed", sample_seed, 0))
    if found is None:
        raise InputError(
            "no edit was found that gains on held-out digits without a loss elsewhere."
        )
    return found[0]
