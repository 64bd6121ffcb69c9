"""Accuracy by greedy generation."""

import numpy as np
from jaxtyping import Bool

from sudoku_interp.model.generation import generate, writes_correctly
from sudoku_interp.model.network import Network
from sudoku_interp.sudoku.geometry import DIGITS
from sudoku_interp.sudoku.puzzles import Puzzles, puzzle_ids
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.conditions import HIDDEN_SETS
from sudoku_interp.tasks.replies import mark

Score = dict[str, float]
Scores = dict[str, Score]
Marks = Bool[np.ndarray, "n"]


def mark_model(model: Network, problems: Problems) -> tuple[Marks, Marks]:
    """Return which final answers and which whole sequences the model gets right."""
    return mark(problems, generate(model, problems, mostly_right=True), model.cfg.new_words)


def whole_sequence_accuracy(model: Network, problems: Problems) -> float:
    """Return the share of replies that are wholly right, without writing out the wrong ones."""
    return float(writes_correctly(model, problems).mean())


def summarise(final: Marks, whole: Marks) -> Score:
    return {
        "n": len(final),
        "final_answer": float(final.mean()),
        "whole_sequence": float(whole.mean()),
    }


def _effective_size(marks: Marks, puzzles: Puzzles) -> float:
    """Return how many independent problems would be as sure. Those of one puzzle may go alike."""
    variance = np.square(np.bincount(puzzles, marks - marks.mean())).sum() / len(marks) ** 2
    fewest = len(np.unique(puzzles))
    if not marks.var():
        return fewest
    return float(np.clip(marks.var() / max(variance, 1e-30), fewest, len(marks)))


def score_sets(model: Network, sets: dict[str, Problems]) -> Scores:
    """Accuracy on each set, and on its parts: "within/yes", "held_out/digit 4" and so on."""
    scores: Scores = {}
    for name, problems in sets.items():
        marks, puzzles = mark_model(model, problems), puzzle_ids(problems.grids)
        parts = {name: np.ones(len(problems), dtype=bool)}
        if name in HIDDEN_SETS:
            parts |= {f"{name}/yes": problems.answers, f"{name}/no": ~problems.answers}
        if name != "full_house":
            parts |= {f"{name}/digit {digit}": problems.digits == digit for digit in DIGITS}
        for key, at in parts.items():
            if at.any():
                size = min(_effective_size(each[at], puzzles[at]) for each in marks)
                scores[key] = summarise(*(each[at] for each in marks)) | {
                    "effective_n": round(size)
                }
    return scores
