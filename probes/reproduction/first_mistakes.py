"""The kind of token at which a model's replies on held-out problems first go wrong."""

import pandas as pd

import sudoku_interp as si
from sudoku_interp.diagnosis.mistakes import first_mistakes


def measure(model: si.HookedSudokuTransformer, n: int = 2000) -> pd.DataFrame:
    assert model.provenance is not None
    found = first_mistakes(model, si.hidden_singles(n, model.provenance.condition.split.held_out))
    counts = {"nowhere": n - found["wrong"], **found["by_kind"]}
    return pd.DataFrame({"first_wrong_at": list(counts), "replies": list(counts.values())})
