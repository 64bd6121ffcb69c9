"""Colours, and figures that show themselves in a notebook without pyplot."""

import base64
import html
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
TRAINED, HELD_OUT, GOAL, BLOCKER, WRONG = "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00"
SERIES = (TRAINED, HELD_OUT, GOAL, BLOCKER, WRONG)
INK, FAINT = "#1A1A1A", "#B8B8B8"
AMOUNT, SIGNED = "Blues", "RdBu"


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        return png(self, dpi=100)


def new_figure(width: float, height: float) -> Figure:
    return NotebookFigure(figsize=(width, height), layout="constrained", facecolor="white")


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
