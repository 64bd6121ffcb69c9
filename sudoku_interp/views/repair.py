"""A repair beside its controls."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sudoku_interp.interp.diagnosis.components import LOCALISED
from sudoku_interp.views import style


def plot_repair(repair: dict[str, Any]) -> Figure:
    """Takes a case's "repair" entry from a report."""
    parts = repair["components"] if len(repair["components"]) > 1 else []
    bars = [
        ("chosen components, first line", repair["recovery"], style.TRAINED),
        ("the same, all five lines", repair["recovery_on_all_lines"], style.TRAINED),
        *((f"{part['name']}, alone", part["alone"], "#8CC4E6") for part in parts),
        ("leakage (not counted above)", repair["leakage"], style.FAINT),
        ("lost when patched in reverse", repair["loss_in_reverse"], style.HELD_OUT),
    ]
    bars = [bar for bar in bars if bar[1]]
    figure = style.new_figure(8.5, 1.2 + 0.32 * len(bars))
    axes, random = figure.subplots(), repair["random_sets"]["recoveries"]
    for place, (_, estimate, colour) in enumerate(bars):
        axes.barh(place, estimate["value"], color=colour)
        axes.hlines(place, estimate["low"], estimate["high"], color=style.INK)
    spread = len(bars) + np.linspace(-0.3, 0.3, len(random))
    axes.scatter(random, spread, s=8, color=style.INK, alpha=0.5, linewidths=0)
    axes.axvline(0, color=style.INK, lw=0.8)
    axes.axvline(LOCALISED, color=style.INK, lw=0.8, linestyle="--")
    labels = [*(label for label, _, _ in bars), f"{len(random)} random sets"]
    axes.set_yticks(range(len(labels)), labels, size=9, parse_math=False)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel(f"share of the gap on fresh puzzles (dashed: the {LOCALISED:.0%} rule)")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
