"""Accuracy as bars."""

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from sudoku_interp.interp.evaluation import Evaluation
from sudoku_interp.model.scoring import HELD_OUT, WITHIN
from sudoku_interp.views import style


def plot_evaluation(evaluation: Evaluation) -> Figure:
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
    figure = style.new_figure(1.0 + 4.0 * len(panels), 3.0)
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
    return figure
