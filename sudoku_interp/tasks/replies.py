"""Reading and marking what a model wrote."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.sudoku.geometry import DIGITS, N_CELLS
from sudoku_interp.tasks.batch import Problem, Problems
from sudoku_interp.tasks.formats import Format
from sudoku_interp.tasks.vocabulary import EOS, NO, NUMERAL, YES, to_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Texts = Int[np.ndarray, "n max_text"]


def final_answers(
    form: Format, texts: Texts, new_words: Sequence[str] = ()
) -> Int[np.ndarray, "n"]:
    """Return 1 for yes, 0 for no, and -1 for a reply that lacks the words and shape of its task."""
    answers = np.full(len(texts), -1)
    for shape in form.rules.shapes(form):
        text, template = texts[:, : len(shape)], shape.template(new_words)
        numerals = [role.endswith((".row", ".readout")) for role in shape.roles]
        verdicts = text[:, shape.verdicts]
        fits = ((text == template) | (template < 0)).all(axis=1)
        fits &= np.isin(verdicts, (YES, NO)).all(axis=1)
        fits &= np.isin(text[:, numerals] - NUMERAL, DIGITS).all(axis=1)
        answers[fits] = verdicts[fits, -1] == YES
    return answers


def mark(
    problems: Problems, texts: Texts, new_words: Sequence[str] = ()
) -> tuple[Bool[np.ndarray, "n"], Bool[np.ndarray, "n"]]:
    """Whether each reply has the right final answer, and whether it is right in every token."""
    whole = (texts[:, : len(problems.format)] == problems.tokens_for(new_words)[:, N_CELLS:]).all(
        axis=1
    )
    return final_answers(problems.format, texts, new_words) == problems.answers, whole


@dataclass(frozen=True)
class Reply:
    """A model's greedy completion of a problem, prompt included.

    `tokens` holds the grid and then the words of `text`, as a CPU tensor of shape [1, pos] that is
    ready for `run_with_cache`.
    """

    problem: Problem
    text: str
    #: The last yes or no, or None if the reply is malformed.
    answer: bool | None
    tokens: Any = field(default=None, repr=False, compare=False)

    @classmethod
    def from_ids(
        cls,
        problem: Problem,
        ids: Int[np.ndarray, "max_text"],
        new_words: Sequence[str] = (),
        as_tensor: Callable[[np.ndarray], Any] = np.asarray,
    ) -> Reply:
        form = problem.batch.format
        answer = final_answers(form, ids[None], new_words)[0]
        ends = np.flatnonzero(ids == EOS)
        unended = len(ids) if form.rules.has_goal else len(form)
        ids = ids[: ends[0] + 1 if len(ends) else unended]
        tokens = as_tensor(np.concatenate([problem.batch.grids, ids[None]], axis=1, dtype=np.int64))
        text = " ".join(to_words(ids, new_words))
        return cls(problem, text, None if answer < 0 else bool(answer), tokens)

    @property
    def correct(self) -> bool:
        """Whether every token equals the solver's."""
        return self.text == self.problem.text

    def __str__(self) -> str:
        return self.text

    def plot(self, *, ax: Axes | None = None) -> Figure:
        return self.problem.plot(self.text, ax=ax)

    def _repr_html_(self) -> str:
        from sudoku_interp.plotting.style import figure_html

        return figure_html(self.plot(), self.text)
