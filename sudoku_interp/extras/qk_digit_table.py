"""Whether a head's query for one digit matches a blocker that holds it."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import torch
from einops import einsum, reduce
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sudoku_interp.engine.result import Result
from sudoku_interp.engine.runner import Run, as_numpy, in_runs
from sudoku_interp.engine.sites import hook_name
from sudoku_interp.model.devices import send
from sudoku_interp.model.fast_paths import require_unchanged
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.model.record import held_out_digits
from sudoku_interp.plotting import style
from sudoku_interp.sudoku.geometry import DIGITS, SIZE
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.twins import Twins, check_twins


@dataclass(frozen=True, eq=False, repr=False)
class MatchResult(Result):
    """How well each head's query for one digit matches the blocker's key for another."""

    #: The mean score of the read-out's query at one rotation for the blocker's key at another.
    scores: Float[np.ndarray, "layer head query_digit key_digit"]
    #: Attention to the blocker, where both have the same digit.
    attention: Float[np.ndarray, "layer head digit"]
    held_out_digits: list[int]

    @property
    def preference(self) -> Float[np.ndarray, "layer head digit"]:
        """How far each query scores its own digit above the mean of the other five."""
        own = np.diagonal(self.scores, axis1=2, axis2=3)
        return np.asarray(own - (self.scores.sum(axis=3) - own) / (SIZE - 1))

    def to_frame(self) -> pd.DataFrame:
        """A row for each head and candidate digit, with its score for each digit on the blocker."""
        layers, heads = map(range, self.scores.shape[:2])
        labels = list(product(layers, heads, DIGITS))
        frame = pd.DataFrame(labels, columns=["layer", "head", "digit"])
        frame["held_out"] = frame["digit"].isin(self.held_out_digits)
        frame["attention"] = self.attention.ravel()
        frame["preference"] = self.preference.ravel()
        frame[[f"key_{digit}" for digit in DIGITS]] = self.scores.reshape(-1, SIZE)
        return frame

    def plot(self, heads: int = 6, *, ax: Axes | None = None) -> Figure:
        """The tables of the heads that attend most to the blocker for any digit."""
        return plot_matches(self, heads, ax)


def match_digits(model: HookedSudokuTransformer, twins: Twins) -> MatchResult:
    """Return every head's 6 x 6 table of queries and keys, over the blocked twins' rotations.

    Each entry scores the read-out's query at one rotation against the blocker's key at another, so
    a head that searches for the candidate has a diagonal.
    """
    check_model(model)
    require_unchanged(model, "match_digits", hooks_allowed=True)
    layers = range(model.cfg.n_layers)
    hooks = [hook_name(kind, n) for kind in ("q", "k", "pattern") for n in layers]

    rotated = Problems.of([check_twins(twins).blocked.with_digit(digit) for digit in DIGITS])
    pairs = Pairs(rotated, rotated, np.tile(twins.line, SIZE))

    def work(run: Run, at: slice) -> list[Tensor]:
        asks = run.pairs.readout
        blocker = run.pairs.positions("blocker")
        q = [run.at(hook_name("q", n), asks, rotated=True) for n in layers]
        k = [run.at(hook_name("k", n), blocker) for n in layers]
        index = send(blocker, model.device)[:, None, None]
        seen = [run.at(hook_name("pattern", n), asks).take_along_dim(index, dim=2) for n in layers]
        return [torch.stack(each, dim=1).float() for each in (q, k, seen)]

    q, k, seen = (np.stack(np.split(as_numpy(x), SIZE)) for x in in_runs(model, pairs, work, hooks))
    table = einsum(q, k, "i n l h d, j n l h d -> l h i j") / len(twins) / model.cfg.d_head**0.5
    shares = reduce(seen, "digit n l h 1 -> l h digit", "mean")
    return MatchResult(table, shares, held_out_digits(model))


def plot_matches(result: MatchResult, heads: int, ax: Axes | None = None) -> Figure:
    figure, panels = style.head_panels(result.attention.max(axis=2), heads, ax)
    labels = style.digit_labels(list(DIGITS), result.held_out_digits)
    for layer, head, axes in panels:
        table = result.scores[layer, head] - result.scores[layer, head].mean(axis=1, keepdims=True)
        limit = max(np.abs(table).max(), 1.0)
        style.heat_map(axes, table, labels, labels, cmap=style.SIGNED, vmin=-limit, vmax=limit)
        style.write_numbers(axes, table, limit)
        axes.set_title(f"L{layer}H{head}", size=10)
    figure.supylabel("candidate", size=10)
    figure.supxlabel("digit on the blocker (* held out)", size=10)
    figure.suptitle("Query-key score, less its row's mean", size=11)
    return style.whole(figure)
