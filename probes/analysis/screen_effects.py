"""Estimate each factor's effect on strict held-out accuracy from the screen's finished runs.

An effect is the accuracy under a factor's other reading minus that under ours, in points. It is a
least-squares estimate with a mean for each condition and one interaction, and its interval is
Student's at 95%.
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from sudoku_interp.storage.files import read_json

ROOT = Path(__file__).parent.parent
DESIGN = runpy.run_path(str(ROOT / "sweeps/screen.py"))
RESPONSES = {"final_answer": "final answer", "whole_sequence": "whole sequence"}
#: The design balances the factors and the conditions in each block of this many runs.
BLOCK = 16
#: Fewer residual degrees of freedom than this give an interval too wide to draw.
_FEWEST_SPARE = 4
#: A digit with its own embedding makes a model write the wrong question word, unless it is given.
#: This term is how much more the embedding gains with the word supplied than without.
INTERACTION = "own_digits with question"
_LABELS = {name: factor.label for name, factor in DESIGN["FACTORS"].items()} | {
    INTERACTION: "interaction of the first two"
}


def read_runs(folder: Path) -> pd.DataFrame:
    """Return a row for each finished run, with both responses and how far its training got."""
    rows = []
    for path in sorted((folder / "records").glob("*.json")):
        record = read_json(path, "sweep-job")
        scores = pd.DataFrame(record["columns"]).query("part == 'all'").set_index("set")
        held_out, within = (scores.T[name] for name in ("held_out", "within"))
        run = record["labels"]["seed"] - DESIGN["FIRST_SEED"]
        responses = [100 * held_out[name] for name in RESPONSES]
        training = 100 * within["whole_sequence"], within["updates"]
        rows.append([run, record["labels"]["condition"], *responses, *training])
    return pd.DataFrame(rows, columns=["run", "condition", *RESPONSES, "within", "updates"])


def readings_of(runs: pd.DataFrame) -> pd.DataFrame:
    """Return a column for each factor, which is true where a run took its other reading."""
    factors = pd.DataFrame(
        map(DESIGN["levels"], runs["run"]), runs.index, list(DESIGN["FACTORS"]), dtype=bool
    )
    for name in factors:
        factors[name] &= runs["condition"].isin(list(DESIGN["FACTORS"][name].settings))
    return factors


def terms_of(readings: pd.DataFrame) -> pd.DataFrame:
    """Return each factor as minus or plus a half, and the interaction as a product of two."""
    terms = readings - 0.5
    return terms.assign(**{INTERACTION: terms["own_digits"] * terms["question"]})


def _fit(runs: pd.DataFrame, response: str) -> pd.DataFrame:
    """Return each factor's effect in these runs, or no rows if they cannot settle them all."""
    factors = readings_of(runs)
    factors = terms_of(factors.loc[:, factors.any()])
    x = pd.concat([factors, pd.get_dummies(runs["condition"])], axis=1).to_numpy(float)
    spare = len(x) - x.shape[1]
    if spare < _FEWEST_SPARE or np.linalg.matrix_rank(x) < x.shape[1]:
        return pd.DataFrame()
    inverse, y = np.linalg.inv(x.T @ x), runs[response].to_numpy(float)
    effect = inverse @ x.T @ y
    variance = np.square(y - x @ effect).sum() / spare
    half = stats.t.ppf(0.975, spare) * np.sqrt(variance * inverse.diagonal())
    found = pd.DataFrame({"effect": effect, "low": effect - half, "high": effect + half})
    return found[: factors.shape[1]].assign(factor=factors.columns, runs=len(runs))


def _in_complete_blocks(runs: pd.DataFrame) -> pd.DataFrame:
    return runs[runs.groupby(runs["run"] // BLOCK)["run"].transform("size") == BLOCK]


def means(runs: pd.DataFrame) -> pd.DataFrame:
    """Return each condition's mean scores under the four readings of the interacting factors."""
    runs = _in_complete_blocks(runs)
    groups = runs.join(readings_of(runs)).groupby(["own_digits", "question", "condition"])
    return groups[list(RESPONSES)].mean().assign(runs=groups.size()).reset_index()


def effects(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the effects over all conditions and in each, from the blocks that are complete."""
    runs = _in_complete_blocks(runs)
    groups = [("all conditions", runs), *runs.groupby("condition", sort=False)] if len(runs) else []
    fits = [
        _fit(group, response).assign(condition=name, response=response)
        for name, group in groups
        for response in RESPONSES
    ]
    if not (fits := [fit for fit in fits if len(fit)]):
        raise ValueError(
            f"the effects need two complete blocks of {BLOCK} runs, "
            f"and the screen has {len(runs) // BLOCK}."
        )
    return pd.concat(fits)[["condition", "response", "factor", "runs", "effect", "low", "high"]]


def draw(table: pd.DataFrame) -> Figure:
    panels, names = table.groupby("condition", sort=False), list(_LABELS)
    figure = Figure(figsize=(4 + 2.2 * len(panels), 4.5), layout="constrained")
    grid = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (condition, rows) in zip(grid, panels, strict=True):
        for offset, (response, label) in zip((-0.15, 0.15), RESPONSES.items(), strict=True):
            some = rows[rows["response"] == response]
            places, half = some["factor"].map(names.index) + offset, some["high"] - some["effect"]
            axes.errorbar(some["effect"], places, xerr=half, fmt="o", markersize=4, label=label)
        axes.axvline(0, color="grey", linewidth=0.8)
        axes.set_title(f"{condition}\n{rows['runs'].max()} runs", fontsize=10)
    grid[0].set_yticks(range(len(names)), list(_LABELS.values()))
    grid[0].invert_yaxis()
    grid[0].locator_params(axis="x", nbins=7, steps=[1, 2, 5, 10])
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.supxlabel("change in strict held-out accuracy, in points", fontsize=10)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", type=Path, default=ROOT / "results/screen")
    parser.add_argument("--out", type=Path, default=ROOT / "results/screen-summary")
    args = parser.parse_args()
    runs = read_runs(args.sweep)
    args.out.mkdir(parents=True, exist_ok=True)
    runs.join(readings_of(runs)).round(1).to_csv(args.out / "runs.csv", index=False)
    try:
        table = effects(runs)
    except ValueError as error:
        parser.error(f"{args.out / 'runs.csv'} lists the runs, but {error}")
    table.round(1).to_csv(args.out / "effects.csv", index=False)
    means(runs).round(1).to_csv(args.out / "means.csv", index=False)
    draw(table).savefig(args.out / "effects.png", dpi=110)
    print(table.round(1).to_string(index=False))


if __name__ == "__main__":
    main()
