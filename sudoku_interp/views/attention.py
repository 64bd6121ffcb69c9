"""Attention on the board and by role."""

import numpy as np
from jaxtyping import Int
from matplotlib.figure import Figure

from sudoku_interp.errors import check_int
from sudoku_interp.interp.attention import AttentionResult, RotatedAttention
from sudoku_interp.interp.roles import CELL_ROLES
from sudoku_interp.sudoku.geometry import BOX_COLUMNS, BOX_ROWS, COLUMN_OF, N_CELLS, ROW_OF, SIZE
from sudoku_interp.views import style
from sudoku_interp.views.board import add_legend, draw_board

_QUERIED = CELL_ROLES.index("queried_cell")


def plot_attention(result: AttentionResult, layer: int | None, head: int | None) -> Figure:
    n, n_layers, n_heads, _ = result.weights.shape
    layers = list(range(n_layers)) if layer is None else [layer]
    heads = list(range(n_heads)) if head is None else [check_int("head", head, 0, n_heads - 1)]
    return _one(result, layers, heads) if n == 1 else _many(result, layers, heads)


def _one(result: AttentionResult, layers: list[int], heads: list[int]) -> Figure:
    figure = style.new_figure(max(4.6, 2.1 * len(heads) + 0.9), 2.2 * len(layers) + 0.9)
    grid = figure.subplots(len(layers), len(heads), squeeze=False)
    for row, layer in zip(grid, layers, strict=True):
        for axes, head in zip(row, heads, strict=True):
            shade = result.on_cells(layer, head)[0]
            image = draw_board(
                axes, result.tokens[0, :N_CELLS], shade, result.key_roles[0, :N_CELLS]
            )
            axes.set_title(f"L{layer}H{head}: {shade.sum():.0%} on cells", size=9)
    figure.colorbar(image, ax=grid, shrink=min(0.8, 1.2 / len(layers)), label="attention")
    figure.suptitle(f"Attention from {result.role}, digit {result.digits[0]}", size=11)
    add_legend(figure)
    return figure


def _many(result: AttentionResult, layers: list[int], heads: list[int]) -> Figure:
    means = (
        result.by_role().mean(axis=-1)[np.ix_(layers, heads)].reshape(len(layers) * len(heads), -1)
    )
    seen = np.flatnonzero(means.max(axis=0) > 0)
    labels = [f"L{layer}H{head}" for layer in layers for head in heads]
    figure = style.new_figure(10.5, max(3.4, 1.8 + 0.2 * len(labels)))
    table, board = figure.subplots(1, 2, width_ratios=[2.6, 1])
    names = [result.role_names[index] for index in seen]
    image = style.heat_map(table, means[:, seen], labels, names, cmap=style.AMOUNT, vmin=0, vmax=1)
    table.set_title(
        f"Mean attention from {result.role}, over {len(result.weights)} problems", size=10
    )
    figure.colorbar(image, ax=table, pad=0.01)

    shown = layers[0] if len(layers) == 1 else result.blocker_layer
    head = heads[0] if len(heads) == 1 else None
    queried = (result.key_roles[:, :N_CELLS] == _QUERIED).argmax(axis=1)
    shade = np.take_along_axis(result.on_cells(shown, head), _to_corner(queried), axis=1).mean(
        axis=0
    )
    roles = np.where(np.arange(N_CELLS) == 0, _QUERIED, len(CELL_ROLES))
    image = draw_board(board, np.zeros(N_CELLS, int), shade, roles, top=max(shade.max(), 0.1))
    who = f"Layer {shown}, maximum over heads" if head is None else f"L{shown}H{head}"
    board.set_title(f"{who},\nqueried cell moved to the corner", size=9)
    figure.colorbar(image, ax=board, shrink=0.6)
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


def _to_corner(cells: Int[np.ndarray, "n"]) -> Int[np.ndarray, "n 36"]:
    """For each cell, an order of the board that puts it first and keeps every house together."""

    def lines(first: np.ndarray, group: int) -> np.ndarray:
        block, within = np.divmod(np.arange(SIZE), group)
        return (block + first[:, None] // group) * group % SIZE + (within + first[:, None]) % group

    rows, columns = lines(ROW_OF[cells], BOX_ROWS), lines(COLUMN_OF[cells], BOX_COLUMNS)
    return (rows[:, :, None] * SIZE + columns[:, None, :]).reshape(-1, N_CELLS)


def plot_rotations(result: RotatedAttention, layer: int, head: int | None) -> Figure:
    figure = style.new_figure(12, 3.3)
    grid, shades = figure.subplots(1, len(result.digits)), result.on_cells(layer, head)
    for index, axes in enumerate(grid):
        digit, top = int(result.digits[index]), max(0.25, shades.max())
        image = draw_board(
            axes,
            result.tokens[index, :N_CELLS],
            shades[index],
            result.key_roles[index, :N_CELLS],
            top,
        )
        held_out = digit in result.held_out_digits
        weight = "bold" if held_out else "normal"
        axes.set_title(f"digit {digit}{', held out' * held_out}", size=10, weight=weight)
        answers = [("says", result.logit_difference[index], result.truth[index])]
        if result.without_blocker is not None:
            answers.append(("blocker replaced:", result.without_blocker[index], True))
        for row, (label, difference, truth) in enumerate(answers):
            right = (difference < 0) == truth
            text = f"{label} {'yes' if difference < 0 else 'no'} {'✓' if right else '✗'}"
            colour = style.INK if right else style.WRONG
            axes.annotate(
                text,
                (0.5, 0),
                (0, -24 - 13 * row),
                "axes fraction",
                "offset points",
                ha="center",
                color=colour,
                size=9.5,
            )
    figure.colorbar(image, ax=grid, shrink=0.7, pad=0.01)
    who = f"layer {layer}, maximum over heads" if head is None else f"L{layer}H{head}"
    figure.suptitle(f"Attention from {result.role} to the cells ({who})", size=11)
    add_legend(figure)
    return figure
