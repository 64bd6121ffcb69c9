"""Two checks of `routes.py`: the digit's own token, and the copy with no wrong digit beside it.

These measures were added after that sweep had been seen, so no prediction rests on them.
"""

import numpy as np
import pandas as pd
from routes import AFTER, EXTRA, Model, after_the_digit, from_naked, hidden_from, summarised

import sudoku_interp as si

FIRST_LAYER = [si.Site("pattern", 0, "candidate"), *after_the_digit("pattern", 0)]
#: Every head at the words of the line under study.
IN_LINE = [si.Site("pattern", layer, role) for layer in range(3) for role in AFTER[1:]]
PATCHES = {
    "first layer attends as in the Naked Single, from the digit on": FIRST_LAYER,
    "digit's own stream from the Naked Single": [
        si.Site("resid_pre", layer, "candidate") for layer in (1, 2)
    ],
}


def measure(model: Model, n: int = 40, sample_seed: int = 0) -> pd.DataFrame:
    assert model.provenance is not None
    condition = model.provenance.condition
    line = None if condition.naked_lines > 1 else 1
    fresh = si.make_twins(n, condition.split.trained, line=line, seed=2 * sample_seed + 1)
    form = condition.naked_layout, condition.naked_lines
    rows = []
    for digit in condition.split.held_out_digits:
        twins = fresh.with_digit(digit)
        naked = twins.as_naked_singles(*form)
        found = from_naked(model, twins, naked, PATCHES)
        found["extra words hidden from the first layer, from the digit on"] = hidden_from(
            model, twins, EXTRA, FIRST_LAYER
        )
        rows += [{"digit": str(digit), "task": "hidden", **row} for row in summarised(found)]
        found = {"digit hidden from the line": hidden_from(model, naked, ["candidate"], IN_LINE)}
        rows += [{"digit": str(digit), "task": "naked", **row} for row in summarised(found)]
    for digit in range(1, 7):
        twins = fresh[: n // 4 + 1].with_digit(digit)
        for task, each in (("hidden", twins), ("naked", twins.as_naked_singles(*form))):
            frame = si.attention_patterns(model, each, "question", to=["candidate"]).to_frame()
            total = np.sum(frame[frame["layer"] == 0]["attention"])
            name = "first layer's attention from question on the digit, summed over heads"
            rows.append({"digit": str(digit), "task": task, "measure": name, "value": total})
    return pd.DataFrame(rows)
