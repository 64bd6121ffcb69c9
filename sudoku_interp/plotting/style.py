"""Colours, and figures that show themselves in a notebook without pyplot."""

import base64
import html
import io
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.image import AxesImage

from sudoku_interp.errors import InputError, check_int, check_type

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
TRAINED, HELD_OUT, GOAL, BLOCKER, WRONG = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00"
SERIES = (TRAINED, HELD_OUT, GOAL, BLOCKER, WRONG)
INK, FAINT = "#1A1A1A", "#B8B8B8"
AMOUNT, SIGNED = "Blues", "RdBu"
PANELS_ACROSS = 6


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        return png(self, dpi=100)

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """As in matplotlib, but a PDF has TrueType fonts, whose text can be edited."""
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*args, **kwargs)


def new_figure(width: float, height: float, ax: Axes | None = None) -> FigureBase:
    """Return a figure of this size in inches, or else a subfigure in the place of `ax`."""
    if ax is None:
        return NotebookFigure(figsize=(width, height), layout="constrained", facecolor="white")
    check_type("ax", ax, Axes)
    if (place := ax.get_subplotspec()) is None:
        raise InputError("this plot has several panels, so its ax must come from subplots().")
    ax.set_axis_off()
    return ax.figure.add_subfigure(place)


def one_panel(width: float, height: float, ax: Axes | None = None) -> Axes:
    """Return `ax`, or else the only axes of a new figure of this size in inches."""
    if ax is None:
        return new_figure(width, height).subplots()
    check_type("ax", ax, Axes)
    return ax


def whole(part: Axes | FigureBase) -> Figure:
    """Return the figure that some axes or a subfigure belong to."""
    return cast(Figure, part.figure.figure)


def plain_legend(axes: Axes, **options: Any) -> None:
    """Add a legend whose labels stay text, even if a user's names have dollar signs in them."""
    for text in axes.legend(frameon=False, fontsize=9, **options).get_texts():
        text.set_parse_math(False)


def png(figure: Figure, dpi: int = 120) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi, metadata={"Software": None})
    return buffer.getvalue()


def figure_html(figure: Figure, description: str) -> str:
    source = "data:image/png;base64," + base64.b64encode(png(figure)).decode()
    size = f'width="{figure.get_figwidth() * 90:.0f}" style="max-width:100%;height:auto"'
    return f'<img alt="{html.escape(description)}" {size} src="{source}">'


def heat_map(
    axes: Axes, values: np.ndarray, rows: Sequence[str], columns: Sequence[str], **colours: Any
) -> AxesImage:
    image = axes.imshow(values, aspect="auto", interpolation="nearest", **colours)
    slanted = max(map(len, columns), default=0) > 3
    turn: dict[str, Any] = (
        {"rotation": 50, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    )
    axes.set_xticks(range(len(columns)), columns, **turn)
    axes.set_yticks(range(len(rows)), rows)
    axes.tick_params(length=0, labelsize=8)
    return image


def head_labels(layers: Sequence[int], n_heads: int) -> list[str]:
    return [f"L{layer}H{head}" for layer in layers for head in range(n_heads)]


def digit_labels(digits: list[int], held_out: list[int]) -> list[str]:
    return [f"{digit}{'*' * (digit in held_out)}" for digit in digits]


def write_numbers(axes: Axes, values: np.ndarray, limit: float, places: int = 0) -> None:
    for (row, column), value in np.ndenumerate(values):
        colour = "white" if abs(value) > 0.6 * limit else INK
        text = f"{round(value, places) + 0:.{places}f}"
        axes.text(column, row, text, ha="center", va="center", size=8, color=colour)


def head_panels(
    ranking: np.ndarray, count: int, ax: Axes | None = None
) -> tuple[FigureBase, list[tuple[int, int, Axes]]]:
    best = np.argsort(-ranking.ravel(), kind="stable")[: check_int("heads", count, 1)]
    n_heads = ranking.shape[1]
    across, down = min(len(best), PANELS_ACROSS), -(-len(best) // PANELS_ACROSS)
    figure = new_figure(max(5, 1.0 + 1.75 * across), 0.8 + 2.0 * down, ax)
    return figure, [
        (index // n_heads, index % n_heads, figure.add_subplot(down, across, place + 1))
        for place, index in enumerate(sorted(best.tolist()))
    ]
