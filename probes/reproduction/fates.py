"""Is a run's fate set by its first weights or by its data, and from which update can it be told?"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd

import sudoku_interp as si
from sudoku_interp.storage.files import read_json
from sudoku_interp.storage.shipped import SNAPSHOTS, run_snapshots

#: Written before any run of fates.toml was trained.
PREDICTIONS = {
    "repeats": "Trained again, seed 5 passes 85% on held-out digits and seed 9 stays under 50%.",
    "weights": "The first weights explain more than half of the variance in held-out accuracy.",
    "early": "From update 1,000 on, the held-out twin difference ranks the runs as they end "
    "(Spearman's correlation is 0.7 or more).",
}
RESULTS = Path(__file__).parent / "results" / "fates"
SEEDS = ["seed", "data_seed"]
TWINS, SHIPPED = 64, 10
#: The study's best and worst seeds, which were picked before they were trained again.
SHIPPED_SEEDS = (5, 9)


def final_scores(folder: Path) -> pd.DataFrame:
    """Return the held-out accuracy of each run that is recorded in a folder."""
    rows = []
    for path in sorted(folder.glob("*.json")):
        record = read_json(path, "sweep-job")
        table = pd.DataFrame(record["columns"]).set_index(["set", "part"])
        held_out = table.to_dict("index")["usual_held_out", "all"]
        rows.append(
            {name: record["labels"][name] for name in SEEDS}
            | {"run": path.stem, "updates": held_out["updates"]}
            | {"held_out": held_out["whole_sequence"]}
        )
    return pd.DataFrame(rows)


def curve(folder: Path) -> pd.DataFrame:
    """Return the twin difference on held-out and on trained digits at each snapshot."""
    twins = si.make_twins(TWINS, seed=1)

    def differences(model: si.HookedSudokuTransformer) -> dict[str, float]:
        assert model.provenance is not None
        split = model.provenance.condition.split
        sides = {"held_out": split.held_out_digits, "trained": split.trained.digits}
        return {
            name: float(np.mean([si.twin_difference(model, twins.with_digit(d)) for d in digits]))
            for name, digits in sides.items()
        }

    return si.map_models(folder, differences).to_frame().drop(columns="model")


def ship(folder: Path, seed: int) -> None:
    """Copy evenly spaced snapshots, the first and the last among them, into the package."""
    paths = list(run_snapshots(folder).items())
    for index in np.linspace(0, len(paths) - 1, SHIPPED).round().astype(int):
        update, path = paths[index]
        model = si.HookedSudokuTransformer.from_pretrained(path)
        assert model.provenance is not None
        name = f"{model.provenance.condition.name}-seed{seed}-update{update:06}.safetensors"
        model.save(SNAPSHOTS / model.provenance.recipe["name"] / name, half=True, overwrite=True)


def variance_shares(runs: pd.DataFrame) -> dict[str, float]:
    """Return the share of variance in held-out accuracy that each seed explains by itself."""
    table = runs.pivot_table(index="seed", columns="data_seed", values="held_out")
    while table.isna().any(axis=None):
        # The shares add up only where every pair of seeds has been trained.
        unfinished = table.count(axis=1).add(table.count(), fill_value=0).idxmin()
        table = table.drop(index=unfinished, columns=unfinished, errors="ignore")
    values = table.to_numpy()
    weights, data = (float(values.mean(axis=axis).var() / values.var()) for axis in (1, 0))
    return {"runs": values.size, "weights": weights, "data": data, "neither": 1 - weights - data}


def rank_correlations(runs: pd.DataFrame, curves: pd.DataFrame) -> dict[int, float]:
    """Return, at each update that every run reached, how well it ranks the runs as they end."""
    table = curves.pivot_table(index=SEEDS, columns="update", values="held_out").dropna(axis=1)
    ends = runs.set_index(SEEDS)["held_out"]
    return {int(at): round(table[at].corr(ends, method="spearman"), 2) for at in table}  # type: ignore[call-overload]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ship", action="store_true", help="copy two runs' snapshots")
    runs, saved = final_scores(RESULTS / "records"), RESULTS / "curves.csv"
    curves = pd.read_csv(saved) if saved.exists() else pd.DataFrame(columns=SEEDS)
    ships = parser.parse_args().ship
    for run in runs.to_dict("records"):
        folder, seeds = RESULTS / "runs" / run["run"], {name: run[name] for name in SEEDS}
        if not (curves[SEEDS] == pd.Series(seeds)).all(axis=1).any():
            curves = pd.concat([curves if len(curves) else None, curve(folder).assign(**seeds)])
            curves.to_csv(saved, index=False, float_format="%.4g")
        if ships and run["seed"] == run["data_seed"] and run["seed"] in SHIPPED_SEEDS:
            ship(folder, run["seed"])
    print(runs.drop(columns="run").to_string(index=False))
    if len(runs) >= len(SHIPPED_SEEDS) ** 2:
        summary = {
            "runs": runs.drop(columns="run").to_dict("records"),
            "repeats": final_scores(RESULTS / "repeats").drop(columns="run").to_dict("records"),
            "variance": variance_shares(runs),
            "rank_correlation_by_update": rank_correlations(runs, curves),
        }
        (RESULTS / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
        print(summary["variance"], summary["rank_correlation_by_update"])


if __name__ == "__main__":
    main()
