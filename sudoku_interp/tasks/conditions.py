"""Conditions: what a model sees in training."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, InstanceOf

from sudoku_interp.errors import InputError
from sudoku_interp.fields import AS_TUPLE, DISTINCT, Share, checked
from sudoku_interp.registry import Registry
from sudoku_interp.tasks import formats, model_settings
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


@checked()
class Condition:
    """What a model trains on, what is held out of that, and how its problems are laid out.

    Four named conditions are not the paper's. Each changes one thing in `digits-unpadded`:

    - `digits-shifted` raises a Naked Single's position ids by a random 0 to 10 in training.
    - `digits-aligned` puts its digit where a Hidden Single's stands, and its lines elsewhere.
    - `digits-spaced` has the same distances as that, with nothing aligned.
    - `digits-own-tokens` gives a candidate its own embedding, apart from row and column numerals.
    """

    name: str
    split: InstanceOf[Split]
    regime: Regime = "simultaneous"
    #: Whether a Hidden Single has its five lines, or the answer straight after the prompt.
    stepwise: bool = True
    naked_lines: Annotated[int, Field(ge=1, le=formats.N_LINES)] = 1
    naked_layout: Layout = "unpadded"
    positions: model_settings.PositionScheme = "sinusoidal"
    #: None leaves this to the recipe, and likewise `question_supplied`.
    alibi_scale: model_settings.AlibiScale | None = None
    #: The share of Full House "no" problems that ask a full house about a wrong digit. These teach
    #: all six digits at the Hidden Single's digit position, so the paper's conditions have none.
    wrong_digit_share: Share = 0.0
    #: In training, each Naked Single's position ids after `<SOS>` are raised by 0 to this many.
    naked_shift: Annotated[int, Field(ge=0, le=1000)] = 0
    own_digits: model_settings.OwnDigits = False
    question_supplied: model_settings.QuestionSupplied | None = None
    grid_sees_prompt: model_settings.GridSeesPrompt = False
    #: Whether the Hidden Singles in training are strict pairs.
    strict: bool = False
    #: The names of registered tasks to train on too. They are never restricted.
    extra_tasks: Annotated[tuple[str, ...], AS_TUPLE, DISTINCT] = ()

    def __post_init__(self) -> None:
        for task in self.extra_tasks:
            formats.TASKS.find(task)
            if task in (*formats.TASKS.built_in, *HIDDEN_SETS):
                raise InputError(f"extra_tasks takes tasks of your own, and {task!r} is taken.")

    @property
    def has_subtasks(self) -> bool:
        return self.regime != "hs-only"

    @property
    def new_words(self) -> tuple[str, ...]:
        """The words that the extra tasks add to the vocabulary."""
        words = (word for task in self.extra_tasks for word in formats.TASKS[task].new_words)
        return tuple(dict.fromkeys(words))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(**{**stored, "split": Split.from_dict(stored["split"])})

    def _register(self, name: str) -> "Condition":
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
                for regime in get_args(Regime)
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
