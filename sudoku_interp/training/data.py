"""A run's training sets, and the batch for each update."""

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.sudoku.sampling import random_grids
from sudoku_interp.tasks import generate
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.conditions import Condition
from sudoku_interp.tasks.formats import DIRECT_HIDDEN_SINGLE, HIDDEN_SINGLE, naked_single_format
from sudoku_interp.training.recipes import Recipe
from sudoku_interp.training.settings import Settings


def training_sets(condition: Condition, recipe: Recipe, seed: int) -> dict[str, Problems]:
    sets = _singles(condition, recipe, seed)
    for number, task in enumerate(condition.extra_tasks):
        rng, grids = np.random.default_rng((seed, 3, number)), sets["hidden_single"].grids
        if not recipe.shared_grids:
            grids = random_grids(recipe.subtask_problems, rng, "train", clumping=recipe.clumping)
        sets[task] = generate.problems_on(task, grids, rng)
    return sets


def _singles(condition: Condition, recipe: Recipe, seed: int) -> dict[str, Problems]:
    rng = np.random.default_rng((seed, 0))
    # The paper gives HS Only the subtasks' share of the data, but not its first two models.
    alone = not condition.has_subtasks and condition.split.kind != "all"
    hidden = generate.hidden_singles(
        recipe.hidden_singles_alone if alone else recipe.hidden_singles,
        condition.split.trained,
        seed=rng,
        pool="train",
        steps=condition.stepwise,
        clumping=recipe.clumping,
        strict=condition.strict,
    )
    if not condition.has_subtasks:
        return {"hidden_single": hidden}
    lines, layout, wrong = (
        condition.naked_lines,
        condition.naked_layout,
        condition.wrong_digit_share,
    )
    if recipe.shared_grids:
        full = generate.full_houses_on(hidden.grids, rng, wrong)
        grids = hidden.grids
    else:
        n = recipe.subtask_problems
        full = generate.full_houses(
            n, seed=rng, pool="train", wrong_digit_share=wrong, clumping=recipe.clumping
        )
        grids = random_grids(n, rng, "train", clumping=recipe.clumping)
    naked = generate.naked_singles_on(grids, rng, lines, layout, recipe.empty_cell_odds)
    return {"hidden_single": hidden, "full_house": full, "naked_single": naked}


class TaskData:
    """One task's problems on the device. A batch depends only on the seed and the update."""

    def __init__(self, problems: Problems, settings: Settings, device: torch.device) -> None:
        form, recipe, seed = problems.format, settings.recipe, settings.seed_of_data
        written = form.written(settings.config().question_supplied)
        if recipe.loss_on_supplied:
            start = "candidate" if form.rules.has_goal else "line1.answer"
            written = np.arange(len(form)) >= form.position(start)
        self.grids = torch.as_tensor(problems.grids, device=device)
        condition = settings.condition
        text = problems.tokens_for(condition.new_words)[:, N_CELLS:]
        self.text = torch.as_tensor(text.astype(np.int16), device=device)
        #: A curriculum leaves the Hidden Single out at first, and a condition may move a Naked one.
        self.is_main = form in (HIDDEN_SINGLE, DIRECT_HIDDEN_SINGLE)
        is_naked = form == naked_single_format(condition.naked_lines, condition.naked_layout)
        self.most_shift = condition.naked_shift if is_naked else 0
        #: The positions whose next token is trained, and the weight of each.
        self.read = torch.as_tensor(np.flatnonzero(written) - 1, device=device)
        weights = np.where(form.verdicts, recipe.answer_weight, 1)[written]
        self.weights = torch.as_tensor(weights / weights.sum(), dtype=torch.float32, device=device)
        self.batch_size, self.seed = min(recipe.batch_size, len(problems)), seed
        self._epoch, self._order = -1, self.read

    def batch(self, update: int) -> tuple[Int[Tensor, "batch 36"], Int[Tensor, "batch text"]]:
        epoch, index = divmod(update, len(self.grids) // self.batch_size)
        if epoch != self._epoch:
            order = np.random.default_rng((self.seed, 1, epoch)).permutation(len(self.grids))
            self._epoch, self._order = epoch, torch.as_tensor(order, device=self.grids.device)
        rows = self._order[index * self.batch_size : (index + 1) * self.batch_size]
        return self.grids[rows].long(), self.text[rows].long()
