"""The logit lens, direct attribution and linear probes."""

from itertools import cycle

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sudoku_interp.interp.lens import LensResult
from sudoku_interp.interp.linear import ProbeResult
from sudoku_interp.views import style


def plot_lens(result: LensResult) -> Figure:
    frame = result.to_frame()
    figure = style.new_figure(max(5, 1.5 + 0.25 * len(frame)), 3.2)
    axes, places = figure.subplots(), np.arange(len(frame))
    axes.bar(places, frame["value"], color=style.TRAINED)
    axes.vlines(places, frame["low"], frame["high"], color=style.INK)
    axes.axhline(0, color=style.INK, lw=0.8)
    axes.set_xticks(places, result.labels, rotation=50, ha="right", rotation_mode="anchor", size=8)
    axes.set(ylabel=result.metric, title=result.method.capitalize())
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_probe(result: ProbeResult) -> Figure:
    figure = style.new_figure(7.5, 3.4)
    axes, places = figure.subplots(), np.arange(len(result.points))
    looks = cycle(zip(style.SERIES, "osD^v", strict=True))
    for index, (test, (colour, marker)) in enumerate(zip(result.tests, looks, strict=False)):
        axes.plot(places, result.accuracy[index], color=colour, marker=marker, label=f" {test}")
        axes.plot(places, result.control[index], color=colour, linestyle=":")
    axes.plot([], [], color=style.INK, linestyle=":", label=" control task")
    axes.set_xticks(places, result.points, rotation=30, ha="right", rotation_mode="anchor", size=9)
    axes.set(ylim=(-0.03, 1.03), ylabel="accuracy")
    axes.set_title(f"Reading {result.target} at {result.role}", size=10, parse_math=False)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    for text in figure.legend(loc="outside right center", frameon=False, fontsize=9).get_texts():
        text.set_parse_math(False)
    return figure
