"""Accuracy within and out of distribution."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from sudoku_interp.interp.result import Result
from sudoku_interp.interp.statistics import proportion_interval
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.scoring import Scores, generated_sets, puzzle_sets, score_sets
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.tasks.conditions import Condition
from sudoku_interp.tasks.splits import Split

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UNTRAINED = Condition("untrained", Split(), naked_lines=5)


def condition_of(model: HookedSudokuTransformer) -> Condition:
    """The model's own condition. One with no training record has nothing held out."""
    return model.provenance.condition if model.provenance else _UNTRAINED


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    #: "within" and "held_out" are Hidden Singles. Parts of a set are named like "held_out/digit 4".
    scores: Scores
    #: What the model's condition holds out, in words.
    held_out: str

    def to_frame(self) -> pd.DataFrame:
        """A row for each set and part, with a 95% interval on whole-sequence accuracy."""
        rows = []
        for key, score in self.scores.items():
            name, _, part = key.partition("/")
            bounds = proportion_interval(score["whole_sequence"], score["n"])
            rows.append(
                {
                    "set": name,
                    "part": part or "all",
                    **score,
                    "low": bounds["low"],
                    "high": bounds["high"],
                }
            )
        return pd.DataFrame(rows)

    def plot(self) -> Figure:
        from sudoku_interp.views.accuracy import plot_evaluation

        return plot_evaluation(self)


def evaluate(
    model: HookedSudokuTransformer,
    puzzles: Sequence[Grid] | None = None,
    *,
    n: int = 2000,
    sample_seed: int = 0,
    strict: bool = False,
) -> Evaluation:
    """Greedy accuracy on the model's own split, on `n` fresh problems a set.

    With `puzzles`, the problems are those that the grids hold: up to `n // 2` of each answer.
    With `strict`, the Hidden Singles are strict pairs, which no known shortcut answers.
    """
    condition = condition_of(model)
    if puzzles is None:
        sets = generated_sets(condition, n, sample_seed, strict=strict)
    else:
        sets = puzzle_sets(condition, puzzles, n, sample_seed, strict=strict)
    return Evaluation(score_sets(model, sets), str(condition.split))
