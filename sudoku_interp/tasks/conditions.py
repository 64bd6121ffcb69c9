"""Conditions: what a model sees in training."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from sudoku_interp.errors import (
    InputError,
    check_choice,
    check_float,
    check_int,
    check_type,
    listed,
    make_fields_plain,
)
from sudoku_interp.registry import Registry
from sudoku_interp.tasks import formats
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import Layout
from sudoku_interp.tasks.splits import Split

#: The names under which Hidden Singles are scored: strict pairs, and then the usual problems.
WITHIN, HELD_OUT = STRICT_SETS = "within", "held_out"
USUAL_WITHIN, USUAL_HELD_OUT = USUAL_SETS = "usual_within", "usual_held_out"
HIDDEN_SETS = (*STRICT_SETS, *USUAL_SETS)


def kind_of_problems(name: str) -> str | None:
    """Return whether a scored set holds "strict" or "usual" Hidden Singles, or None for a task."""
    return "strict" if name in STRICT_SETS else "usual" if name in USUAL_SETS else None


Regime = Literal["hs-only", "simultaneous", "curriculum"]
REGIMES: tuple[Regime, ...] = ("hs-only", "simultaneous", "curriculum")


@dataclass(frozen=True)
class Condition:
    """What a model trains on, what is held out of that, and how its problems are laid out."""

    name: str
    split: Split
    regime: Regime = "simultaneous"
    #: Whether a Hidden Single has its five lines, or the answer straight after the prompt.
    stepwise: bool = True
    naked_lines: int = 1
    naked_layout: Layout = "unpadded"
    positions: str = "sinusoidal"
    #: Multiplies ALiBi's usual slopes. None leaves that to the recipe.
    alibi_scale: float | None = None
    #: The share of Full House "no" problems that ask a full house about a wrong digit. These teach
    #: all six digits at the Hidden Single's digit position, so the paper's conditions have none.
    wrong_digit_share: float = 0.0
    #: In training, each Naked Single's position ids after `<SOS>` are raised by 0 to this many.
    naked_shift: int = 0
    #: Whether a candidate digit has its own embedding, apart from row and column numerals.
    own_digits: bool = False
    #: Whether `can_contain` or `is_filled` is part of the prompt, and not written by the model.
    #: None leaves that to the recipe.
    question_supplied: bool | None = None
    #: Whether the cells attend to the prompt, up to its digit, as well as to each other.
    grid_sees_prompt: bool = False
    #: Whether the Hidden Singles in training are strict pairs.
    strict: bool = False
    #: The names of registered tasks to train on too. They are never restricted.
    extra_tasks: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        make_fields_plain(self)
        check_type("a condition's split", self.split, Split)
        object.__setattr__(self, "extra_tasks", tuple(dict.fromkeys(listed(self.extra_tasks))))
        for task in self.extra_tasks:
            formats.TASKS.find(task)
            if task in (*formats.TASKS.built_in, *HIDDEN_SETS):
                raise InputError(f"extra_tasks takes tasks of your own, and {task!r} is taken.")
        check_choice("regime", self.regime, REGIMES)
        for name in ("stepwise", "own_digits", "grid_sees_prompt", "strict"):
            check_choice(f"value of {name}:", getattr(self, name), (True, False))
        check_int("naked_shift", self.naked_shift, 0, 1000)
        check_choice("value of question_supplied:", self.question_supplied, (True, False, None))
        if self.alibi_scale is not None:
            check_float("alibi_scale", self.alibi_scale, 0)
        check_float("wrong_digit_share", self.wrong_digit_share, 0, 1)
        formats.naked_single_format(self.naked_lines, self.naked_layout)

    @property
    def has_subtasks(self) -> bool:
        return self.regime != "hs-only"

    @property
    def new_words(self) -> tuple[str, ...]:
        """The words that the extra tasks add to the vocabulary."""
        words = (word for task in self.extra_tasks for word in formats.TASKS[task].new_words)
        return tuple(dict.fromkeys(words))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Condition:
        return cls(**{**stored, "split": Split.from_dict(stored["split"])})

    def _register(self, name: str) -> Condition:
        return CONDITIONS.add(name, replace(self, name=name))


_DIGITS = Split("digits", (4, 5))
CONDITIONS = Registry(
    "condition",
    {
        condition.name: condition
        for condition in (
            Condition("all-stepwise", Split(), "hs-only"),
            Condition("all-direct", Split(), "hs-only", stepwise=False),
            *(
                Condition(f"{split.kind}-{regime}", split, regime)
                for split in (Split("rows", (2, 5)), Split("columns"), _DIGITS)
                for regime in REGIMES
            ),
            Condition("digits-unpadded", _DIGITS, naked_lines=5),
            Condition("digits-padded", _DIGITS, naked_lines=5, naked_layout="padded"),
            Condition("digits-alibi", _DIGITS, naked_lines=5, positions="alibi"),
            Condition("digits-srl", _DIGITS, naked_lines=5, positions="srl"),
            # The paper has none of these. Each tests one explanation of the failure.
            Condition("digits-shifted", _DIGITS, naked_lines=5, naked_shift=10),
            Condition("digits-aligned", _DIGITS, naked_lines=5, naked_layout="digit-aligned"),
            Condition("digits-spaced", _DIGITS, naked_lines=5, naked_layout="spaced"),
            Condition("digits-own-tokens", _DIGITS, naked_lines=5, own_digits=True),
        )
    },
)


def get_condition(condition: str | Condition) -> Condition:
    return condition if isinstance(condition, Condition) else CONDITIONS.find(condition)


def as_own_naked_singles(condition: Condition, problems: Problems) -> Problems:
    """Return the problems as Naked Singles, with a condition's own lines and layout."""
    lines = replace(problems, cells=problems.cells[:, : condition.naked_lines])
    return lines.as_naked_singles(condition.naked_layout)
