"""Figures for the tests of why a held-out digit fails."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sudoku_interp.errors import check_int
from sudoku_interp.interp.contexts import ContextResult
from sudoku_interp.interp.hypotheses import HALF, HypothesisResult
from sudoku_interp.interp.matching import MatchResult
from sudoku_interp.interp.splitting import SOURCES, SplitResult
from sudoku_interp.sudoku.geometry import DIGITS
from sudoku_interp.views import style

_ACROSS = 6


def _digit_labels(digits: list[int], held_out: list[int]) -> list[str]:
    return [f"{digit}{'*' * (digit in held_out)}" for digit in digits]


def _numbers(axes: Axes, values: np.ndarray, limit: float, places: int = 0) -> None:
    for (row, column), value in np.ndenumerate(values):
        colour = "white" if abs(value) > 0.6 * limit else style.INK
        text = f"{round(value, places) + 0:.{places}f}"
        axes.text(column, row, text, ha="center", va="center", size=8, color=colour)


def _head_panels(ranking: np.ndarray, count: int) -> tuple[Figure, list[tuple[int, int, Axes]]]:
    best = np.argsort(-ranking.ravel(), kind="stable")[: check_int("heads", count, 1)]
    n_heads = ranking.shape[1]
    across, down = min(len(best), _ACROSS), -(-len(best) // _ACROSS)
    figure = style.new_figure(max(5, 1.0 + 1.75 * across), 0.8 + 2.0 * down)
    return figure, [
        (index // n_heads, index % n_heads, figure.add_subplot(down, across, place + 1))
        for place, index in enumerate(sorted(best.tolist()))
    ]


def plot_contexts(result: ContextResult) -> Figure:
    means = result.twin_difference.mean(axis=-1)
    limit = max(np.abs(means).max(), 1.0)
    figure = style.new_figure(7, 1.6 + 0.35 * len(result.digits))
    titles = {"late": "placed as in a Hidden Single", "early": "placed as in a Naked Single"}
    for index, axes in enumerate(figure.subplots(1, len(result.places))):
        rows = _digit_labels(result.digits, result.held_out_digits)
        colours = {"cmap": style.SIGNED, "vmin": -limit, "vmax": limit}
        style.heat_map(axes, means[:, index], rows, result.words, **colours)
        _numbers(axes, means[:, index], limit, 1)
        axes.set_title(titles[result.places[index]], size=10)
    figure.axes[0].set_ylabel("digit (* held out)")
    figure.suptitle("Twin difference in logits, by what becomes of the task words", size=11)
    return figure


def plot_matches(result: MatchResult, heads: int) -> Figure:
    figure, panels = _head_panels(result.attention.max(axis=2), heads)
    labels = _digit_labels(list(DIGITS), result.held_out_digits)
    for layer, head, axes in panels:
        table = result.scores[layer, head] - result.scores[layer, head].mean(axis=1, keepdims=True)
        limit = max(np.abs(table).max(), 1.0)
        style.heat_map(axes, table, labels, labels, cmap=style.SIGNED, vmin=-limit, vmax=limit)
        _numbers(axes, table, limit)
        axes.set_title(f"L{layer}H{head}", size=10)
    figure.supylabel("candidate", size=10)
    figure.supxlabel("digit on the blocker (* held out)", size=10)
    figure.suptitle("Query-key score, less its row's mean", size=11)
    return figure


def plot_split(result: SplitResult, heads: int) -> Figure:
    figure, panels = _head_panels(result.attention, heads)
    for index, (layer, head, axes) in enumerate(panels):
        terms = result.terms[layer, head]
        limit, rows = max(np.abs(terms).max(), 1.0), SOURCES if index % _ACROSS == 0 else [""] * 3
        style.heat_map(axes, terms, rows, SOURCES, cmap=style.SIGNED, vmin=-limit, vmax=limit)
        _numbers(axes, terms, limit, 1)
        axes.set_title(f"L{layer}H{head}, {result.attention[layer, head]:.0%}", size=10)
    figure.supylabel("part of the query", size=10)
    figure.supxlabel("part of the key", size=10)
    figure.suptitle(f"Log odds of attending from the {result.role} to the {result.to}", size=11)
    return figure


def plot_hypotheses(result: HypothesisResult) -> Figure:
    figure = style.new_figure(8.5, 1.2 + 0.55 * len(result.rows))
    axes = figure.subplots()
    for y, row in enumerate(result.rows):
        if share := row["share"]:
            colour = style.TRAINED if row["verdict"] == "supported" else style.FAINT
            axes.barh(y, 100 * share["value"], 0.6, color=colour)
            axes.hlines(y, 100 * share["low"], 100 * share["high"], style.INK)
    labels = [f"{row['hypothesis']}: {row['verdict']}" for row in result.rows]
    axes.set_yticks(range(len(labels)), labels)
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel="share, %")
    axes.set_xlim(min(0, axes.get_xlim()[0]), max(100, axes.get_xlim()[1]))
    axes.axvline(100 * HALF, color=style.INK, ls=":", lw=1)
    tests = [textwrap.fill(row["test"], 42) for row in result.rows]
    axes.secondary_yaxis("right").set_yticks(range(len(tests)), tests, size=8)
    axes.set_title(f"Digit {result.digit}: a gap of {result.gap['value']:.1f} logits", size=11)
    return figure
