"""`Task`: what the three singles and a user's own tasks have in common."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Bool

from sudoku_interp.errors import InputError
from sudoku_interp.sudoku.geometry import HOUSES, N_CELLS, SIZE, Grids
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.tasks.batch import Problem, Problems
from sudoku_interp.tasks.formats import GOAL, LINE, N_LINES, TASKS, Format, Slot
from sudoku_interp.tasks.vocabulary import MAX_TEXT, WORDS


class Task:
    """A yes-or-no question about a digit, asked of five cells in turn.

    A subclass names its `question` word and defines `line_answers`. Its text is then `<SOS> digit
    3 QUESTION`, five lines such as `row 1 column 2 no`, and `<EOS>`. Any word in it that the
    vocabulary lacks is added to the models that train on it.
    """

    #: The registered name.
    name = ""
    #: The word that comes before the lines.
    question = "can_contain"
    #: Whether the prompt gives the task's name, a goal cell and a house. The model then lists the
    #: house's other cells itself, and ends with `solution yes` or `solution no`.
    has_goal = False

    def line_answers(self, problems: Problems) -> Bool[np.ndarray, "n cell"]:
        """Return the yes or no for each of `problems.cells`."""
        raise NotImplementedError

    def answers(self, problems: Problems) -> Bool[np.ndarray, "n"]:
        """Return each problem's final answer. Without a goal, it must be that of the last line."""
        return problems.line_answers[:, -1]

    def draw(self, grids: Grids, rng: np.random.Generator) -> Problems:
        """Return one problem for each grid, in order. By default all else is drawn uniformly."""
        n, form = len(grids), Format(self.name)
        digits, cells = rng.integers(1, SIZE + 1, n), rng.random((n, N_CELLS)).argsort(axis=1)
        if self.has_goal:
            return Problems.about_goals(
                form, grids, digits, cells[:, 0], rng.integers(len(HOUSES), size=n)
            )
        return Problems(form, grids, digits, cells[:, :N_LINES], np.full(n, -1), np.full(n, -1))

    def slots(self, form: Format) -> tuple[Slot, ...]:
        """Return each token's role, with its word where that is the same in every problem."""
        slots: list[Slot] = [
            ("sos", "<SOS>"),
            *((f"pad{i + 1}", "<PAD>") for i in range(form.pads)),
        ]
        slots += [("task", self.name), *GOAL] if self.has_goal else []
        slots += [("digit_word", "digit"), ("candidate", None)]
        slots += [("question", self.question)] if form.lines else []
        slots += [(f"gap{i + 1}", "<PAD>") for i in range(form.gap)]
        slots += [(f"line{i + 1}.{role}", word) for i in range(form.lines) for role, word in LINE]
        slots += [("solution_word", "solution"), ("solution", None)] if self.has_goal else []
        return (*slots, ("eos", "<EOS>"))

    def shapes(self, form: Format) -> list[Format]:
        """Return the formats in which a reply to a prompt in `form` counts as well formed."""
        return [form]

    def problem(self, problems: Problems, index: int) -> Problem:
        """Return one problem of a batch."""
        return _Drawn(Grid(problems.grids[index]), int(problems.digits[index]), problems[[index]])

    @property
    def new_words(self) -> tuple[str, ...]:
        """The words of this task that the built-in vocabulary lacks."""
        words = (word for _, word in self.slots(Format(self.name)) if word)
        return tuple(word for word in dict.fromkeys(words) if word not in WORDS)

    @classmethod
    def _register(cls, name: str) -> type[Self]:
        task = cls()
        task.name = name
        if cls.line_answers is Task.line_answers:
            raise InputError(f"the task {name!r} must define line_answers.")
        if len(task.slots(Format(name))) > MAX_TEXT:
            raise InputError(f"the task {name!r} has a text of more than {MAX_TEXT} words.")
        if spaced := [word for word in task.new_words if word.split() != [word]]:
            raise InputError(f"a word cannot hold a space, but the task {name!r} has {spaced}.")
        TASKS.add(name, task)
        cls.name = name
        return cls


@dataclass(frozen=True, eq=False, repr=False)
class _Drawn(Problem):
    """One problem of a task that has no class of its own."""

    grid: Grid
    digit: int
    source: Problems

    def _as_batch(self) -> Problems:
        return self.source

    def rotate(self, by: int = 1) -> Self:
        return self.source.rotate(by)[0]  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"<{self.text}>"
