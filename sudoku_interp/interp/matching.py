"""Whether a head's query for one digit matches a blocker that holds it."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float

from sudoku_interp.interp import roles
from sudoku_interp.interp.engine import activations
from sudoku_interp.interp.evaluation import condition_of
from sudoku_interp.interp.result import Result
from sudoku_interp.interp.sites import hook_name
from sudoku_interp.interp.subjects import Subjects
from sudoku_interp.interp.twins import Twins
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.memory import chunks
from sudoku_interp.sudoku.geometry import DIGITS, SIZE

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class MatchResult(Result):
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
        frame["attention"], frame["preference"] = self.attention.ravel(), self.preference.ravel()
        frame[[f"key_{digit}" for digit in DIGITS]] = self.scores.reshape(-1, SIZE)
        return frame

    def plot(self, heads: int = 6) -> Figure:
        """The tables of the heads that attend most to the blocker for any digit."""
        from sudoku_interp.views.causes import plot_matches

        return plot_matches(self, heads)


def match_digits(model: HookedSudokuTransformer, twins: Twins) -> MatchResult:
    """Every head's 6 x 6 table of queries and keys, over the rotations of the blocked twins."""
    subjects, layers = Subjects.of(twins.blocked, twins.line), range(model.cfg.n_layers)
    read = subjects.positions()
    cells = roles.cell_roles(twins.blocked, twins.line)
    blocker = (cells == roles.CELL_ROLES.index("blocker")).argmax(axis=1)
    hooks = [hook_name(kind, n) for kind in ("q", "k", "pattern") for n in layers]
    scores, attention = [], []
    for at in chunks(model, len(twins)):
        each, asks, told = (
            send(x, model.device) for x in (np.arange(len(read[at])), read[at], blocker[at])
        )
        q, k, seen = [], [], []
        for digit in DIGITS:
            tokens = twins.blocked[at].with_digit(digit).tokens[:, : read.max() + 1]
            cache = activations(model, tokens, hooks)[1]
            q.append(torch.stack([cache[hook_name("q", n)][each, asks] for n in layers]))
            k.append(torch.stack([cache[hook_name("k", n)][each, told] for n in layers]))
            patterns = [cache[hook_name("pattern", n)][each, :, asks, told] for n in layers]
            seen.append(torch.stack(patterns).sum(dim=1))
        scores.append(einsum(torch.stack(q), torch.stack(k), "i l n h d, j l n h d -> l h i j"))
        attention.append(torch.stack(seen, dim=-1))
    table, shares = (
        torch.stack(parts).sum(dim=0).float().cpu().numpy() / len(twins)
        for parts in (scores, attention)
    )
    held_out = list(condition_of(model).split.held_out_digits)
    return MatchResult(table / model.cfg.d_head**0.5, shares, held_out)
