"""Draw a column of a sweep's table, with a dot for each model and an interval over models."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sudoku_interp.engine.statistics import mean_interval
from sudoku_interp.errors import InputError, check_choice
from sudoku_interp.plotting import style

#: The rows of a training's table that are drawn unless others are asked for.
_HEADLINE = {"set": "held_out", "part": "all"}


def _chosen_rows(
    table: pd.DataFrame, y: str, axes: list[str], rows: dict[str, Any]
) -> pd.DataFrame:
    if table.empty:
        raise InputError("no job of this sweep has finished, so there is nothing to draw.")
    for name in (y, *axes, *rows):
        check_choice("column", name, list(table.columns))
    usual = {k: v for k, v in _HEADLINE.items() if k in table and k not in axes}
    for name, value in (usual | rows).items():
        check_choice(f"value of {name}:", value, table[name].dropna().unique().tolist())
        table = table[table[name] == value]
    table = table.dropna(subset=y).infer_objects()
    if table.empty or not pd.api.types.is_numeric_dtype(table[y]):
        raise InputError(f"the column {y} has no numbers in those rows.")
    return table


def _require_one_row_a_model(group: pd.DataFrame) -> None:
    """Otherwise a mean would mix different measurements, and count one model several times."""
    model = [name for name in ("model", "condition", "seed") if name in group]
    for _, rows in group.groupby(model, dropna=False):
        if len(rows) > 1:
            differing = [
                name for name in rows if name != "job" and rows[name].astype(str).nunique() > 1
            ]
            raise InputError(
                f"one model has {len(rows)} rows for one point, which differ in "
                f"{', '.join(map(str, differing)) or 'job'}. Give one of those as x or by, or fix "
                "its value as a keyword."
            )


def plot_table(
    table: pd.DataFrame, y: str, x: str, by: str | None, rows: dict[str, Any], ax: Axes | None
) -> Figure:
    table = _chosen_rows(table, y, [x, by] if by else [x], rows)
    labels = table[x].map(str)
    places = list(labels.unique())
    series = table[by].map(str) if by else pd.Series("", table.index)
    names = list(series.unique())
    axes = style.one_panel(max(4.5, 1.5 + 0.5 * len(places) * len(names)), 3.8, ax)
    for number, name in enumerate(names):
        colour = style.SERIES[number] if len(names) <= len(style.SERIES) else f"C{number}"
        offset = 0.8 * ((number + 0.5) / len(names) - 0.5)
        axes.plot([], [], "o", color=colour, label=f"{by} = {name}")
        for label, group in table[series == name].groupby(labels):
            _require_one_row_a_model(group)
            values, at = group[y].to_numpy(float), places.index(str(label)) + offset
            mean, low, high = mean_interval(values, np.arange(len(values)))
            axes.scatter(np.full(len(values), at - 0.2 / len(names)), values, 12, colour, alpha=0.5)
            axes.vlines(at, low, high, colour)
            axes.plot(at, mean, "o", color=colour)
    axes.set_xticks(range(len(places)), places, rotation=30, ha="right", parse_math=False)
    axes.set_xlim(-0.5, len(places) - 0.5)
    axes.set_xlabel(x, parse_math=False)
    axes.set_ylabel(y, parse_math=False)
    fixed = [name for name in _HEADLINE | rows if name in table and name not in (x, by)]
    shown = ", ".join(f"{name} = {table[name].iloc[0]}" for name in fixed)
    axes.set_title(
        f"Each model, and the mean with its 95% interval\n{shown}", size=9, parse_math=False
    )
    if by:
        style.plain_legend(axes)
    return style.whole(axes)
