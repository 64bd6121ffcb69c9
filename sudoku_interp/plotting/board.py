"""The 6x6 board."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Patch, Rectangle

from sudoku_interp.plotting import style

_SIZE, _BOX_ROWS, _BOX_COLUMNS = 6, 2, 3
#: A cell whose mark is an index into this is outlined. Any larger mark leaves it plain.
_OUTLINES: dict[str, dict[str, Any]] = {
    "queried_cell": {"edgecolor": style.HELD_OUT, "linestyle": "-"},
    "goal_cell": {"edgecolor": style.GOAL, "linestyle": ":"},
    "blocker": {"edgecolor": style.BLOCKER, "linestyle": "--"},
}


def draw_board(
    axes: Axes,
    grid: Int[np.ndarray, "36"],
    shade: Float[np.ndarray, "36"] | None = None,
    marks: Int[np.ndarray, "36"] | None = None,
    top: float = 1.0,
) -> AxesImage:
    """Draw digits and box lines over an optional shading, with the marked cells outlined."""
    shade = np.zeros(_SIZE**2) if shade is None else shade
    image = axes.imshow(shade.reshape(_SIZE, _SIZE), cmap=style.AMOUNT, vmin=0, vmax=top)
    for line in range(1, _SIZE):
        for draw, period in ((axes.axhline, _BOX_ROWS), (axes.axvline, _BOX_COLUMNS)):
            thin = line % period
            draw(
                line - 0.5,
                color=style.FAINT if thin else style.INK,
                lw=0.6 if thin else 1.6,
                zorder=2 + (not thin),
            )
    for cell in np.flatnonzero(grid).tolist():
        colour = "white" if shade[cell] > 0.55 * top else style.INK
        axes.text(
            cell % _SIZE,
            cell // _SIZE,
            str(grid[cell]),
            ha="center",
            va="center_baseline",
            color=colour,
            size=11,
        )
    for mark, outline in enumerate(_OUTLINES.values()):
        for cell in [] if marks is None else np.flatnonzero(marks == mark).tolist():
            corner = (cell % _SIZE - 0.43, cell // _SIZE - 0.43)
            axes.add_patch(Rectangle(corner, 0.86, 0.86, fill=False, lw=2.2, zorder=4, **outline))
    numbers = [str(number + 1) for number in range(_SIZE)]
    axes.set_xticks(range(_SIZE), numbers)
    axes.set_yticks(range(_SIZE), numbers)
    axes.tick_params(length=0, labelsize=7, labelcolor="#666666")
    for spine in axes.spines.values():
        spine.set_linewidth(1.6)
    return image


def add_legend(figure: Figure, roles: Sequence[str] = tuple(_OUTLINES)) -> None:
    handles = [
        Patch(fill=False, lw=2, label=role.replace("_", " "), **_OUTLINES[role]) for role in roles
    ]
    figure.legend(
        handles=handles, loc="outside lower center", ncols=len(roles), frameon=False, fontsize=9
    )


def plot_grid(grid: Int[np.ndarray, "36"]) -> Figure:
    figure = style.new_figure(2.4, 2.4)
    draw_board(figure.subplots(), grid)
    return figure


def plot_problem(
    grid: Int[np.ndarray, "36"],
    digit: int,
    cells: Int[np.ndarray, "cell"],
    goal: int,
    reply: list[str],
    truth: list[str],
) -> Figure:
    """Draw the board beside a reply's lines, and flag those that differ from the solver's."""
    figure = style.new_figure(7.2, 3.0)
    board, page = figure.subplots(1, 2, width_ratios=[1, 1.7])
    every = np.arange(len(grid))
    marks = np.select([every == goal, np.isin(every, cells)], [1, 0], len(_OUTLINES))
    draw_board(board, grid, 0.25 * (grid == digit), marks)
    add_legend(figure, list(_OUTLINES)[: 1 + int(goal >= 0)])
    lines = list(zip_longest(reply, truth, fillvalue=""))
    for index, (written, right) in enumerate(lines):
        instead = " ".join(
            w for w, o in zip_longest(right.split(), written.split()) if w and w != o
        )
        text = written if written == right else f"{written}   ✗ solver: {instead or 'nothing'}"
        colour = style.INK if written == right else style.WRONG
        page.text(
            0,
            1 - (index + 0.8) / max(len(lines), 11),
            text[:60],
            family="monospace",
            parse_math=False,
            size=9,
            color=colour,
        )
    page.axis("off")
    return figure
