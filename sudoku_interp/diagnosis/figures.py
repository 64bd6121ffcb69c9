"""The figures that only the report draws."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sudoku_interp.diagnosis.components import LOCALISED
from sudoku_interp.diagnosis.records import Recovery
from sudoku_interp.methods.attention_patterns import AttentionResult
from sudoku_interp.plotting import style


def plot_repair(repair: Recovery) -> Figure:
    """Draw what the chosen components recover, beside the controls."""
    parts = repair["components"] if len(repair["components"]) > 1 else []
    wanted = [
        ("chosen components, first line", repair["recovery"], style.TRAINED),
        ("the same, all five lines", repair["recovery_on_all_lines"], style.TRAINED),
        *((f"{part['name']}, alone", part["alone"], "#8CC4E6") for part in parts),
        ("leakage (not counted above)", repair["leakage"], style.FAINT),
        ("lost when patched in reverse", repair["loss_in_reverse"], style.HELD_OUT),
    ]
    bars = [(label, share, colour) for label, share, colour in wanted if share]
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


def plot_shift(within: AttentionResult, held_out: AttentionResult) -> Figure:
    before, after = (result.by_role().mean(axis=-1) for result in (within, held_out))
    labels = style.head_labels(range(before.shape[0]), before.shape[1])
    seen = np.flatnonzero(before.max(axis=(0, 1)) > 0)
    change = (after - before).reshape(len(labels), -1)[:, seen]
    figure, limit = style.new_figure(7.4, 1.8 + 0.2 * len(labels)), max(0.25, np.abs(change).max())
    axes, names = figure.subplots(), [within.role_names[index] for index in seen]
    image = style.heat_map(axes, change, labels, names, cmap=style.SIGNED, vmin=-limit, vmax=limit)
    axes.set_title(f"Attention from {within.role}: held out minus within distribution", size=10)
    figure.colorbar(image, ax=axes, pad=0.01)
    return figure
