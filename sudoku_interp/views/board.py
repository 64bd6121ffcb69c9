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

from sudoku_interp.interp.roles import CELL_ROLES
from sudoku_interp.sudoku.geometry import BOX_COLUMNS, BOX_ROWS, COLUMN_OF, N_CELLS, ROW_OF, SIZE
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.tasks.problems import Problem
from sudoku_interp.tasks.vocabulary import text_lines
from sudoku_interp.views import style

_OUTLINES: dict[str, dict[str, Any]] = {
    "queried_cell": {"edgecolor": style.HELD_OUT, "linestyle": "-"},
    "goal_cell": {"edgecolor": style.GOAL, "linestyle": ":"},
    "blocker": {"edgecolor": style.BLOCKER, "linestyle": "--"},
}


def draw_board(
    axes: Axes,
    grid: Int[np.ndarray, "36"],
    shade: Float[np.ndarray, "36"] | None = None,
    roles: Int[np.ndarray, "36"] | None = None,
    top: float = 1.0,
) -> AxesImage:
    """Digits and box lines over an optional shading, with the marked `roles` outlined."""
    shade = np.zeros(N_CELLS) if shade is None else shade
    image = axes.imshow(shade.reshape(SIZE, SIZE), cmap=style.AMOUNT, vmin=0, vmax=top)
    for line in range(1, SIZE):
        for draw, period in ((axes.axhline, BOX_ROWS), (axes.axvline, BOX_COLUMNS)):
            thin = line % period
            draw(
                line - 0.5,
                color=style.FAINT if thin else style.INK,
                lw=0.6 if thin else 1.6,
                zorder=2 + (not thin),
            )
    for cell in np.flatnonzero(grid):
        colour = "white" if shade[cell] > 0.55 * top else style.INK
        axes.text(
            COLUMN_OF[cell],
            ROW_OF[cell],
            str(grid[cell]),
            ha="center",
            va="center_baseline",
            color=colour,
            size=11,
        )
    for role, outline in _OUTLINES.items():
        for cell in [] if roles is None else np.flatnonzero(roles == CELL_ROLES.index(role)):
            corner = (COLUMN_OF[cell] - 0.43, ROW_OF[cell] - 0.43)
            axes.add_patch(Rectangle(corner, 0.86, 0.86, fill=False, lw=2.2, zorder=4, **outline))
    numbers = [str(number + 1) for number in range(SIZE)]
    axes.set_xticks(range(SIZE), numbers)
    axes.set_yticks(range(SIZE), numbers)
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


def plot_grid(grid: Grid) -> Figure:
    figure = style.new_figure(2.4, 2.4)
    draw_board(figure.subplots(), grid.array)
    return figure


def plot_problem(problem: Problem, reply: str | None = None) -> Figure:
    """The board beside the solver's text, or beside a reply with its wrong lines flagged."""
    figure, batch = style.new_figure(7.2, 3.0), problem.batch
    board, page = figure.subplots(1, 2, width_ratios=[1, 1.7])
    roles = np.full(N_CELLS, len(CELL_ROLES))
    roles[batch.cells[0]] = CELL_ROLES.index("queried_cell")
    roles[np.arange(N_CELLS) == batch.goals[0]] = CELL_ROLES.index("goal_cell")
    draw_board(board, batch.grids[0], 0.25 * (batch.grids[0] == problem.digit), roles)
    add_legend(figure, ["queried_cell", "goal_cell"][: 1 + int(batch.goals[0] >= 0)])
    truth = text_lines(problem.text)
    lines = list(zip_longest(text_lines(reply or problem.text), truth, fillvalue=""))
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
            size=9,
            color=colour,
        )
    page.axis("off")
    return figure
