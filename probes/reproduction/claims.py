"""The paper's claims, as comparisons between the study's runs.

Seeds are the sample: an interval is Student's for one group, and Welch's for a difference. A claim
holds if its whole 95% interval is on its side of its bound, and fails if it is all on the other.
One that would be unclear does not reproduce if the interval excludes the paper's own figure. With
a single seed on either side there is no interval, and the verdict only says whether it agrees.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

#: A fall of this many points is a failure, and a smaller gain is no help.
MATERIAL = 15.0
#: "Only" and "agrees" are read as this percentage of wrong replies, or more.
NEARLY_ALL = 90.0
#: What a verdict becomes when our interval excludes the paper's figure.
_WITH_ANOTHER_SIZE = {"unclear": "does not reproduce", "holds": "holds, at another size"}


@dataclass(frozen=True)
class Measure:
    condition: str
    set: str = "held_out"
    column: str = "final_answer"

    def by_seed(self, table: pd.DataFrame) -> "pd.Series[float]":
        """In percent, from the rows of a sweep's table."""
        chosen = (table["condition"] == self.condition) & (table["set"] == self.set)
        return 100 * table[chosen & (table["part"] == "all")].set_index("seed")[self.column]

    @property
    def on_usual_problems(self) -> "Measure":
        return replace(self, set=f"usual_{self.set}")

    @property
    def of_whole_sequences(self) -> "Measure":
        return replace(self, column="whole_sequence")


def mean_interval(values: Any) -> tuple[float, float, float]:
    """NaN bounds for fewer than two values."""
    mean = float(np.mean(values)) if len(values) else np.nan
    if len(values) < 2:
        return mean, np.nan, np.nan
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return mean, mean - half, mean + half


def difference_interval(first: Any, second: Any) -> tuple[float, float, float]:
    mean = mean_interval(first)[0] - mean_interval(second)[0]
    if min(len(first), len(second)) < 2:
        return mean, np.nan, np.nan
    if np.ptp(first) == np.ptp(second) == 0:
        return mean, mean, mean
    low, high = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    return mean, float(low), float(high)


def verdict(low: float, high: float, bound: float, above: bool) -> str:
    if low > bound or high < bound:
        return "holds" if (low > bound) == above else "does not hold"
    return "too few runs" if np.isnan(low) else "unclear"


class Claim(NamedTuple):
    text: str
    paper: str
    #: The difference between the two sides in the paper, where it gives figures for both.
    size: float | None
    first: Measure
    second: Measure
    bound: float = 0
    above: bool = True


def _comparisons() -> Iterator[Claim]:
    def fall(text: str, condition: str) -> Claim:
        sides = Measure(condition, "within"), Measure(condition)
        return Claim(text, "near 100 against near 50", 50, *sides, MATERIAL)

    stepwise, direct = (Measure(name, "within") for name in ("all-stepwise", "all-direct"))
    yield Claim("Stepwise beats direct", "99.9 against 87.8", 99.9 - 87.8, stepwise, direct)
    for split in ("rows", "columns", "digits"):
        yield fall(f"Hidden Single alone does not generalise to {split}", f"{split}-hs-only")
    for split in ("rows", "columns"):
        alone, together, first = (
            Measure(f"{split}-{regime}") for regime in ("hs-only", "simultaneous", "curriculum")
        )
        yield Claim(f"Subtasks bring {split}", "high against near 50", None, together, alone)
        yield Claim(f"The curriculum helps {split}", "higher", None, first, together)
    for regime in ("simultaneous", "curriculum"):
        yield fall(f"Digits fails, {regime}", f"digits-{regime}")
    unpadded, one_line = Measure("digits-unpadded"), Measure("digits-simultaneous")
    text = "Extra lines alone do not help"
    yield Claim(text, "both near 50", 0, unpadded, one_line, MATERIAL, above=False)
    for name, cure, value in (
        ("padded", "Padding helps", 94.4),
        ("alibi", "ALiBi helps", 95.5),
        ("srl", "Sorted random labels help", 92.3),
    ):
        cured = Measure(f"digits-{name}")
        yield Claim(cure, f"{value} against near 50", value - 50, cured, unpadded)


def _gap(table: pd.DataFrame, first: Measure, second: Measure) -> tuple[float, float, float]:
    """Two scores of one condition are paired by seed."""
    a, b = first.by_seed(table), second.by_seed(table)
    is_paired = first.condition == second.condition
    return mean_interval(a - b) if is_paired else difference_interval(a, b)


def _outcome(
    found: Any, bound: float, above: bool, size: float | None = None, prefix: str = ""
) -> dict[str, Any]:
    """Return the columns of one interval and its verdict. `size` is the paper's own figure."""
    value, low, high = found
    said = verdict(low, high, bound, above)
    if np.isnan(low) and not np.isnan(value):
        said = "one seed agrees" if (value > bound) == above else "one seed disagrees"
    if size is not None and (size < low or size > high):
        said = _WITH_ANOTHER_SIZE.get(said, said)
    numbers = {"value": value, "low": low, "high": high}
    rounded = {prefix + name: np.round(number, 1) for name, number in numbers.items()}
    return {**rounded, f"{prefix}verdict": said}


def judge(table: pd.DataFrame, mistakes: pd.DataFrame) -> pd.DataFrame:
    """A row for each claim. Mistakes count in the models that lose a material share of replies.

    A comparison is of final answers to strict problems. The `usual_` columns repeat it on the usual
    problems, and the `whole_` columns repeat it for whole sequences.
    """
    rows: list[dict[str, Any]] = []

    def add(
        claim: str,
        paper: str,
        sides: list[Any],
        found: Any,
        bound: float,
        up: bool,
        size: float | None = None,
    ) -> None:
        means = (f"{np.mean(side):.1f}" if len(side) else "not run" for side in sides)
        outcome = _outcome(found, bound, up, size)
        said = outcome.pop("verdict")
        rows.append(
            {
                "claim": claim,
                "paper": paper,
                "ours": " against ".join(means),
                "seeds": " and ".join(str(len(side)) for side in sides),
                **outcome,
                "needs": f"{'over' if up else 'under'} {bound:g}",
                "verdict": said,
            }
        )

    for claim, paper, size, first, second, bound, above in _comparisons():
        sides = [first.by_seed(table), second.by_seed(table)]
        add(claim, paper, sides, _gap(table, first, second), bound, above, size)
        usual = _gap(table, first.on_usual_problems, second.on_usual_problems)
        rows[-1] |= _outcome(usual, bound, above, size, prefix="usual_")
        # The paper gives its figures for final answers, so whole sequences are not held to them.
        whole = _gap(table, first.of_whole_sequences, second.of_whole_sequences)
        rows[-1] |= _outcome(whole, bound, above, prefix="whole_")
    failing = mistakes[100 * mistakes["wrong"] / mistakes["problems"] >= MATERIAL]
    for claim, column in (
        ("Errors fall only on empty cells", "only_empty_cells"),
        ("The last line agrees with the steps", "last_line_agrees"),
    ):
        shares = 100 * failing[column] / failing["wrong"]
        add(claim, "all", [shares], np.clip(mean_interval(shares), 0, 100), NEARLY_ALL, True)
    return pd.DataFrame(rows)
