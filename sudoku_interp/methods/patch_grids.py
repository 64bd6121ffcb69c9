"""The two usual pictures of a patching sweep: layers by heads, and layers by tokens."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sudoku_interp.engine.sites import Site
from sudoku_interp.errors import InputError
from sudoku_interp.plotting import style

Across = Literal["head", "token"]
_MOST_PANELS = 12


def _tables(
    sites: Sequence[Site], effect: Float[np.ndarray, "site"], across: Across
) -> dict[str, pd.DataFrame]:
    """Return a table of layers by heads or tokens for each panel. No cell is a mean of sites."""
    panels: dict[str, dict[str, dict[int, float]]] = {}
    for site, value in zip(sites, effect, strict=True):
        if site.neuron is not None or site.spans or (across == "head" and site.head is None):
            continue
        if across == "head":
            title, column = f"{site.kind} at {site.role}", str(site.head)
        else:
            head = "" if site.head is None else f", head {site.head}"
            title, column = site.kind + head, str(site.role)
        panels.setdefault(title, {}).setdefault(column, {})[site.layer] = value
    tables = {title: pd.DataFrame(columns).sort_index() for title, columns in panels.items()}
    if across == "head":
        return {title: table[sorted(table.columns, key=int)] for title, table in tables.items()}
    return tables


def plot_grids(
    sites: Sequence[Site],
    effects: dict[str, Float[np.ndarray, "site"]],
    across: Across,
    metric: str,
    ax: Axes | None,
) -> Figure:
    """Draw a grid for each of the named effects, and for each kind of site."""
    panels = [
        (f"{name}: {title}", table)
        for name, effect in effects.items()
        for title, table in _tables(sites, effect, across).items()
    ]
    if not panels:
        raise InputError(f"this sweep patches no whole site that a layer-by-{across} grid shows.")
    if len(panels) > _MOST_PANELS:
        raise InputError(
            f"this sweep would need {len(panels)} grids, and the limit is {_MOST_PANELS}. "
            "Name the kinds of site to draw, or patch fewer roles or heads."
        )
    limit = max(1e-6, *(table.abs().max().max() for _, table in panels))
    n_layers, n_columns = np.max([table.shape for _, table in panels], axis=0)
    width = max(3.6, 0.8 + 0.17 * n_columns)
    height = 0.9 + 0.3 * n_layers + 0.6 * (across == "token")
    side_by_side = min(len(panels), max(1, int(12 // width)))
    n_rows = -(-len(panels) // side_by_side)
    figure = style.new_figure(1 + side_by_side * width, max(3.2, n_rows * height), ax)
    grid = [figure.add_subplot(n_rows, side_by_side, place + 1) for place in range(len(panels))]
    for axes, (title, table) in zip(grid, panels, strict=True):
        labels = list(map(str, table.index)), list(table.columns)
        image = style.heat_map(
            axes, table.to_numpy(), *labels, cmap=style.SIGNED, vmin=-limit, vmax=limit
        )
        axes.set(xlabel=across, ylabel="layer")
        axes.set_title(title, size=9, parse_math=False)
        for label in axes.get_xticklabels():
            label.set_parse_math(False)
    bar = figure.colorbar(image, ax=grid)
    bar.set_label(f"change in {metric}", parse_math=False, size=9)
    return style.whole(figure)
