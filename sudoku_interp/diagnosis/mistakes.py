"""Where in a reply the first wrong token falls."""

from collections import Counter

import numpy as np
from jaxtyping import Int

from sudoku_interp.diagnosis.records import Mistakes
from sudoku_interp.engine.reuse import once
from sudoku_interp.model.generation import generate
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.pairs import Pairs

#: The paper's failure, and the one that twins measure.
EMPTY_CELL = "the yes or no for an empty cell"


def first_wrong_tokens(
    model: HookedSudokuTransformer, problems: Problems
) -> tuple[Int[np.ndarray, "n"], Int[np.ndarray, "n"]]:
    """Return where each greedy reply first goes wrong, or -1, and the token that it has there."""

    def work() -> tuple[np.ndarray, np.ndarray]:
        replies = generate(model, problems)[:, : len(problems.format)]
        wrong = replies != problems.tokens_for(model.cfg.new_words)[:, N_CELLS:]
        first = np.where(wrong.any(axis=1), wrong.argmax(axis=1), -1)
        return first, replies[np.arange(len(first)), first]

    return once(model, Pairs(problems, problems), "first wrong tokens", work)


def first_mistakes(model: HookedSudokuTransformer, problems: Problems) -> Mistakes:
    """Return how many greedy replies first go wrong at each kind of token, commonest first."""
    places, roles = first_wrong_tokens(model, problems)[0], problems.format.roles
    firsts = [(i, roles[places[i]]) for i in np.flatnonzero(places >= 0)]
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
    return {"solution": "the final answer", "question": "the question word"}.get(
        part, "a fixed word"
    )
