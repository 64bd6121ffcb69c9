"""Accuracy within and out of distribution."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from sudoku_interp.engine.result import Result
from sudoku_interp.engine.statistics import accuracy_interval
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.record import condition_of
from sudoku_interp.model.scoring import Scores, score_sets
from sudoku_interp.plotting import style
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.tasks.conditions import (
    HELD_OUT,
    STRICT_SETS,
    USUAL_HELD_OUT,
    USUAL_SETS,
    Condition,
    kind_of_problems,
)
from sudoku_interp.tasks.scored_sets import Sets, generated_sets, puzzle_sets

_OUT = HELD_OUT, USUAL_HELD_OUT


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Result):
    """A model's accuracy on each set of problems, as `evaluate` returns it."""

    #: "within" and "held_out" are strict Hidden Singles, and "usual_within" and "usual_held_out"
    #: the usual ones. Parts of a set are named like "held_out/digit 4".
    scores: Scores
    #: What no training has shown the model, in words.
    held_out: str
    #: Files of result format 2 do not say whether "within" and "held_out" were strict.
    strictness_known: bool = True

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each set and part, with 95% intervals over puzzles.

        `final_low` and `final_high` bound the final answers, and `low` and `high` whole sequences.
        """
        rows = []
        for key, score in self.scores.items():
            name, _, part = key.partition("/")
            final, whole = (accuracy_interval(score, m) for m in ("final_answer", "whole_sequence"))
            kind = kind_of_problems(name)
            rows.append(
                {
                    "set": name,
                    "part": part or "all",
                    "problems": kind and (kind if self.strictness_known else "not recorded"),
                    "n": score["n"],
                    "final_answer": final["value"],
                    "final_low": final["low"],
                    "final_high": final["high"],
                    "whole_sequence": whole["value"],
                    "low": whole["low"],
                    "high": whole["high"],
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

    "within" and "held_out" are strict pairs, on which every known shortcut scores 50%. The usual
    Hidden Singles are scored beside them, unless `strict`. With `puzzles`, the problems are those
    that the grids hold, up to `n // 2` of each answer, and a set that they lack is left out.
    """
    condition = condition_of(model)
    sets = sets_to_score(condition, puzzles, n, sample_seed, strict)
    return Evaluation(score_sets(model, sets), str(condition.split))


def sets_to_score(
    condition: Condition, puzzles: Sequence[Grid] | None, n: int, seed: int, strict: bool = False
) -> Sets:
    if puzzles is None:
        return generated_sets(condition, n, seed, strict=strict)
    return puzzle_sets(condition, puzzles, n, seed, strict=strict)


def plot_evaluation(evaluation: Evaluation, ax: Axes | None = None) -> Figure:
    frame = evaluation.to_frame()
    frame = frame[frame["part"].str.startswith("digit")]
    strict = "Strict Hidden Singles" if evaluation.strictness_known else "Hidden Singles"
    kinds = {
        f"{strict}: final answers": (STRICT_SETS, ["final_answer", "final_low", "final_high"]),
        "Usual Hidden Singles: whole sequences": (USUAL_SETS, ["whole_sequence", "low", "high"]),
        "Naked Singles: whole sequences": (("naked_single",), ["whole_sequence", "low", "high"]),
    }
    panels = {title: kind for title, kind in kinds.items() if frame["set"].isin(kind[0]).any()}
    figure = style.new_figure(1.0 + 3.3 * len(panels), 3.0, ax)
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, (sets, columns)) in zip(grid, panels.items(), strict=True):
        for part, bars in frame[frame["set"].isin(sets)].groupby("part"):
            digit = int(str(part)[-1])
            width = 0.8 / len(bars)
            for index, (name, value, low, high) in enumerate(bars[["set", *columns]].to_numpy()):
                x = digit + (index - (len(bars) - 1) / 2) * width
                axes.bar(x, value, width, color=style.HELD_OUT if name in _OUT else style.TRAINED)
                axes.vlines(x, low, high, color=style.INK, lw=1)
                axes.text(x, high + 0.02, f"{value * 100:.0f}", ha="center", size=8)
        if sets == STRICT_SETS:
            axes.axhline(0.5, color=style.INK, ls=":", lw=1)
        axes.set_title(title, size=10)
        axes.set(xlabel="candidate digit", xticks=range(1, 7), ylim=(0, 1.12))
        axes.spines[["top", "right"]].set_visible(False)
    grid[0].set_ylabel("accuracy")
    grid[0].yaxis.set_major_formatter(PercentFormatter(1))
    handles: list[Artist] = [Patch(color=style.TRAINED, label="within distribution")]
    if frame["set"].isin(_OUT).any():
        handles.append(Patch(color=style.HELD_OUT, label="held out"))
    if frame["set"].isin(STRICT_SETS).any():
        handles.append(Line2D([], [], color=style.INK, ls=":", lw=1, label="chance"))
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return style.whole(figure)
