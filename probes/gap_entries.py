"""At which inputs does the change of layout enter, if everything after them is left to respond?

`gap_edges.py` keeps a few edges and holds every other at its value in the Hidden Single, so its
circuits must also hold the whole path to the logits. Here only edges from the embeddings are
chosen, and all others stay live. This was written after seeing those results, with no prediction.
"""

from pathlib import Path

import pandas as pd
from common import run_on_each
from matplotlib.figure import Figure

import sudoku_interp as si

MOST_EDGES, FEW_EDGES = 20, 3


def measure(
    model: si.HookedSudokuTransformer, out: Path, n: int = 32, seed: int = 0
) -> pd.DataFrame:
    """Return a row for each held-out digit. Every choice is scored on fresh puzzles."""
    if not model.provenance or not model.provenance.condition.split.held_out_digits:
        raise si.InputError("this model holds out no digits.")
    search, fresh = si.make_twins(n, seed=3 * seed + 1), si.make_twins(2 * n, seed=3 * seed + 2)
    rows = []
    for digit in model.provenance.condition.split.held_out_digits:
        twins, test = search.with_digit(digit), fresh.with_digit(digit)
        table = si.trace_edges(
            model, twins, test, contrast="layout", ranking="gradients", sizes=[1], random=1
        ).to_frame()
        is_entry = table["sender"] == "embed"
        entries = table[is_entry].sort_values("attribution", ascending=False)["edge"]
        choices = {
            "few": entries[:FEW_EDGES],
            "most": entries[:MOST_EDGES],
            "random": entries.sample(MOST_EDGES, random_state=seed + digit),
        }
        row: dict[str, object] = {"digit": digit}
        for name, chosen in choices.items():
            kept = si.run_edges(
                model, test, [*chosen, *table["edge"][~is_entry]], contrast="layout"
            )
            row |= {name: kept["value"], f"{name}_low": kept["low"], f"{name}_high": kept["high"]}
        rows.append(row | {"of": len(entries), "edges": "; ".join(choices["most"])})
    found, figure = pd.DataFrame(rows), Figure(figsize=(6, 3), layout="constrained")
    names = [f"best {FEW_EDGES}", f"best {MOST_EDGES}", f"random {MOST_EDGES}"]
    shares = found.set_index("digit")[list(choices)].set_axis(names, axis=1)
    shares.plot.bar(ax=figure.subplots(), ylabel="share of the gap", rot=0)
    figure.savefig(out / "entries.png", dpi=90)
    return found


if __name__ == "__main__":
    run_on_each(measure)
