"""Which edges, or which subspace, carry the gap between a Naked Single and a Hidden Single?"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import run_on_each

import sudoku_interp as si

#: Written before this was run on seeds 0, 1 or 4. Seed 3 had been used to develop the methods.
#: The subspace that is fitted across tasks was added once seed 0 had missed the aim without it.
PREDICTIONS = {
    "edges": "In every failing case, 20 edges keep 80% of the gap on fresh puzzles.",
    "entry": "In seeds 0, 1 and 4, most of the layout's effect enters at keys after the first "
    "layer, which is why patching one first-layer head does not recover it.",
    "subspace": "The digit's subspace, fitted on Naked Singles alone, regains 80% of the gap in "
    "seeds 2 and 3, and less than that in seeds 0, 1 and 4.",
}
MOST_EDGES, REFINED, RANK = 20, 40, 5


def _condition(model: si.HookedSudokuTransformer) -> si.Condition:
    condition = model.provenance.condition if model.provenance else None
    if not condition or not condition.split.held_out_digits or not condition.has_subtasks:
        raise si.InputError("this model holds out no digits, or has no Naked Singles.")
    return condition


def _subspaces(model: si.HookedSudokuTransformer, n: int, seed: int, across: bool) -> list[si.Site]:
    """Return the digit's subspace at the words, before each layer but the first.

    It is fitted on Naked Singles alone, or `across` tasks: from Naked into Hidden Singles.
    """

    def pairs(pool: Any, problems: int, size: int) -> si.Counterfactuals:
        hidden = si.hidden_singles(problems, seed=seed, pool=pool)
        naked = hidden.as_naked_singles(_condition(model).naked_layout)
        return si.make_counterfactuals("candidate", hidden if across else naked, size, donors=naked)

    train, test = pairs("train", 40 * n + 400, 12 * n), pairs("validation", 400, 8)
    sites = [si.Site("resid_pre", layer, "text") for layer in range(1, model.cfg.n_layers)]
    options: dict[str, Any] = {"rank": RANK, "epochs": 12, "random_weights": False}
    return [si.find_subspace(model, site, train, {"": test}, **options).site for site in sites]


def _regained(
    model: si.HookedSudokuTransformer, sites: list[si.Site], twins: si.Twins, fresh: si.Twins
) -> dict[str, Any]:
    """Return the share of the gap that the best of these subspaces regains on fresh twins."""
    form = _condition(model).naked_layout, _condition(model).naked_lines
    naked, test = (each.as_naked_singles(*form) for each in (twins, fresh))
    search = si.patch_twins(model, naked, twins, sites)
    assert search.leakage is not None
    best = sites[int((search.effect - search.leakage)[0].mean(axis=1).argmax())]
    random = replace(best, subspace=np.random.default_rng(0).normal(size=np.shape(best.subspace)))
    found, control = (
        si.patch_twins(model, test, fresh, [best, random]).to_frame().to_dict("records")
    )
    shares = {
        key: found[key] for key in ("layer", "repair", "repair_low", "repair_high", "leakage")
    }
    return shares | {"random": control["repair"]}


def measure(
    model: si.HookedSudokuTransformer, out: Path, n: int = 32, seed: int = 0
) -> pd.DataFrame:
    """Return a row for each held-out digit. All choices are scored on fresh puzzles."""
    held_out = _condition(model).split.held_out_digits
    search, fresh = si.make_twins(n, seed=3 * seed + 1), si.make_twins(2 * n, seed=3 * seed + 2)
    subspaces = {
        name: _subspaces(model, n, 3 * seed, name == "across") for name in ("naked", "across")
    }
    rows = []
    for digit in held_out:
        twins, test = search.with_digit(digit), fresh.with_digit(digit)
        sizes = [3, 5, 7, 10, 15, MOST_EDGES, 30, 50, 100, 200, 500]
        edges = si.trace_edges(
            model,
            twins,
            test,
            contrast="layout",
            ranking="gradients",
            refine=REFINED,
            sizes=sizes,
            random=1,
        )
        edges.plot(MOST_EDGES).savefig(out / f"edges-digit-{digit}.png", dpi=90)
        (out / f"edges-digit-{digit}.json").write_text(edges.to_json(MOST_EDGES))
        curve, table = edges.curve.set_index("edges"), edges.to_frame()
        entries = table[table["sender"] == "embed"]
        later_keys = entries["receiver"].str.fullmatch(r"L[1-9]\d*H\d+ K")
        first_layer = entries["receiver"].str.match(r"L0H")
        gap = curve["value"].iloc[-1] - curve["value"].iloc[0]

        regained = {
            f"{name}_{key}": value
            for name, sites in subspaces.items()
            for key, value in _regained(model, sites, twins, test).items()
        }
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
                **regained,
                "circuit": "; ".join(edges.circuit(MOST_EDGES)),
            }
        )
    return pd.DataFrame(rows)


if __name__ == "__main__":
    run_on_each(measure)
