"""The 6x6 board."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from jaxtyping import Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.image import AxesImage
from matplotlib.patches import Patch, Rectangle

from sudoku_interp.errors import InputError, check_choice, check_int
from sudoku_interp.plotting import style

_SIZE, _BOX_ROWS, _BOX_COLUMNS = 6, 2, 3
#: A cell whose mark is an index into this is outlined. Any larger mark leaves it plain.
_OUTLINES: dict[str, dict[str, Any]] = {
    "queried_cell": {"edgecolor": style.HELD_OUT, "linestyle": "-"},
    "goal_cell": {"edgecolor": style.GOAL, "linestyle": ":"},
    "blocker": {"edgecolor": style.BLOCKER, "linestyle": "--"},
}


def _per_cell(name: str, given: Any) -> np.ndarray:
    given = getattr(given, "array", given)
    values = np.array(given.tolist() if hasattr(given, "tolist") else given)
    if values.shape not in ((_SIZE**2,), (_SIZE, _SIZE)) or values.dtype.kind not in "biuf":
        raise InputError(f"{name} needs a number for each of the 36 cells, not {given!r:.60}.")
    return values.ravel()


def draw_board(
    axes: Axes, grid: Any, shade: Any = None, marks: Any = None, top: float = 1.0
) -> AxesImage:
    """Draw a board on `axes`, and return its image, which a colour bar can be made from.

    `grid` is a `Grid` or 36 digits, with 0 for an empty cell. `shade` has a number from 0 to `top`
    for each cell. `marks` outlines cells: it is a dict such as `{"blocker": [(2, 3)]}`, with the
    keys "queried_cell", "goal_cell" and "blocker", and rows and columns that count from 1.
    """
    grid = _per_cell("a board", grid)
    shade = np.zeros(_SIZE**2) if shade is None else _per_cell("shade", shade)
    if isinstance(marks, Mapping):
        named, marks = marks, np.full(_SIZE**2, len(_OUTLINES))
        for role, cells in named.items():
            check_choice("mark", role, _OUTLINES)
            for cell in np.reshape(cells, (-1, 2)).tolist():
                row, column = (check_int("a row or column", n, 1, _SIZE) - 1 for n in cell)
                marks[row * _SIZE + column] = list(_OUTLINES).index(role)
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


def add_legend(figure: FigureBase, roles: Sequence[str] = tuple(_OUTLINES)) -> None:
    handles = [
        Patch(fill=False, lw=2, label=role.replace("_", " "), **_OUTLINES[role]) for role in roles
    ]
    figure.legend(
        handles=handles, loc="outside lower center", ncols=len(roles), frameon=False, fontsize=9
    )


def plot_grid(grid: Int[np.ndarray, "36"], ax: Axes | None = None) -> Figure:
    axes = style.one_panel(2.4, 2.4, ax)
    draw_board(axes, grid)
    return style.whole(axes)


def plot_problem(
    grid: Int[np.ndarray, "36"],
    digit: int,
    cells: Int[np.ndarray, "cell"],
    goal: int,
    reply: list[str],
    truth: list[str],
    ax: Axes | None = None,
) -> Figure:
    """Draw the board beside a reply's lines, and flag those that differ from the solver's."""
    figure = style.new_figure(7.2, 3.0, ax)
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
    return style.whole(figure)
