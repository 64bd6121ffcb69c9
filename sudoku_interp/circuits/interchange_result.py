"""The interchange accuracy of each variable of a causal model, with its controls."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sudoku_interp.engine import statistics
from sudoku_interp.engine.result import Result
from sudoku_interp.errors import InputError
from sudoku_interp.plotting import style

EachPair = Int[np.ndarray, "variable n"]
#: The column of each control, with its label, marker and colour in the plot.
_CONTROLS = {
    "donor_answer": ("the donor's answer", "D", style.WRONG),
    "other_donor": ("another donor", "o", style.HELD_OUT),
    "random_sites": ("random sites", "s", style.GOAL),
    "no_patch": ("no patch", "|", style.INK),
}


@dataclass(frozen=True, eq=False, repr=False)
class InterchangeResult(Result):
    """What `interchange` found in each pair. An output is 1 for yes and 0 for no, or the number."""

    variables: list[str]
    sites: list[list[str]]
    #: Where each pair's recipient stands in `problems`, and its donor in `donors` or `problems`.
    recipients: EachPair
    donors: EachPair
    #: The causal model's output with the donor's value, and on each side as it is.
    expected: EachPair
    expected_in_recipient: EachPair
    expected_in_donor: EachPair
    #: The network's output with the sites patched, and on each side as it is.
    patched: EachPair
    in_recipient: EachPair
    in_donor: EachPair
    #: The network's output when the same sites are patched from another pair's donor.
    with_other_donor: EachPair
    #: The share of the random sets of sites that gave the expected output.
    random_sites: Float[np.ndarray, "variable n"]
    #: The puzzle of each problem that was given, and of each donor.
    puzzles: statistics.Puzzles
    donor_puzzles: statistics.Puzzles

    def to_frame(self, by: Any = None) -> pd.DataFrame:
        """Return each variable's `accuracy`, with its 95% interval and its controls.

        `decisive` is the accuracy on the pairs where neither side's own answer is the expected one.
        `no_patch`, `donor_answer`, `other_donor` and `random_sites` are what those would score.
        `agreement` is how often the network and the causal model agree with no patch. `by` has one
        label for each problem, and groups the pairs by their recipient's; a group is not balanced.

        The interval is over the recipients' or the donors' puzzles, whichever is wider. Each
        control exposes one way to score well without holding the variable:

        - `no_patch` leaves the recipient as it is, and scores near 50%.
        - `donor_answer` is the network's answer on the donor. It exposes late sites that carry the
          answer itself, and is near 50% unless the variable decides the answer.
        - `other_donor` patches the same sites from another pair's donor. It exposes a patch that
          only does damage, and an answer that the recipient alone gives away.
        - `random_sites` is the mean of three draws of other heads, neurons, features or subspaces
          in the same layers and roles. A whole stream or MLP stays in each draw, so with only those
          it is NaN.
        """
        labels = np.zeros(len(self.puzzles)) if by is None else np.asarray(by)
        if labels.shape != self.puzzles.shape:
            raise InputError(
                f"by needs one label for each of the {len(self.puzzles)} problems, but has the "
                f"shape {list(labels.shape)}."
            )
        rows = []
        for index, variable in enumerate(self.variables):
            groups, group_of = np.unique(labels[self.recipients[index]], return_inverse=True)
            for place, group in enumerate(groups):
                scores = self._scores(index, group_of == place)
                rows.append({"variable": variable, "group": group, **scores})
        return pd.DataFrame(rows).drop(columns=["group"] if by is None else [])

    def _scores(self, index: int, some: Bool[np.ndarray, "n"]) -> dict[str, Any]:
        at = index, some
        expected = self.expected[at]
        correct = (self.patched[at] == expected).astype(float)
        # Pairs share recipients and they share donors, so the interval is the wider of the two.
        sides = self.puzzles[self.recipients[at]], self.donor_puzzles[self.donors[at]]
        bounds = np.clip([statistics.mean_interval(correct, side) for side in sides], 0, 1)
        is_decisive = expected != self.expected_in_recipient[at]
        is_decisive &= expected != self.expected_in_donor[at]
        return {
            "accuracy": correct.mean(),
            "low": bounds[:, 1].min(),
            "high": bounds[:, 2].max(),
            "decisive": correct[is_decisive].mean() if is_decisive.any() else np.nan,
            "no_patch": (self.in_recipient[at] == expected).mean(),
            "donor_answer": (self.in_donor[at] == expected).mean(),
            "other_donor": (self.with_other_donor[at] == expected).mean(),
            "random_sites": self.random_sites[at].mean(),
            "agreement": (self.in_recipient[at] == self.expected_in_recipient[at]).mean(),
            "n": len(expected),
            "sites": ", ".join(self.sites[index]),
        }

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Draw each variable's accuracy as a bar, with its controls as marks."""
        table = self.to_frame()
        places = np.arange(len(table))
        axes = style.one_panel(7.5, 1.4 + 0.55 * len(table), ax)
        axes.barh(places, table["accuracy"], 0.3, color=style.TRAINED, label="the aligned sites")
        axes.hlines(places, table["low"], table["high"], color=style.INK, lw=1)
        for column, (label, marker, colour) in _CONTROLS.items():
            if table[column].notna().any():
                marks: dict[str, Any] = {"marker": marker, "color": colour, "label": label}
                axes.scatter(table[column], places + 0.3, s=30, alpha=0.8, **marks)
        axes.set_yticks(places, self.variables, parse_math=False)
        axes.set(xlim=(0, 1.02), ylim=(len(table) - 0.4, -0.4))
        axes.set_xlabel("interchange accuracy, with its 95% interval")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        style.plain_legend(axes, loc="center left", bbox_to_anchor=(1, 0.5))
        return style.whole(axes)
