"""Where in a reply the first wrong token falls."""

from collections import Counter

import numpy as np

from sudoku_interp.diagnosis.records import Mistakes
from sudoku_interp.model.generation import generate_answers_first
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems

#: The paper's failure, and the one that twins measure.
EMPTY_CELL = "the yes or no for an empty cell"


def first_mistakes(model: HookedSudokuTransformer, problems: Problems) -> Mistakes:
    """Return how many greedy replies first go wrong at each kind of token, commonest first."""
    roles = problems.format.roles
    wrong = (
        generate_answers_first(model, problems)[:, : len(roles)]
        != problems.tokens_for(model.cfg.new_words)[:, N_CELLS:]
    )
    firsts = [(i, roles[wrong[i].argmax()]) for i in np.flatnonzero(wrong.any(axis=1))]
    kinds = Counter(_kind(role, problems.empty[i]) for i, role in firsts)
    return {
        "n": len(problems),
        "wrong": len(firsts),
        "by_kind": dict(kinds.most_common()),
        "by_role": dict(Counter(role for _, role in firsts).most_common()),
        "mostly_elsewhere": 2 * kinds[EMPTY_CELL] < len(firsts),
    }


def _kind(role: str, empty: np.ndarray) -> str:
    line, _, part = role.rpartition(".")
    if part == "answer":
        is_empty = empty[int(line.removeprefix("line")) - 1]
        return EMPTY_CELL if is_empty else "the yes or no for a filled cell"
    if part in ("row", "readout"):
        return "a line's row or column number"
    return "the final answer" if part == "solution" else "a fixed word"
