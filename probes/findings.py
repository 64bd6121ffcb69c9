"""The one shape of table that the experiments fill, and the figure that they share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

import sudoku_interp as si

Model = si.HookedSudokuTransformer
DIGITS = range(1, 7)
_TRAINED, _HELD_OUT = "#0072B2", "#E69F00"


class Findings:
    """Rows of a `measure`, what it is `about`, a digit, and a value with its 95% interval."""

    def __init__(self, model: Model) -> None:
        condition = model.provenance and model.provenance.condition
        if not condition or condition.split.kind != "digits" or not condition.has_subtasks:
            raise si.InputError("this needs held-out digits and Naked Single training.")
        self.condition, self.held_out = condition, condition.split.values
        self.trained = condition.split.trained.digits
        self.rows: list[dict[str, Any]] = []

    def naked(self, twins: si.Twins) -> si.Twins:
        return twins.as_naked_singles(self.condition.naked_layout, self.condition.naked_lines)

    def add(self, measure: str, about: str, digit: int | None, *numbers: float) -> None:
        """`numbers` are a value, and perhaps the ends of its interval."""
        labels = {"measure": measure, "about": about, "digit": digit}
        rounded = (float(f"{number:.4g}") for number in numbers)
        self.rows.append(labels | dict(zip(("value", "low", "high"), rounded, strict=False)))

    def estimate(self, measure: str, about: str, digit: int | None, found: Any) -> None:
        """From a mapping of value, low and high. Where there is none, the row has no value."""
        numbers = [found[key] for key in ("value", "low", "high")] if found else []
        self.add(measure, about, digit, *numbers)

    def column(self, measure: str, about: str, digit: int | None, row: Any, name: str) -> None:
        """From a row of a result's table."""
        self.add(measure, about, digit, *(row[name + end] for end in ("", "_low", "_high")))

    def mean(self, measure: str, about: str, digit: int | None, values: np.ndarray) -> None:
        """Of measurements on separate puzzles."""
        half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
        self.add(measure, about, digit, *(values.mean() + np.array([0, -half, half])))

    def share(self, measure: str, about: str, digit: int | None, hits: int, n: int) -> None:
        if n:
            bounds = stats.binomtest(int(hits), int(n)).proportion_ci(method="wilson")
            self.add(measure, about, digit, hits / n, *bounds)

    def accuracy(self, measure: str, scores: Mapping[str, Mapping[str, float]]) -> None:
        """Add each set and each held-out digit: strict final answers, and other whole sequences."""
        for key, score in scores.items():
            name, _, part = key.partition("/")
            if not part or (name.endswith("held_out") and part.startswith("digit")):
                is_strict = name in ("within", "held_out")
                about = f"strict_{name}" if is_strict else name.removeprefix("usual_")
                share, n = score["final_answer" if is_strict else "whole_sequence"], int(score["n"])
                self.share(measure, about, int(part[-1]) if part else None, round(share * n), n)

    def frame(self) -> pd.DataFrame:
        columns = ["measure", "about", "digit", "value", "low", "high"]
        return pd.DataFrame(self.rows, columns=columns).astype({"digit": "Int64"})

    def draw(self, path: Path, omit: str | None = None) -> None:
        """A panel for each measure, and in it a dot for each digit. Held-out ones are orange."""
        frame = self.frame().dropna(subset="value")
        panels = {str(k): rows for k, rows in frame.groupby("measure", sort=False) if k != omit}
        heights = [rows["about"].nunique() + 1.5 for rows in panels.values()] or [1]
        figure = Figure(figsize=(8, 0.5 + 0.32 * sum(heights)), layout="constrained")
        grid = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        for axes, (name, rows) in zip(grid, panels.items(), strict=False):
            labels = list(dict.fromkeys(rows["about"]))
            for row in rows.to_dict("records"):
                digit = row["digit"]
                y = labels.index(row["about"]) + (0.1 * (digit - 3.5) if digit else 0)
                colour = _HELD_OUT if digit in self.held_out else _TRAINED if digit else "black"
                axes.plot([row["low"], row["high"]], [y, y], color=colour, lw=1)
                axes.plot(row["value"], y, "o", color=colour, ms=4)
            axes.axvline(0, color="lightgrey", lw=1, zorder=0)
            axes.set_yticks(range(len(labels)), labels, size=9)
            axes.set(ylim=(len(labels) - 0.5, -0.5))
            axes.set_title(name, size=10)
        for colour, label in ((_TRAINED, "a trained digit"), (_HELD_OUT, "a held-out digit")):
            grid[0].plot([], [], "o", color=colour, ms=4, label=label)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        figure.savefig(path, dpi=100)
