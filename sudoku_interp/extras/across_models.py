"""One method on many models, or on the snapshots of a run, gathered into one table."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sudoku_interp.engine.result import Result
from sudoku_interp.errors import InputError, check_choice, listed, plain
from sudoku_interp.model.devices import Device
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.plotting import style
from sudoku_interp.storage.files import PathLike
from sudoku_interp.storage.shipped import Shipped, run_snapshots

Source = HookedSudokuTransformer | Shipped | PathLike
Models = Source | Sequence[Source] | Mapping[str, Source] | pd.DataFrame
_CONTROL, _MOST_LINES = "random weights", 8
#: Whole numbers that say which row this is, and are no measurement.
_INDICES = ("layer", "head", "neuron", "feature", "digit", "edges", "line", "row", "column")


@dataclass(frozen=True, eq=False, repr=False)
class ModelsResult(Result):
    """A method's tables, one after another, with the `model` and the `update` of each row."""

    columns: dict[str, list[Any]]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.columns)

    def plot(
        self,
        y: str | Sequence[str] | None = None,
        by: str | Sequence[str] | None = None,
        *,
        ax: Axes | None = None,
    ) -> Figure:
        """Draw the columns `y` against the update, or against the model if each has one update.

        There is a line for each model and each value of the columns `by`, which are all the labels
        by default. Rows that share a line and an update are averaged. Of more than eight kinds of
        line, those that vary most are drawn.
        """
        frame = self.to_frame()
        own = frame.drop(columns=["model", "update"])
        numbers = [name for name in own.select_dtypes("number") if name not in _INDICES]
        if not numbers and y is None:
            raise InputError(f"this table has no measurement to draw, only {list(own)}.")
        ys = listed(numbers[0] if y is None else y)
        keys = [name for name in own if name not in (*numbers, *ys)] if by is None else listed(by)
        for name in ys:
            check_choice("column of numbers", name, own.select_dtypes("number"))
        for name in keys:
            check_choice("column", name, own)
        keys = [name for name in keys if own[name].nunique(dropna=False) > 1]
        values = pd.Series(frame[ys].stack(), name="_y").reset_index(1)
        long = frame[["model", "update", *keys]].join(values)
        parts = [*keys, *["level_1"] * (len(ys) > 1 or not keys)]
        long["_line"] = [", ".join(map(str, row)) for row in long[parts].to_numpy(dtype=object)]
        means = long.groupby(["_line", "model", "update"], sort=False)["_y"].mean().reset_index()
        axes = style.one_panel(8, 3.8, ax)
        _draw(axes, means)
        axes.set_ylabel(", ".join(ys).replace("_", " ") if len(ys) < 3 else "", parse_math=False)
        return style.whole(axes)


def _draw(axes: Axes, means: pd.DataFrame) -> None:
    spreads = means.groupby("_line", sort=False)["_y"].agg(np.ptp)
    lines = [name for name in spreads.index if name in spreads.nlargest(_MOST_LINES).index]
    models = list(dict.fromkeys(means["model"]))
    over_time = means.groupby("model")["update"].nunique().max() > 1
    for number, line in enumerate(lines):
        rows = means[means["_line"] == line]
        if not over_time:
            places = [models.index(name) for name in rows["model"]]
            axes.plot(
                places, rows["_y"], "osD^v<>P"[number], color=_colour(number), label=f" {line}"
            )
        for name, run in rows.sort_values("update").groupby("model") if over_time else ():
            index = models.index(name)
            colour, dashes = (index, number) if len(lines) == 1 else (number, index)
            label = f" {name}" if len(lines) == 1 else f" {line}" + f" ({name})" * (len(models) > 1)
            looks: dict[str, Any] = {
                "ls": ("-", "--", ":", "-.")[dashes % 4],
                "marker": "osD^"[index % 4],
            }
            axes.plot(run["update"], run["_y"], color=_colour(colour), ms=4, label=label, **looks)
    if over_time:
        axes.set_xlabel("update")
    else:
        turn: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
        axes.set_xticks(range(len(models)), models, size=9, parse_math=False, **turn)
    if len(spreads) > len(lines):
        axes.set_title(f"The {len(lines)} of {len(spreads)} lines that vary most", size=10)
    axes.spines[["top", "right"]].set_visible(False)
    style.plain_legend(axes, loc="center left", bbox_to_anchor=(1, 0.5))


def _colour(index: int) -> str:
    colours = (*style.SERIES, "#56B4E9", style.INK, "#999933")
    return colours[index % len(colours)]


def _each(models: Models, device: Device) -> Iterator[tuple[str | None, HookedSudokuTransformer]]:
    """Load the models one at a time, each with the name that the caller gave it."""
    named: Any
    if isinstance(models, pd.DataFrame):
        check_choice("column of a table of models", "path", models.columns)
        named = [(None, path) for path in models["path"]]
    elif isinstance(models, str | os.PathLike):
        named = [(None, path) for path in run_snapshots(models).values()]
    else:
        named = (
            models.items() if isinstance(models, Mapping) else [(None, m) for m in listed(models)]
        )
    for name, source in named:
        source = source.path if isinstance(source, Shipped) else source
        if isinstance(source, str | os.PathLike):
            source = HookedSudokuTransformer.from_pretrained(source, device=device)
        check_model(source)
        yield name, source


def _as_table(found: Any) -> pd.DataFrame:
    found = found.to_frame() if isinstance(found, Result) else found
    if isinstance(found, pd.DataFrame):
        table = found.reset_index(drop=found.index.names == [None])
    elif isinstance(found, Mapping | pd.Series):
        table = pd.DataFrame([{name: _as_cell(value) for name, value in found.items()}])
    else:
        table = pd.DataFrame({"value": [_as_cell(found)]})
    return table.rename(columns=lambda n: f"own {n}" if n in ("model", "update") else str(n))


def _as_cell(value: Any) -> Any:
    """Return text as it is, and the mean of a number for each problem."""
    if isinstance(value, list | tuple) and not all(isinstance(x, bool | np.bool_) for x in value):
        raise InputError(
            f"the method returned {value!r:.60}. Return a dict to keep several values apart, or an "
            "array with a number for each problem to have them averaged."
        )
    array = np.asarray(value.detach().cpu().double() if isinstance(value, Tensor) else value)
    if array.ndim == 0 and array.dtype.kind in "Ubiuf":
        return array.item()
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise InputError(
            "the method must return a result, a table, a number, a number for each problem, or a "
            f"dict of such numbers; got {value!r:.60}."
        )
    return float(array.mean())


def map_models(
    models: Models,
    method: Callable[[HookedSudokuTransformer], Any],
    *,
    control: bool = False,
    device: Device = None,
) -> ModelsResult:
    """Call `method` on each model, and return everything that it gives as one table.

    `models` is a run folder, which stands for its snapshots, or rows of `shipped_snapshots()`, or a
    list or dict of models, shipped names and paths. `method` returns a result, a table, a number,
    or a dict of numbers. An array with a number for each problem is averaged. `control` adds a
    model of the same shape with random weights.
    """
    if not callable(method):
        raise InputError(f"the method must be a function of a model, not {method!r:.60}.")
    tables: dict[tuple[str, int], pd.DataFrame] = {}

    def add(name: str, model: HookedSudokuTransformer) -> None:
        update = model.provenance.updates if model.provenance else 0
        name = f"{name} ({len(tables) + 1})" if (name, update) in tables else name
        try:
            tables[name, update] = _as_table(method(model))
        except Exception as error:
            error.add_note(f"This was in {name}, at update {update}.")
            raise

    for given, model in _each(models, device):
        add(str(model.provenance or "model") if given is None else str(given), model)
    if not tables:
        raise InputError("no models were given.")
    if control:
        add(_CONTROL, model._untrained(seed=0))
    table = pd.concat(tables, names=["model", "update"]).reset_index(["model", "update"])
    cells = table.astype(object).where(table.notna(), None)
    return ModelsResult({str(name): [plain(x) for x in cells[name]] for name in cells})
