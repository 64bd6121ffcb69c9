"""Accuracy within and out of distribution."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from sudoku_interp.engine.result import Result
from sudoku_interp.engine.statistics import proportion_interval
from sudoku_interp.model.hooked import HookedSudokuTransformer, condition_of
from sudoku_interp.model.scoring import (
    HELD_OUT,
    WITHIN,
    Scores,
    generated_sets,
    puzzle_sets,
    score_sets,
)
from sudoku_interp.plotting import style
from sudoku_interp.sudoku.grid import Grid


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """A model's accuracy on each set of problems, as `evaluate` returns it."""

    #: "within" and "held_out" are Hidden Singles. Parts of a set are named like "held_out/digit 4".
    scores: Scores
    #: What the model's condition holds out, in words.
    held_out: str

    def to_frame(self) -> pd.DataFrame:
        """A row for each set and part, with a 95% interval on whole-sequence accuracy."""
        rows = []
        for key, score in self.scores.items():
            name, _, part = key.partition("/")
            bounds = proportion_interval(score["whole_sequence"], score["n"])
            rows.append(
                {
                    "set": name,
                    "part": part or "all",
                    **score,
                    "low": bounds["low"],
                    "high": bounds["high"],
                }
            )
        return pd.DataFrame(rows)

    def plot(self, *, ax: Axes | None = None) -> Figure:
        return plot_evaluation(self, ax)


def evaluate(
    model: HookedSudokuTransformer,
    puzzles: Sequence[Grid] | None = None,
    *,
    n: int = 2000,
    sample_seed: int = 0,
    strict: bool = False,
) -> Evaluation:
    """Return greedy accuracy on the model's own split, on `n` fresh problems a set.

    With `puzzles`, the problems are those that the grids hold: up to `n // 2` of each answer.
    With `strict`, the Hidden Singles are strict pairs, which no known shortcut answers.
    """
    condition = condition_of(model)
    if puzzles is None:
        sets = generated_sets(condition, n, sample_seed, strict=strict)
    else:
        sets = puzzle_sets(condition, puzzles, n, sample_seed, strict=strict)
    return Evaluation(score_sets(model, sets), str(condition.split))


def plot_evaluation(evaluation: Evaluation, ax: Axes | None = None) -> Figure:
    frame = evaluation.to_frame()
    frame = frame[frame["part"].str.startswith("digit")]
    panels = {
        title: rows.sort_values(["part", "set"], ascending=[True, False])
        for title, sets in {
            "Hidden Singles": [WITHIN, HELD_OUT],
            "Naked Singles": ["naked_single"],
        }.items()
        if len(rows := frame[frame["set"].isin(sets)])
    }
    figure = style.new_figure(1.0 + 4.0 * len(panels), 3.0, ax)
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, rows) in zip(grid, panels.items(), strict=True):
        for part, bars in rows.groupby("part"):
            digit, width = int(str(part)[-1]), 0.8 / len(bars)
            for index, bar in enumerate(bars.to_dict("records")):
                x, value = digit + (index - (len(bars) - 1) / 2) * width, bar["whole_sequence"]
                axes.bar(
                    x,
                    value,
                    width,
                    color=style.HELD_OUT if bar["set"] == HELD_OUT else style.TRAINED,
                )
                axes.vlines(x, bar["low"], bar["high"], color=style.INK, lw=1)
                axes.text(x, bar["high"] + 0.02, f"{value * 100:.0f}", ha="center", size=8)
        axes.set(title=title, xlabel="candidate digit", xticks=range(1, 7), ylim=(0, 1.12))
        axes.spines[["top", "right"]].set_visible(False)
    grid[0].set_ylabel("whole-sequence accuracy")
    grid[0].yaxis.set_major_formatter(PercentFormatter(1))
    handles = [Patch(color=style.TRAINED, label="within distribution")]
    if (frame["set"] == HELD_OUT).any():
        handles.append(Patch(color=style.HELD_OUT, label="held out"))
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return style.whole(figure)
