"""Experiment 6. Does the explanation predict how other training conditions generalise?

Run it on digits-shifted, digits-aligned, digits-spaced and digits-own-tokens, beside
digits-unpadded and digits-padded. sweeps/predictions.toml trains them, and states the predictions.
"""

from pathlib import Path

import pandas as pd
from common import run_on_each
from findings import DIGITS, Findings, Model

import sudoku_interp as si


def measure(model: Model, out: Path, n: int = 2000, sample_seed: int = 0) -> pd.DataFrame:
    found = Findings(model)
    found.accuracy("accuracy", si.evaluate(model, n=n, sample_seed=sample_seed).scores)
    twins = si.make_twins(max(2, n // 20), line=None, seed=sample_seed)
    for digit in DIGITS:
        hidden = twins.with_digit(digit)
        for task, side in (("Hidden Single", hidden), ("Naked Single", found.naked(hidden))):
            found.mean("twin difference", task, digit, si.twin_difference(model, side))
    found.draw(out / "outcome.png")
    return found.frame()


if __name__ == "__main__":
    run_on_each(measure)
