"""Experiment 3. What differs between aligned and misaligned Naked Singles?

The model has seen one layout only, so a trained digit stands beside the held-out ones.
"""

from pathlib import Path

import pandas as pd
from common import run_on_each
from findings import Findings, Model

import sudoku_interp as si

VARIANTS = {
    ("early", "masked"): "unpadded",
    ("late", "masked"): "shifted, pads masked",
    ("early", "pads"): "not shifted, pads visible",
    ("late", "pads"): "padded",
}


def measure(model: Model, out: Path, n: int = 16, sample_seed: int = 0) -> pd.DataFrame:
    found = Findings(model)
    digits = (found.trained[0], *found.held_out)
    twins, fresh = (si.make_twins(k * n, seed=(sample_seed, k)) for k in (1, 3))
    for row in si.cross_contexts(model, fresh, digits).to_frame().to_dict("records"):
        if name := VARIANTS.get((row["place"], row["words"])):
            numbers = row["twin_difference"], row["low"], row["high"]
            found.add("twin difference", name, row["digit"], *numbers)
    for digit in digits:
        sweep = si.patch_layouts(model, twins.with_digit(digit))
        sweep.plot().savefig(out / f"digit-{digit}.png")
        frame = sweep.to_frame().iloc[: len(sweep.groups)].dropna(subset="repair")
        if best := [sweep.groups[i] for i in frame.groupby("kind")["repair"].idxmax()]:
            again = si.patch_layouts(model, fresh.with_digit(digit), best)
            for row in again.to_frame().to_dict("records"):
                label = f"best of its kind, {row['direction']}"
                found.column(label, row["site"], digit, row, "repair")
    found.draw(out / "layouts.png")
    return found.frame()


if __name__ == "__main__":
    run_on_each(measure)
