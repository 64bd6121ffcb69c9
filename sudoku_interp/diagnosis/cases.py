"""What a model's split holds out, case by case, and whether its accuracy falls there."""

from dataclasses import dataclass

from sudoku_interp.diagnosis.records import CaseRecord
from sudoku_interp.diagnosis.sources import Source
from sudoku_interp.engine.statistics import proportion_interval
from sudoku_interp.model.scoring import HELD_OUT, WITHIN, Scores
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.splits import Split
from sudoku_interp.tasks.twins import Twins

#: A case fails when its whole-sequence accuracy is this far below that within distribution,
FAILING_DROP = 0.15
#: while Naked Singles reach this.
SOUND_NAKED_SINGLES = 0.99
#: Below this accuracy within distribution, there is no learned skill whose failure could be sought.
LEARNED = 0.8


@dataclass(frozen=True)
class Case:
    """One held-out digit, or all that another split holds out."""

    split: Split
    digit: int | None = None

    @property
    def name(self) -> str:
        return f"digit {self.digit}" if self.digit else str(self.split)

    @property
    def sweep(self) -> str:
        """The name of this case's patching result."""
        return f"patching-{self.name.replace(' ', '-')}"

    @property
    def hypotheses(self) -> str:
        """The name of this case's test of the hypotheses."""
        return f"hypotheses-digit-{self.digit}"

    def twins(self, source: Source, n: int, line: int | None) -> tuple[Twins, list[Twins]]:
        """Return twins of this case, and as many within distribution: for a digit, rotations."""
        if self.digit:
            base = source.twins(n, None, line)
            return base.with_digit(self.digit), [
                base.with_digit(d) for d in self.split.trained.digits
            ]
        held_out = source.twins(n, self.split.held_out, line)
        within = source.twins(len(held_out), self.split.trained, line)
        return held_out[: len(within)], [within]

    def problems(self, source: Source, n: int, steps: bool = True) -> Problems:
        if self.digit:
            return source.problems(n, None, steps).with_digit(self.digit)
        return source.problems(n, self.split.held_out, steps)

    def accuracy(self, scores: Scores) -> CaseRecord | None:
        part = f"/digit {self.digit}" if self.digit else ""
        if HELD_OUT + part not in scores or WITHIN not in scores:
            return None
        own, within = scores[HELD_OUT + part], scores[WITHIN]["whole_sequence"]
        estimate = proportion_interval(own["whole_sequence"], own["n"])
        naked = scores.get("naked_single" + part, {}).get("whole_sequence")
        falls = round(within - estimate["value"], 9) >= FAILING_DROP
        is_sure = bool(estimate["high"] < within)
        return {
            "name": self.name,
            "digit": self.digit,
            "sweep": self.sweep,
            "n": int(own["n"]),
            "whole_sequence": estimate,
            "final_answer": own["final_answer"],
            "naked_singles": naked,
            "falls": falls and is_sure,
            "too_few_problems": falls and not is_sure,
            "fails": falls and is_sure and naked is not None and naked >= SOUND_NAKED_SINGLES,
        }


def cases_of(split: Split) -> list[Case]:
    if split.kind == "digits":
        return [Case(split, digit) for digit in split.values]
    return [] if split.held_out is None else [Case(split)]
