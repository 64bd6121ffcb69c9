"""Everything that a model has been trained on, over all of its trainings."""

from dataclasses import dataclass, replace
from typing import Any, Self

from sudoku_interp.sudoku.geometry import ROW_OF
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.conditions import Condition
from sudoku_interp.tasks.formats import (
    DIRECT_HIDDEN_SINGLE,
    FULL_HOUSE,
    HIDDEN_SINGLE,
    Format,
    naked_single_format,
)
from sudoku_interp.tasks.splits import Split


@dataclass(frozen=True)
class Experience:
    #: The formats of text that the model was trained on.
    formats: tuple[Format, ...]
    #: The Hidden Singles that it has still never been trained on.
    split: Split

    @classmethod
    def of(cls, condition: Condition) -> Self:
        """Return what a model has seen if it began with random weights."""
        formats = [HIDDEN_SINGLE if condition.stepwise else DIRECT_HIDDEN_SINGLE]
        if condition.has_subtasks:
            naked = naked_single_format(condition.naked_lines, condition.naked_layout)
            formats += [FULL_HOUSE, naked]
        return cls((*formats, *map(Format, condition.extra_tasks)), condition.split)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        formats = tuple(Format(**form) for form in stored["formats"])
        return cls(formats, Split.from_dict(stored["split"]))

    def joined(self, other: Self) -> Self:
        """Return what a model has seen after both trainings."""
        ours, theirs = self.split, other.split
        if ours != theirs:
            is_comparable = ours.kind == theirs.kind and type(ours) is Split
            ours = _without(ours, {*ours.values} - {*theirs.values}) if is_comparable else Split()
        return type(self)(tuple(dict.fromkeys(self.formats + other.formats)), ours)

    def with_problems(self, problems: Problems) -> Self:
        """Return what a model has seen once it is trained on these too."""
        split = self.split
        if problems.format.task == HIDDEN_SINGLE.task and split.holds_out(problems).any():
            seen = {"digits": problems.digits, "rows": ROW_OF[problems.goals] + 1}.get(split.kind)
            split = Split() if seen is None else _without(split, set(seen.tolist()))
        return type(self)(tuple(dict.fromkeys((*self.formats, problems.format))), split)

    def covers(self, form: Format, to_the_end: bool) -> bool:
        """Return whether the model knows a format. Short of its end, fewer lines are known too."""
        if to_the_end or not form.lines:
            return form in self.formats
        return any(
            own.lines >= form.lines and replace(own, lines=form.lines) == form
            for own in self.formats
        )


def _without(split: Split, seen: set[int]) -> Split:
    left = tuple(value for value in split.values if value not in seen)
    return replace(split, values=left) if left else Split()
