"""The problems on which a neuron, a feature or a direction is most active."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sudoku_interp.engine.measure import activations
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.sites import Site
from sudoku_interp.errors import InputError, check_int, check_type
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.plotting import style
from sudoku_interp.plotting.board import add_legend, draw_board
from sudoku_interp.sudoku.geometry import COLUMN_OF, N_CELLS, ROW_OF
from sudoku_interp.tasks import roles
from sudoku_interp.tasks.batch import AnyProblems, Problems
from sudoku_interp.tasks.generate import Seed, make_rng
from sudoku_interp.tasks.problems_or_twins import Subjects
from sudoku_interp.tasks.twins import Twins


@dataclass(frozen=True, eq=False, repr=False)
class ExampleResult(Result):
    """The top examples, and then as many random ones as a control."""

    site: str
    #: Each example's place among the problems, and the role of its most active token.
    indices: Int[np.ndarray, "example"]
    tokens: list[str]
    #: The activation at each token, with NaN at those that lack the site's role.
    values: Float[np.ndarray, "example pos"]
    grids: Int[np.ndarray, "example 36"]
    cell_roles: Int[np.ndarray, "example 36"]
    digits: Int[np.ndarray, "example"]
    answers: Bool[np.ndarray, "example"]

    @property
    def _never_active(self) -> str:
        return "" if len(self.indices) else f"{self.site} is never active in these problems."

    def __repr__(self) -> str:
        return self._never_active or super().__repr__()

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each example, with the question that it asks at its read-out."""
        queried = self.cell_roles.argmin(axis=1)
        return pd.DataFrame(
            {
                "example": np.repeat(["top", "random"], len(self.indices) // 2),
                "problem": self.indices,
                "activation": np.nanmax(self.values, axis=1),
                "token": self.tokens,
                "digit": self.digits,
                "row": ROW_OF[queried] + 1,
                "column": COLUMN_OF[queried] + 1,
                "answer": np.where(self.answers, "yes", "no"),
            }
        )

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Draw each example's board. It is shaded by the activation if the site is at cells."""
        if self._never_active:
            axes = style.one_panel(6, 0.6, ax)
            axes.text(0.5, 0.5, self._never_active, ha="center", va="center", parse_math=False)
            axes.set_axis_off()
            return style.whole(axes)
        frame = self.to_frame()
        count = len(self.indices) // 2
        figure = style.new_figure(max(4.5, 0.6 + 1.8 * count), 5.2, ax)
        grid = figure.subplots(2, count, squeeze=False)
        on_cells = self.values[:, :N_CELLS]
        is_at_cells = np.isfinite(on_cells).any()
        top = max(frame["activation"].max(), 1e-9)
        for index, (axes, row) in enumerate(zip(grid.flat, frame.to_dict("records"), strict=True)):
            copies = 0.25 * top * (self.grids[index] == row["digit"])
            shade = np.nan_to_num(on_cells[index]) if is_at_cells else copies
            image = draw_board(axes, self.grids[index], shade, self.cell_roles[index], top)
            question = f"digit {row['digit']}: {row['answer']}"
            axes.set_title(f"{row['activation']:.2f} at {row['token']}\n{question}", size=9)
        for axes, label in zip(grid[:, 0], ("most active", "random"), strict=True):
            axes.set_ylabel(label)
        if is_at_cells:
            figure.colorbar(image, ax=grid, shrink=0.6, label="activation")
        figure.suptitle(self.site, size=11, parse_math=False)
        add_legend(figure)
        return style.whole(figure)


def top_examples(
    model: HookedSudokuTransformer,
    problems: AnyProblems | Twins,
    site: Site,
    n: int = 6,
    *,
    seed: Seed = 0,
) -> ExampleResult:
    """Return the `n` problems in which a neuron, a feature or a direction is most active.

    A problem counts by its most active token of the site's role. Twins are read at their own lines,
    and other problems at the first. One in which it is off is no example. As many random
    problems come with them, as a control.
    """
    check_type("site", site, Site)
    pairs = Subjects.of(problems).pairs
    check_type("the problems", pairs.recipient, Problems)
    where = pairs.tokens_with(site.role)
    if not site.is_one_number or (site.head is None and len(site.shape(model, 1)) > 1):
        raise InputError(f"top examples need one neuron, feature or direction, not all of {site}.")
    found = activations(model, pairs, site).cpu().float().numpy().reshape(len(pairs), -1)
    values = np.full(where.shape, np.nan, dtype=np.float32)
    values[where] = found[np.arange(found.shape[1]) < where.sum(axis=1, keepdims=True)]
    order = pairs.order
    present = order[where[order].any(axis=1)]
    peaks = np.nanmax(values[present], axis=1)
    # A feature, or a neuron after its ReLU, is off at zero.
    can_be_off = site.feature is not None or (site.kind == "post" and site.neuron is not None)
    active = int((peaks > 0).sum()) if can_be_off else len(present)
    n = min(check_int("n", n, 1), active)
    best = present[np.argsort(-peaks, kind="stable")[:n]]
    chosen = np.concatenate([best, make_rng(seed).choice(present, n, replace=False)])
    some = pairs.recipient[chosen]
    names = (*roles.PLACES, *pairs.recipient.format.roles)
    return ExampleResult(
        site=str(site),
        indices=chosen,
        tokens=[names[at] for at in np.nanargmax(values[chosen], axis=1)],
        values=values[chosen],
        grids=some.grids,
        cell_roles=roles.cell_roles(some, pairs.line[chosen]),
        digits=some.digits,
        answers=pairs.answers[chosen],
    )
