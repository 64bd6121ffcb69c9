"""Four explanations of a failure on a held-out digit, each with a test of its own."""

import textwrap
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sudoku_interp.diagnosis.records import Hypothesis
from sudoku_interp.engine import statistics
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.sites import Site, make_sites
from sudoku_interp.errors import InputError
from sudoku_interp.methods.activation_patching import twin_difference, twin_effects
from sudoku_interp.methods.attention_knockout import knocked_out
from sudoku_interp.methods.attention_score_patching import patch_attention_to_digit
from sudoku_interp.methods.cross_task_patching import naked_twins, twin_gap
from sudoku_interp.methods.prompt_ablation import in_context
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.record import condition_of
from sudoku_interp.plotting import style
from sudoku_interp.sudoku.puzzles import require_fresh
from sudoku_interp.tasks.formats import HIDDEN_SINGLE
from sudoku_interp.tasks.twins import Twins, check_twins

#: A hypothesis is supported if its interval lies above this share, and refuted if below.
HALF = 0.5
_MOST_HEADS = 3

Values = Float[np.ndarray, "n"]
Head = tuple[int, int]


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisResult(Result):
    """The share of a failure that each of the four hypotheses explains."""

    digit: int
    gap: statistics.Estimate
    rows: list[Hypothesis]

    @property
    def supported(self) -> list[str]:
        """The hypotheses whose whole interval lies above half."""
        return [row["hypothesis"] for row in self.rows if row["verdict"] == "supported"]

    def to_frame(self) -> pd.DataFrame:
        nothing = dict.fromkeys(("value", "low", "high"), np.nan)
        return pd.DataFrame(
            {
                "hypothesis": row["hypothesis"],
                "verdict": row["verdict"],
                "test": row["test"],
                **(row["share"] or nothing),
            }
            for row in self.rows
        )

    def plot(self, *, ax: Axes | None = None) -> Figure:
        return plot_hypotheses(self, ax)


def _names(heads: list[Head]) -> str:
    return ", ".join(f"L{layer}H{head}" for layer, head in heads)


def _every_head(model: HookedSudokuTransformer) -> list[Head]:
    return [(s.layer, s.head or 0) for s in make_sites(model, "readout", "pattern")]


def _lost_blind(
    model: HookedSudokuTransformer, twins: Twins, groups: list[list[Head]]
) -> Float[np.ndarray, "group n"]:
    """The twin difference lost when these heads cannot see the blocker's cell."""
    sites = [[Site("pattern", n, "text", head) for n, head in group] for group in groups]
    plain, *blind = knocked_out(model, twins, sites, "blocker")
    return np.asarray(plain - np.array(blind))


def _finders(model: HookedSudokuTransformer, twins: Twins) -> list[Head]:
    """The heads through which most is known of the blocker: the best, and any half as good."""
    heads = _every_head(model)
    lost = _lost_blind(model, twins, [[head] for head in heads]).mean(axis=1)
    best = np.argsort(-lost, kind="stable")[:_MOST_HEADS]
    return [heads[i] for i in best if i == best[0] or lost[i] >= lost.max() / 2]


def _row(name: str, test: str, values: Values, whole: Values, twins: Twins) -> Hypothesis:
    share, verdict = None, "untested"
    if whole.mean() > 0 and statistics.is_clear(whole, twins.puzzles):
        share = statistics.as_estimate(statistics.share_interval(values, whole, twins.puzzles))
        is_sure = share["low"] > HALF or share["high"] < HALF
        verdict = ("supported" if share["low"] > HALF else "refuted") if is_sure else "unclear"
    return {"hypothesis": name, "test": test, "share": share, "verdict": verdict}


def weigh_hypotheses(
    model: HookedSudokuTransformer, twins: Twins, fresh: Twins, digit: int
) -> HypothesisResult:
    """Return the evidence for addressing, transport, matching and context, for one digit.

    Heads and layers are chosen on `twins`, and measured on `fresh`. Several hypotheses may hold.

    Each gets a share of the failure:

    - Addressing is the gap regained when heads, up to the best layer, give the digit's token the
      odds that they give it in a Naked Single. Both twins get the same shift.
    - Transport is the gap regained from the Naked Single's values at that token.
    - Matching starts from what the Naked Single loses when its best heads cannot see the blocker.
      It is the part of that which trained Hidden Singles do not lose.
    - Context is the gap regained by masking the task's words.

    A hypothesis is "supported" if its interval lies above half, "refuted" as the main cause if it
    lies below, and otherwise "unclear". With no clear gap it is "untested". Causes that act only
    together get low shares each.
    """
    twins, fresh = (check_twins(each)[each.order].with_digit(digit) for each in (twins, fresh))
    require_fresh(twins.blocked.grids, fresh.blocked.grids, ("twins", "fresh"))
    if {twins.blocked.format, fresh.blocked.format} != {HIDDEN_SINGLE}:
        raise InputError("both sets of twins must be Hidden Singles.")
    naked, plain = naked_twins(model, fresh), twin_difference(model, fresh)
    gap = twin_gap(model, fresh)

    depth = int(
        patch_attention_to_digit(model, twins, naked_twins(model, twins)).mean(axis=1).argmax()
    )
    looking = patch_attention_to_digit(model, fresh, naked)[depth]

    values = [Site("v", layer, "candidate") for layer in range(model.cfg.n_layers)]
    (carried,) = twin_effects(model, naked, fresh, [values])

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


def plot_hypotheses(result: HypothesisResult, ax: Axes | None = None) -> Figure:
    axes = style.one_panel(8.5, 1.2 + 0.55 * len(result.rows), ax)
    for y, row in enumerate(result.rows):
        if share := row["share"]:
            colour = style.TRAINED if row["verdict"] == "supported" else style.FAINT
            axes.barh(y, 100 * share["value"], 0.6, color=colour)
            axes.hlines(y, 100 * share["low"], 100 * share["high"], style.INK)
    labels = [f"{row['hypothesis']}: {row['verdict']}" for row in result.rows]
    axes.set_yticks(range(len(labels)), labels)
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel="share, %")
    axes.set_xlim(min(0, axes.get_xlim()[0]), max(100, axes.get_xlim()[1]))
    axes.axvline(100 * HALF, color=style.INK, ls=":", lw=1)
    tests = [textwrap.fill(row["test"], 42) for row in result.rows]
    axes.secondary_yaxis("right").set_yticks(range(len(tests)), tests, size=8)
    axes.set_title(f"Digit {result.digit}: a gap of {result.gap['value']:.1f} logits", size=11)
    return style.whole(axes)
