"""Experiment 5. Which heads treat digits unequally?

Grid and prompt rotate together, so every digit gets the same problems.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from common import run_on_each
from findings import DIGITS, Findings, Model

import sudoku_interp as si

LISTED = 4


def add_ablations(found: Findings, model: Model, out: Path, n: int, seed: int) -> None:
    result = si.digit_rotation(model, si.hidden_singles(n, seed=seed), ["resample"], seed=seed)
    result.plot("margin").savefig(out / "ablation.png")
    frame = result.to_frame().query("ablation == 'resample'")
    spread = frame.groupby(["layer", "head"])["margin_change"].transform(np.ptp)
    for row in frame.loc[spread.nlargest(6 * LISTED).index].to_dict("records"):
        head = f"L{row['layer']}H{row['head']}"
        found.column("margin when resampled", head, row["digit"], row, "margin_change")


def add_tables(found: Findings, model: Model, out: Path, twins: si.Twins) -> None:
    sides = {"Hidden Single": twins, "Naked Single": found.naked(twins)}
    tables = {task: si.match_digits(model, side) for task, side in sides.items()}
    most = np.max([table.preference.max(axis=2) for table in tables.values()], axis=0)
    for index in np.argsort(-most.ravel())[:LISTED]:
        layer, head = divmod(int(index), model.cfg.n_heads)
        for task, table in tables.items():
            for digit, value in zip(DIGITS, table.preference[layer, head], strict=True):
                found.add("preference for own digit", f"L{layer}H{head}, {task}", digit, value)
    for task, table in tables.items():
        table.plot().savefig(out / f"matching-{task.split()[0].lower()}.png")


def add_steering(found: Findings, model: Model, twins: si.Twins, fresh: si.Twins) -> None:
    probes: dict[str, Callable[..., si.PatchResult]] = {
        "knocked off the digit": si.knock_out,
        "forced onto the digit": si.force_attention,
    }
    for name, digits in zip(probes, ((found.trained[0],), found.held_out), strict=True):
        for digit in digits:
            sweep = probes[name](model, twins.with_digit(digit), "candidate")
            gains = sweep.effect[0].mean(axis=1) * np.sign(sweep.gap.mean())
            best = [sweep.groups[index] for index in np.argsort(-gains)[:2]]
            again = probes[name](model, fresh.with_digit(digit), "candidate", best)
            for row in again.to_frame().to_dict("records"):
                found.column(name, f"L{row['layer']}H{row['head']}", digit, row, "recovery")


def measure(model: Model, out: Path, n: int = 48, sample_seed: int = 0) -> pd.DataFrame:
    found = Findings(model)
    twins = si.make_twins(max(2, n // 3), line=None, seed=(sample_seed, 0))
    fresh = si.make_twins(n, line=None, seed=(sample_seed, 1))
    add_ablations(found, model, out, n, sample_seed)
    add_tables(found, model, out, fresh)
    add_steering(found, model, twins, fresh)
    found.draw(out / "heads.png")
    return found.frame()


if __name__ == "__main__":
    run_on_each(measure)
