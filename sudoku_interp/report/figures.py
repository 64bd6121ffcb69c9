"""The figures that only the report draws, and the words on all of its figures."""

import re

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from sudoku_interp.methods.attention_patterns import AttentionResult
from sudoku_interp.plotting import style
from sudoku_interp.report import wording


def in_words(figure: Figure) -> Figure:
    """Put words in place of the code names on a figure, which a reader of the page never types."""
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            # Fixed labels are kept by their formatter, which writes them again at every drawing.
            if isinstance(old := axis.get_major_formatter(), FuncFormatter):
                axis.set_major_formatter(lambda *tick, old=old: wording.in_words(old(*tick), True))
        for text in (axes.title, axes.xaxis.label, axes.yaxis.label, *axes.texts):
            # A sweep's own gap is that of the twins that chose the components, not the one told.
            text.set_text(wording.in_words(re.sub(r"\n\(gap .*\)", "", text.get_text()), True))
    for text in figure.texts:
        text.set_text(wording.in_words(text.get_text()))
    return figure


def plot_shift(within: AttentionResult, held_out: AttentionResult) -> Figure:
    before, after = (result.by_role().mean(axis=-1) for result in (within, held_out))
    labels = style.head_labels(range(before.shape[0]), before.shape[1])
    seen = np.flatnonzero(before.max(axis=(0, 1)) > 0)
    change = (after - before).reshape(len(labels), -1)[:, seen]
    figure, limit = style.new_figure(7.4, 1.8 + 0.2 * len(labels)), max(0.25, np.abs(change).max())
    axes, names = figure.subplots(), [within.role_names[index] for index in seen]
    image = style.heat_map(axes, change, labels, names, cmap=style.SIGNED, vmin=-limit, vmax=limit)
    axes.set_title(f"Attention from {within.role}: held out minus within distribution", size=10)
    figure.colorbar(image, ax=axes, pad=0.01, label="change in attention")
    return style.whole(figure)
