"""Do a Hidden Single and a Naked Single carry the digit in the same subspace?"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import sudoku_interp as si

#: Written before any two of these subspaces had been compared.
PREDICTIONS = {
    "shared": "In every model the two subspaces overlap by more than a half, where chance is 2%.",
    "overlap": "Over all shipped digits models, the overlap predicts held-out accuracy "
    "(Spearman's correlation is 0.5 or more).",
    "transfer": "So does the interchange accuracy of the Naked Single's subspace on held-out "
    "Hidden Singles.",
}
SITE, PAIRS = si.Site("resid_pre", 1, "text"), 320
OUT = Path(__file__).parent.parent / "results" / "digit-subspaces"


def measure(model: si.HookedSudokuTransformer, n: int, seed: int) -> pd.DataFrame:
    """Fit a subspace on each task's trained digits, and test both on fresh puzzles."""
    record = model.provenance
    assert record is not None
    split, layout = record.condition.split, record.condition.naked_layout
    trained = si.hidden_singles(5 * n + 400, split.trained, seed=seed, pool="train")
    fresh, held_out = (
        si.hidden_singles(2 * n + 400, scope, seed=seed)
        for scope in (split.trained, split.held_out)
    )

    def pairs(problems: si.Problems, count: int, is_naked: bool = False) -> si.Counterfactuals:
        if is_naked:
            lines = problems.cells[:, : record.condition.naked_lines]
            problems = si.Problems.about_cells(layout, problems.grids, problems.digits, lines)
        return si.make_counterfactuals("candidate", problems, count, seed=seed)

    size = max(8, 3 * n // 10)
    tests = {"hidden": pairs(fresh, size), "naked": pairs(fresh, size, True)}
    more = {"held out": pairs(held_out, size)}
    # Four trained digits differ in three dimensions.
    rank = len(split.trained.digits) - 1
    found = {
        task: si.find_subspace(
            model,
            SITE,
            pairs(trained, n, task == "naked"),
            tests | more if task == "naked" else tests,
            rank=rank,
            epochs=12,
            random_weights=False,
            seed=seed + index,
        )
        for index, task in enumerate(tests)
    }
    row = {"held_out": record.scores["usual_held_out"]["whole_sequence"]}
    row |= found["hidden"].overlap(found["naked"])
    for task, result in found.items():
        accuracy = result.to_frame().set_index(["patch", "test"])["accuracy"]
        row |= {f"{task} on {test}": accuracy["learned subspace", test] for test in result.tests}
    row["random on hidden"] = accuracy["random subspace", "hidden"]
    # Added after the first models: a subspace of the trained digits need not hold the others.
    every = pairs(si.hidden_singles(5 * n + 400, seed=seed, pool="train"), n, True)
    whole = si.find_subspace(model, SITE, every, more, epochs=12, random_weights=False, seed=seed)
    accuracy = whole.to_frame().set_index(["patch", "test"])["accuracy"]
    row["six digits on held out"] = accuracy["learned subspace", "held out"]
    return pd.DataFrame([row])


def correlations(table: pd.DataFrame, resamples: int = 2000) -> pd.DataFrame:
    """Return each measure's rank correlation with held-out accuracy, resampling whole models."""
    measures = table[["held_out", "overlap", "naked on held out", "six digits on held out"]]

    def spearman(rows: pd.DataFrame) -> pd.Series:
        return rows.corr("spearman")["held_out"].drop("held_out")

    rng = np.random.default_rng(0)
    drawn = pd.DataFrame(
        [
            spearman(measures.sample(frac=1, replace=True, random_state=rng))
            for _ in range(resamples)
        ]
    )
    found = {"spearman": spearman(measures), "low": drawn.quantile(0.025)}
    return pd.DataFrame(found | {"high": drawn.quantile(0.975), "models": len(table)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=OUT, help="the output folder")
    out, tables = parser.parse_args().out, []
    for shipped in si.shipped_models():
        condition, seed = shipped.provenance.condition, shipped.provenance.seed
        is_narrow = shipped.recipe in ("fast-1", "fast-2")
        if is_narrow and condition.split.held_out_digits and condition.has_subtasks:
            model = si.HookedSudokuTransformer.from_pretrained(shipped.path)
            labels = {"condition": [condition.name], "recipe": [shipped.recipe], "seed": [seed]}
            tables.append(pd.DataFrame(labels).join(measure(model, PAIRS, seed=0)))
    out.mkdir(parents=True, exist_ok=True)
    table = pd.concat(tables, ignore_index=True)
    table.to_csv(out / "digit_subspaces.csv", index=False, float_format="%.4g")
    found = correlations(table)
    found.to_csv(out / "correlations.csv", index_label="measure", float_format="%.3g")
    print(found.round(2))


if __name__ == "__main__":
    main()
