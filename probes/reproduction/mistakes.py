"""Where a model's replies on held-out problems go wrong."""

import sudoku_interp as si


def measure(model: si.HookedSudokuTransformer, n: int = 2000) -> dict[str, int]:
    """Counts of wrong replies: all, those wrong only about empty cells, and self-consistent ones.

    A wrong last line that follows from a wrong step is not a mistake of its own.
    """
    assert model.provenance is not None
    problems = si.hidden_singles(n, model.provenance.condition.split.held_out)
    answers = problems.format.line_positions("answer")
    last = problems.format.position("solution")
    counts = {"problems": n, "wrong": 0, "only_empty_cells": 0, "last_line_agrees": 0}
    for reply, empty in zip(model.solve(problems), problems.empty, strict=True):
        if reply.correct:
            continue
        counts["wrong"] += 1
        words, truth = reply.text.split(), reply.problem.text.split()
        if reply.answer is not None and len(words) == len(truth):
            differing = {at for at, word in enumerate(words) if word != truth[at]} - {last}
            counts["only_empty_cells"] += bool(differing) and differing <= set(answers[empty])
            counts["last_line_agrees"] += reply.answer == all(words[at] == "no" for at in answers)
    return counts
