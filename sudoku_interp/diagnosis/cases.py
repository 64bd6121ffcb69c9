"""What a model's split holds out, case by case, and whether its accuracy falls there."""

from dataclasses import dataclass

from sudoku_interp.diagnosis.matching import SPARE_TWINS, match_twins
from sudoku_interp.diagnosis.records import CaseRecord
from sudoku_interp.diagnosis.sources import Source
from sudoku_interp.engine.statistics import accuracy_interval
from sudoku_interp.model.scoring import Scores
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.conditions import HELD_OUT, USUAL_HELD_OUT, USUAL_WITHIN, WITHIN
from sudoku_interp.tasks.splits import Split
from sudoku_interp.tasks.twins import Twins

#: A case fails when its strict final answers, or its usual whole sequences, are this far below
#: those within distribution,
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
        pool = source.twins(4 * n + SPARE_TWINS, self.split.trained, line)
        held_out = source.twins(3 * n + 32, self.split.held_out, line)
        held_out, within = match_twins(held_out, pool, n, self.split.trained)
        return held_out, [within]

    def problems(self, source: Source, n: int, steps: bool = True) -> Problems:
        if self.digit:
            return source.problems(n, None, steps).with_digit(self.digit)
        return source.problems(n, self.split.held_out, steps)

    def accuracy(self, scores: Scores) -> CaseRecord | None:
        part = f"/digit {self.digit}" if self.digit else ""
        if USUAL_HELD_OUT + part not in scores or USUAL_WITHIN not in scores:
            return None
        usual, strict = scores[USUAL_HELD_OUT + part], scores.get(HELD_OUT + part)
        whole = accuracy_interval(usual, "whole_sequence")
        final = accuracy_interval(strict, "final_answer") if strict and WITHIN in scores else None
        compared = [(whole, scores[USUAL_WITHIN]["whole_sequence"])]
        compared += [(final, scores[WITHIN]["final_answer"])] if final else []
        drops = [
            (own, top) for own, top in compared if round(top - own["value"], 9) >= FAILING_DROP
        ]
        falls = any(own["high"] < top for own, top in drops)
        naked = scores.get("naked_single" + part, {}).get("whole_sequence")
        return {
            "name": self.name,
            "digit": self.digit,
            "sweep": self.sweep,
            "final_answer": final,
            "strict_n": int(strict["n"]) if strict and final else 0,
            "n": int(usual["n"]),
            "whole_sequence": whole,
            "usual_final_answer": usual["final_answer"],
            "naked_singles": naked,
            "falls": falls,
            "too_few_problems": bool(drops) and not falls,
            "fails": falls and naked is not None and naked >= SOUND_NAKED_SINGLES,
        }


def has_learned(scores: Scores) -> bool:
    """Return whether the model does the task within distribution, and not by a shortcut."""
    if WITHIN in scores and accuracy_interval(scores[WITHIN], "final_answer")["high"] < LEARNED:
        return False
    return scores.get(USUAL_WITHIN, {}).get("whole_sequence", 0) >= LEARNED


def could_be_a_shortcut(scores: Scores, stepwise: bool) -> bool:
    """Return whether too few strict problems rule one out. No shortcut writes every step right."""
    low = accuracy_interval(scores[WITHIN], "final_answer")["low"] if WITHIN in scores else 0
    return not stepwise and low <= 0.5


def cases_of(split: Split) -> list[Case]:
    if split.kind == "digits":
        return [Case(split, digit) for digit in split.values]
    return [] if split.held_out is None else [Case(split)]
