"""Experiment 2. Is it the digit's position, or the words before it, that breaks a held-out digit?

Every altered prompt is new to the model for all digits, so trained ones are the control.
"""

from pathlib import Path

import pandas as pd
from common import run_on_each
from findings import Findings, Model

import sudoku_interp as si


def measure(model: Model, out: Path, n: int = 64, sample_seed: int = 0) -> pd.DataFrame:
    found = Findings(model)
    result = si.cross_contexts(model, si.make_twins(n, line=None, seed=sample_seed))
    for row in result.to_frame().to_dict("records"):
        numbers = row["twin_difference"], row["low"], row["high"]
        found.add("twin difference", f"{row['place']}, {row['words']}", row["digit"], *numbers)
    result.plot().savefig(out / "contexts.png")
    return found.frame()


if __name__ == "__main__":
    run_on_each(measure)
