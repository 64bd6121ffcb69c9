"""A subspace that carries a variable, with its accuracy and its controls."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sudoku_interp.engine import statistics
from sudoku_interp.engine.interventions import Replace
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.sites import Site
from sudoku_interp.errors import InputError, check_choice, check_type
from sudoku_interp.plotting import style


@dataclass(frozen=True, eq=False, repr=False)
class SubspaceResult(Result):
    """What `find_subspace` found. `site` patches or ablates it, and `steer` sets its value."""

    variable: str
    #: The fields of the site that was searched.
    searched: dict[str, Any]
    #: Orthonormal rows that span the subspace.
    basis: Float[np.ndarray, "rank width"]
    #: The values that the training donors had, and their mean coordinates at the last token.
    values: list[Any]
    centres: Float[np.ndarray, "value rank"]
    steered_role: str
    #: The mean training loss in each epoch.
    losses: list[float]
    tests: list[str]
    #: What was taken from the donor: the learned subspace, and then each control.
    patches: list[str]
    #: Whether each patch gave the solver's new answer, in the pairs of all tests in a row.
    correct: Bool[np.ndarray, "patch n"]
    test_of: Int[np.ndarray, "n"]
    puzzles: statistics.Puzzles

    @property
    def site(self) -> Site:
        """The subspace as a site, for `patch`, `activations` or any intervention."""
        return Site(**self.searched, subspace=self.basis)

    def steer(self, value: Any) -> Replace:
        """Return an intervention that gives the variable this value, for `run` or `solve`.

        It sets the subspace to its mean in the training donors that had the value. If the site's
        role is "text" or "all", it does so at the read-out alone.
        """
        value = np.asarray(value).tolist()
        check_choice(f"value of {self.variable}", value, self.values)
        return Replace(
            replace(self.site, role=self.steered_role), self.centres[self.values.index(value)]
        )

    def overlap(self, other: Self) -> dict[str, float]:
        """Return how much of the smaller subspace lies in the other, beside chance.

        That is the mean squared cosine of their principal angles, from 0 to 1. It has a meaning
        only for two subspaces of the same model.
        """
        check_type("the other subspace", other, SubspaceResult)
        width = self.basis.shape[1]
        ranks = (len(self.basis), len(other.basis))
        if other.basis.shape[1] != width:
            raise InputError(
                f"these subspaces lie in {width} and {other.basis.shape[1]} dimensions."
            )
        shared = float(np.square(self.basis @ other.basis.T).sum())
        return {"overlap": shared / min(ranks), "chance": max(ranks) / width}

    def to_frame(self) -> pd.DataFrame:
        """Return the interchange accuracy of each patch in each test. Chance is 50%."""
        rows = []
        for index, test in enumerate(self.tests):
            at = self.test_of == index
            bounds = statistics.mean_interval(self.correct[:, at].astype(float), self.puzzles[at])
            bounds = bounds.clip(0, 1)
            rows += [(test, name, *each) for name, each in zip(self.patches, bounds.T, strict=True)]
        return pd.DataFrame(rows, columns=["test", "patch", "accuracy", "low", "high"])

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Draw the accuracy in each test, beside the controls."""
        axes = style.one_panel(max(6.0, 2.5 + 1.5 * len(self.tests)), 3.6, ax)
        width, colours = (
            0.8 / len(self.patches),
            (style.TRAINED, style.FAINT, style.GOAL, "#777777", style.BLOCKER),
        )
        for index, (patch, rows) in enumerate(self.to_frame().groupby("patch", sort=False)):
            places = np.arange(len(rows)) - 0.4 + (index + 0.5) * width
            axes.bar(places, rows["accuracy"], width, color=colours[index], label=patch)
            axes.vlines(places, rows["low"], rows["high"], color=style.INK, lw=1)
        axes.axhline(0.5, color=style.INK, ls=":", lw=1, label="chance")
        axes.set_xticks(range(len(self.tests)), self.tests, size=9, parse_math=False)
        axes.set(ylim=(0, 1.02), ylabel="answers that follow the donor's value")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        title = f"{self.variable}, in {len(self.basis)} dimensions of {Site(**self.searched)}"
        axes.set_title(title[0].upper() + title[1:], size=10, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        style.plain_legend(axes, loc="center left", bbox_to_anchor=(1, 0.5))
        return style.whole(axes)
