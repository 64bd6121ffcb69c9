"""Which edges, or which subspace, carry the gap between a Naked Single and a Hidden Single?"""

from pathlib import Path

import pandas as pd
from common import run_on_each

import sudoku_interp as si

#: Written before this was run on seeds 0, 1 or 4. Seed 3 had been used to develop the methods.
PREDICTIONS = {
    "edges": "In every failing case, 20 edges keep 80% of the gap on fresh puzzles.",
    "entry": "In seeds 0, 1 and 4, most of the layout's effect enters at keys after the first "
    "layer, which is why patching one first-layer head does not recover it.",
    "subspace": "The digit's subspace, fitted on Naked Singles alone, regains 80% of the gap in "
    "seeds 2 and 3, and less than that in seeds 0, 1 and 4.",
}
MOST_EDGES, REFINED, RANK = 20, 50, 5


def _subspaces(model: si.HookedSudokuTransformer, n: int, seed: int) -> list[si.Site]:
    """Return the digit's subspace at the words, before each layer but the first."""
    condition = model.provenance.condition  # type: ignore[union-attr]
    problems = si.hidden_singles(40 * n, seed=seed, pool="train")
    naked = problems.as_naked_singles(condition.naked_layout)
    train, test = (si.make_counterfactuals("candidate", naked, size) for size in (8 * n, 8))
    sites = [si.Site("resid_pre", layer, "text") for layer in range(1, model.cfg.n_layers)]
    options = {"rank": RANK, "epochs": 12, "random_weights": False}
    return [si.find_subspace(model, site, train, {"": test}, **options).site for site in sites]  # type: ignore[arg-type]


def measure(
    model: si.HookedSudokuTransformer, out: Path, n: int = 48, seed: int = 0
) -> pd.DataFrame:
    """Return a row for each held-out digit. All choices are scored on fresh puzzles."""
    if not model.provenance or not model.provenance.condition.split.held_out_digits:
        raise si.InputError("this model holds out no digits.")
    search, fresh = si.make_twins(n, seed=3 * seed + 1), si.make_twins(2 * n, seed=3 * seed + 2)
    subspaces, rows = _subspaces(model, n, 3 * seed), []
    for digit in model.provenance.condition.split.held_out_digits:
        twins, test = search.with_digit(digit), fresh.with_digit(digit)
        sizes = [3, 5, 7, 10, 15, MOST_EDGES, 30, 50, 100]
        edges = si.trace_edges(model, twins, test, contrast="layout", refine=REFINED, sizes=sizes)
        edges.plot(MOST_EDGES).savefig(out / f"edges-digit-{digit}.png", dpi=90)
        (out / f"edges-digit-{digit}.json").write_text(edges.to_json(MOST_EDGES))
        curve, table = edges.curve.set_index("edges"), edges.to_frame()
        entries = table[table["sender"] == "embed"]
        later_keys = entries["receiver"].str.fullmatch(r"L[1-9]\d*H\d+ K")
        first_layer = entries["receiver"].str.match(r"L0H")
        gap = curve["value"].iloc[-1] - curve["value"].iloc[0]

        chosen, scored = (
            si.patch_naked_into_hidden(model, each, subspaces).to_frame()[: len(subspaces)]
            for each in (twins, test)
        )
        best = scored.iloc[int(chosen["repair"].fillna(0).argmax())]
        kept = curve.loc[MOST_EDGES]
        rows.append(
            {
                "digit": digit,
                "hidden": curve["value"].iloc[0],
                "naked": curve["value"].iloc[-1],
                **{
                    f"edges_{name}": kept[name]
                    for name in ("faithfulness", "low", "high", "random")
                },
                "edges_for_80": edges.smallest(0.8),
                "enters_at_first_layer": entries["attribution"][first_layer].sum() / gap,
                "enters_at_later_keys": entries["attribution"][later_keys].sum() / gap,
                "enters_at_embeddings": entries["attribution"].sum() / gap,
                "subspace": best["site"],
                **{
                    f"subspace_{k}": best[k]
                    for k in ("repair", "repair_low", "repair_high", "leakage")
                },
                "circuit": "; ".join(edges.circuit(MOST_EDGES)),
            }
        )
    return pd.DataFrame(rows)


if __name__ == "__main__":
    run_on_each(measure)
