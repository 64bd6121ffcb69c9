"""Ablations at each rotation as heat maps."""

import numpy as np
from matplotlib.figure import Figure

from sudoku_interp.interp.rotation import RotationResult
from sudoku_interp.sudoku.geometry import DIGITS, SIZE
from sudoku_interp.views import style


def plot_rotation(result: RotationResult, measure: str) -> Figure:
    if measure == "accuracy":
        plain, ablated = (
            100 * result.correct.mean(axis=-1),
            100 * result.ablated_correct.mean(axis=-1),
        )
        limit, title = 100.0, "Problems with every yes and no right (%)"
    else:
        plain, ablated = result.margin.mean(axis=-1), result.ablated_margin.mean(axis=-1)
        limit, title = max(1.0, np.abs(plain).max()), "Logit margin of the right answer"
    n_layers, n_heads = ablated.shape[1:3]
    rows = [
        "no ablation",
        *(style.head_labels(range(n_layers), n_heads) if result.ablations else []),
    ]
    columns = [f"{digit}{'*' * (digit in result.held_out_digits)}" for digit in DIGITS]
    names = result.ablations or ["no"]
    figure = style.new_figure(2.4 + 2.7 * len(names), 1.3 + 0.24 * len(rows))
    grid = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for index, (axes, name) in enumerate(zip(grid, names, strict=True)):
        values = np.vstack([plain, ablated[index : index + 1].reshape(-1, SIZE)])
        change = values - plain
        image = style.heat_map(
            axes, change, rows, columns, cmap=style.SIGNED, vmin=-limit, vmax=limit
        )
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if abs(change[row, column]) > 0.6 * limit else style.INK
            text = f"{value:.0f}" if measure == "accuracy" else f"{value:.1f}"
            axes.text(column, row, text, ha="center", va="center", size=7.5, color=colour)
        axes.axhline(0.5, color=style.INK, lw=1)
        axes.set_title(f"{name} ablation", size=10)
        axes.set_xlabel("candidate digit" + " (* held out)" * bool(result.held_out_digits), size=9)
    figure.colorbar(image, ax=grid, pad=0.01, label="change")
    figure.suptitle(title, size=11)
    return figure
