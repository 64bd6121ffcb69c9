"""The layout of each kind of text: which role and which word stand at each position."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.errors import InputError, check_choice, check_int
from sudoku_interp.registry import Registry
from sudoku_interp.tasks.vocabulary import word_id

#: An instance of each `Task`, by name.
TASKS: Registry[Any] = Registry("task")
Layout = Literal["unpadded", "padded", "digit-aligned", "spaced"]
#: A Naked Single's pads before its prompt, and between the prompt and its lines. Eight put the
#: digit where a Hidden Single has it, and the lines too unless more follow.
LAYOUTS: dict[Layout, tuple[int, int]] = {
    "unpadded": (0, 0),
    "padded": (8, 0),
    "digit-aligned": (8, 2),
    "spaced": (5, 2),
}
N_LINES = 5

#: A role, and its word where that is the same in every problem.
Slot = tuple[str, str | None]

GOAL: tuple[Slot, ...] = (
    ("goal_word", "goal_cell"),
    ("goal_row_word", "row"),
    ("goal_row", None),
    ("goal_column_word", "column"),
    ("goal_column", None),
    ("house_word", "house_type"),
    ("house", None),
)
# The read-out is the line's column number, since the token after it is the yes or no.
LINE: tuple[Slot, ...] = (
    ("row_word", "row"),
    ("row", None),
    ("column_word", "column"),
    ("readout", None),
    ("answer", None),
)
LINE_ROLES = tuple(role for role, _ in LINE)


@dataclass(frozen=True)
class Format:
    task: str
    lines: int = N_LINES
    pads: int = 0
    #: Pads between the prompt and the lines.
    gap: int = field(default=0, repr=False)

    @property
    def layout(self) -> Layout:
        return next(name for name, pads in LAYOUTS.items() if pads == (self.pads, self.gap))

    @property
    def description(self) -> str:
        """The problems of this format in words, with the arguments that make them."""
        if self.task == "naked_single":
            return f"Naked Singles with lines={self.lines}, layout={self.layout!r}"
        if self.task == "hidden_single":
            return f"Hidden Singles with steps={bool(self.lines)}"
        return "Full Houses" if self.task == "full_house" else f"the task {self.task!r}"

    @property
    def rules(self) -> Any:
        """The `Task` whose texts have this format."""
        return TASKS.find(self.task)

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(self.rules.slots(self))

    def template(self, new_words: Sequence[str]) -> Int[np.ndarray, "text"]:
        """Return the ids of the fixed words, with -1 wherever problems differ."""
        if missing := [word for word in self.rules.new_words if word not in new_words]:
            raise InputError(
                f"this model lacks the words {missing} of the task {self.task!r}. Train one with "
                "that task in its condition's extra_tasks, perhaps with start=model."
            )
        return np.array([word_id(word, new_words) if word else -1 for _, word in self.slots])

    @cached_property
    def roles(self) -> tuple[str, ...]:
        return tuple(role for role, _ in self.slots)

    def __len__(self) -> int:
        return len(self.slots)

    def position(self, role: str) -> int:
        """Where a role stands, counting from `<SOS>`."""
        check_choice("role", role, self.roles)
        return self.roles.index(role)

    def line_positions(self, role: str) -> Int[np.ndarray, "lines"]:
        return np.array([self.position(f"line{i + 1}.{role}") for i in range(self.lines)], int)

    @cached_property
    def verdicts(self) -> Bool[np.ndarray, "text"]:
        """The tokens that are a yes or a no."""
        return np.array([role.endswith(".answer") or role == "solution" for role in self.roles])

    @cached_property
    def varies(self) -> Bool[np.ndarray, "text"]:
        """The tokens that differ between problems, as opposed to the fixed words."""
        return np.array([word is None for _, word in self.slots])

    @cached_property
    def generated(self) -> Bool[np.ndarray, "text"]:
        """The tokens that a model is trained to produce. The others are supplied."""
        if not self.rules.has_goal:
            return self.verdicts | (np.array(self.roles) == "eos")
        return np.arange(len(self)) > self.position("candidate")

    def written(self, question_supplied: bool) -> Bool[np.ndarray, "text"]:
        """Return `generated`, less the question word for a model that is given it."""
        return self.generated & ~(question_supplied & (np.array(self.roles) == "question"))


HIDDEN_SINGLE = Format("hidden_single")
DIRECT_HIDDEN_SINGLE = Format("hidden_single", lines=0)
FULL_HOUSE = Format("full_house")


def naked_single_format(lines: int, layout: Layout) -> Format:
    check_choice("layout", layout, LAYOUTS)
    lines = check_int("the number of cells in a Naked Single", lines, 1, N_LINES)
    return Format("naked_single", lines, *LAYOUTS[layout])
