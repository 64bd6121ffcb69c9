"""Four explanations of a failure on a held-out digit, each with a test of its own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from sudoku_interp.errors import InputError
from sudoku_interp.interp import statistics
from sudoku_interp.interp.contexts import in_context
from sudoku_interp.interp.evaluation import condition_of
from sudoku_interp.interp.looking import looking_like
from sudoku_interp.interp.patching import patch_twins, twin_difference
from sudoku_interp.interp.result import Result
from sudoku_interp.interp.sites import Site, make_sites
from sudoku_interp.interp.steering import steered
from sudoku_interp.interp.transfer import naked_twins, twin_gap
from sudoku_interp.interp.twins import Twins
from sudoku_interp.model.hooked import HookedSudokuTransformer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: A hypothesis is supported if its interval lies above this share, and refuted if below.
HALF = 0.5
_MOST_HEADS = 3

Values = Float[np.ndarray, "n"]
Head = tuple[int, int]


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisResult(Result):
    digit: int
    gap: statistics.Estimate
    #: Each has a "hypothesis", its "test" in words, a "share" or None, and a "verdict".
    rows: list[dict[str, Any]]

    @property
    def supported(self) -> list[str]:
        return [row["hypothesis"] for row in self.rows if row["verdict"] == "supported"]

    def to_frame(self) -> pd.DataFrame:
        nothing = dict.fromkeys(("value", "low", "high"), np.nan)
        return pd.DataFrame(
            {key: row[key] for key in ("hypothesis", "verdict", "test")} | (row["share"] or nothing)
            for row in self.rows
        )

    def plot(self) -> Figure:
        from sudoku_interp.views.causes import plot_hypotheses

        return plot_hypotheses(self)


def _names(heads: list[Head]) -> str:
    return ", ".join(f"L{layer}H{head}" for layer, head in heads)


def _every_head(model: HookedSudokuTransformer) -> list[Head]:
    return [(s.layer, s.head or 0) for s in make_sites(model, "readout", "pattern")]


def _lost_blind(
    model: HookedSudokuTransformer, twins: Twins, groups: list[list[Head]]
) -> Float[np.ndarray, "group n"]:
    """The twin difference lost when these heads cannot see the blocker's cell."""
    sites = [[Site("pattern", n, "text", head) for n, head in group] for group in ([], *groups)]
    plain, *blind = steered(model, twins, sites, "blocker", False)
    return np.asarray(plain - np.array(blind))


def _finders(model: HookedSudokuTransformer, twins: Twins) -> list[Head]:
    """The heads through which most is known of the blocker: the best, and any half as good."""
    heads = _every_head(model)
    lost = _lost_blind(model, twins, [[head] for head in heads]).mean(axis=1)
    best = np.argsort(-lost, kind="stable")[:_MOST_HEADS]
    return [heads[i] for i in best if i == best[0] or lost[i] >= lost.max() / 2]


def _row(name: str, test: str, values: Values, whole: Values, twins: Twins) -> dict[str, Any]:
    share, verdict = None, "untested"
    if whole.mean() > 0 and statistics.is_clear(whole, twins.puzzles):
        share = statistics.as_estimate(statistics.share_interval(values, whole, twins.puzzles))
        is_sure = share["low"] > HALF or share["high"] < HALF
        verdict = ("supported" if share["low"] > HALF else "refuted") if is_sure else "unclear"
    return {"hypothesis": name, "test": test, "share": share, "verdict": verdict}


def weigh_hypotheses(
    model: HookedSudokuTransformer, twins: Twins, fresh: Twins, digit: int
) -> HypothesisResult:
    """Test addressing, transport, matching and context for one candidate digit.

    Heads and layers are chosen on `twins`, and measured on `fresh`. Several hypotheses may hold.
    """
    twins, fresh = twins.with_digit(digit), fresh.with_digit(digit)
    if twins.blocked.format.task != "hidden_single" or twins.blocked.format != fresh.blocked.format:
        raise InputError("both sets of twins must be Hidden Singles.")
    naked, plain = naked_twins(model, fresh), twin_difference(model, fresh)
    gap = twin_gap(model, fresh)

    depth = int(looking_like(model, twins, naked_twins(model, twins)).mean(axis=1).argmax())
    looking = looking_like(model, fresh, naked)[depth]

    values = [Site("v", layer, "candidate") for layer in range(model.cfg.n_layers)]
    carried = patch_twins(model, naked, fresh, [values]).effect[0, 0]

    # Trained digits take turns, since each may have heads of its own.
    trained = np.resize(condition_of(model).split.trained.digits, len(fresh)) - digit
    mixed = Twins(fresh.blocked.rotate(trained), fresh.free.rotate(trained), fresh.line)
    finders = _finders(model, naked_twins(model, twins))
    (in_naked,), (in_hidden,) = (_lost_blind(model, side, [finders]) for side in (naked, mixed))
    in_hidden *= twin_difference(model, naked).mean() / (plain + gap).mean()
    if not statistics.is_clear(gap, fresh.puzzles) or gap.mean() < 0:
        in_naked = np.zeros_like(in_naked)

    unworded = in_context(model, fresh, "late", "masked")
    tests = {
        "addressing": (
            f"gap regained from the Naked Single's attention to the digit, up to layer {depth}",
            looking - plain,
        ),
        "transport": ("gap regained from the Naked Single's values at the digit", carried),
        "context": ("gap regained by masking the task words", unworded - plain),
    }
    rows = [_row(name, test, found, gap, fresh) for name, (test, found) in tests.items()]
    unused = f"work of the Naked Single's {_names(finders)} that trained Hidden Singles do without"
    rows.insert(2, _row("matching", unused, in_naked - in_hidden, in_naked, fresh))
    estimate = statistics.as_estimate(statistics.mean_interval(gap, fresh.puzzles))
    return HypothesisResult(int(digit), estimate, rows)
