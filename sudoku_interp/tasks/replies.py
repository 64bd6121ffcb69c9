"""Reading and marking what a model wrote."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import DIRECT_HIDDEN_SINGLE, Format
from sudoku_interp.tasks.vocabulary import EOS, NO, NUMERAL, YES, to_words, word_id

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from sudoku_interp.tasks.problems import Problem

Texts = Int[np.ndarray, "n max_text"]


def final_answers(form: Format, texts: Texts) -> Int[np.ndarray, "n"]:
    """1 for yes, 0 for no, and -1 for a reply that lacks the words and shape of its task."""
    answers = np.full(len(texts), -1)
    shapes = [form]
    if form.task == "hidden_single":
        shapes = [Format(form.task), DIRECT_HIDDEN_SINGLE]
    for shape in shapes:
        text = texts[:, : len(shape)]
        template = np.array([word_id(word) if word else -1 for _, word in shape.slots])
        numerals = [role.endswith((".row", ".readout")) for role in shape.roles]
        verdicts = text[:, shape.verdicts]
        fits = ((text == template) | (template < 0)).all(axis=1)
        fits &= np.isin(verdicts, (YES, NO)).all(axis=1)
        fits &= (text[:, numerals] > NUMERAL).all(axis=1)
        answers[fits] = verdicts[fits, -1] == YES
    return answers


def mark(problems: Problems, texts: Texts) -> tuple[Bool[np.ndarray, "n"], Bool[np.ndarray, "n"]]:
    """Whether each reply has the right final answer, and whether it is right in every token."""
    whole = (texts[:, : len(problems.format)] == problems.text).all(axis=1)
    return final_answers(problems.format, texts) == problems.answers, whole


@dataclass(frozen=True)
class Reply:
    """A model's greedy completion of a problem, prompt included."""

    problem: Problem
    text: str
    #: The last yes or no, or None if the reply is malformed.
    answer: bool | None

    @classmethod
    def from_ids(cls, problem: Problem, ids: Int[np.ndarray, "max_text"]) -> Reply:
        form = problem.batch.format
        answer = final_answers(form, ids[None])[0]
        ends = np.flatnonzero(ids == EOS)
        unended = len(form) if form.task == "naked_single" else len(ids)
        text = " ".join(to_words(ids[: ends[0] + 1 if len(ends) else unended]))
        return cls(problem, text, None if answer < 0 else bool(answer))

    @property
    def correct(self) -> bool:
        """Whether every token equals the solver's."""
        return self.text == self.problem.text

    def __str__(self) -> str:
        return self.text

    def plot(self) -> Figure:
        from sudoku_interp.views.board import plot_problem

        return plot_problem(self.problem, self.text)

    def _repr_html_(self) -> str:
        from sudoku_interp.views.style import figure_html

        return figure_html(self.plot(), self.text)
