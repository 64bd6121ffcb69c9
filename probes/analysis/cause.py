"""Set the experiments on the cause side by side: a row for each model and held-out digit."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from sudoku_interp.plotting import style

ROOT = Path(__file__).parent.parent
HYPOTHESES = ("addressing", "transport", "matching", "context")
#: A column of the summary, and the measure and subject that fill it.
VALUES = {
    "accuracy": ("accuracy", "whole sequence"),
    "recovery": ("together", "recovery"),
    "leakage": ("together", "leakage"),
    "random_sets_beaten": ("together", "random sets beaten"),
    **{name: ("hypothesis", name) for name in HYPOTHESES},
    **{f"key_{p}": ("change in log odds, by part of the key", p) for p in ("token", "position")},
    "repaired": ("after", "held_out"),
}


def summarise(rows: pd.DataFrame) -> dict[str, Any]:
    def of(measure: str) -> pd.DataFrame:
        return rows[rows["measure"] == measure]

    fails = of("fails").iloc[0]
    case = {"fails": bool(fails["value"]), "verdict": fails["about"]}
    case["components"] = "; ".join(of("alone")["about"])
    for task in ("Naked", "Hidden"):
        for found in of(f"fetcher's attention, {task} Single").to_dict("records"):
            case |= {"fetcher": found["about"], f"fetcher_{task.lower()}": found["value"]}
    for name, (measure, about) in VALUES.items():
        some = of(measure)
        for found in some[some["about"] == about].to_dict("records"):
            case |= {
                name: found["value"],
                f"{name}_low": found["low"],
                f"{name}_high": found["high"],
            }
    return case


def run_of(job: str, probe: str) -> str:
    """What a model's jobs have in common. Seeds alone repeat between recipes."""
    return job.replace(f"{probe}-", "", 1)


def cases(table: pd.DataFrame) -> pd.DataFrame:
    keys = ["run", "condition", "seed", "digit"]
    runs = list(map(run_of, table["job"], table["probe"]))
    rows = [
        dict(zip(keys, key, strict=True)) | summarise(some)
        for key, some in table.assign(run=runs).groupby(keys)
        if (some["measure"] == "fails").any()
    ]
    return pd.DataFrame(rows).astype({"digit": int}).dropna(axis=1, how="all")


def draw(found: pd.DataFrame) -> Figure:
    found = found.dropna(subset="recovery").sort_values("accuracy")
    titles = {"accuracy": "held-out accuracy", "recovery": "best three components"}
    titles |= {name: name for name in HYPOTHESES}
    figure = style.new_figure(11, 1.1 + 0.28 * len(found))
    places = np.arange(len(found))
    for axes, name in zip(figure.subplots(1, len(titles), sharey=True), titles, strict=True):
        value, low, high = (100 * found[name + end] for end in ("", "_low", "_high"))
        axes.barh(
            places, value, 0.65, color=style.HELD_OUT if name == "accuracy" else style.TRAINED
        )
        axes.hlines(places, low, high, style.INK, lw=1)
        axes.set_title(titles[name], size=10)
        axes.set(xlim=(0, 100) if name == "accuracy" else (-80, 125), xlabel="%")
        axes.axvline(0, color=style.FAINT, lw=1)
        if name != "accuracy":
            axes.axvline(70 if name == "recovery" else 50, color=style.INK, ls=":", lw=1)
    labels = found["run"].str.replace("-?digits-|-seed", " ", regex=True).str.strip()
    first = style.whole(figure).axes[0]
    first.set_yticks(places, labels + ", digit " + found["digit"].astype(str), size=9)
    first.invert_yaxis()
    return style.whole(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", type=Path, default=ROOT / "results/cause")
    parser.add_argument("--out", type=Path, default=ROOT / "results/cause-summary")
    args = parser.parse_args()
    if not (args.sweep / "table.csv").is_file():
        parser.error(f"{args.sweep} has no table.csv; run its file in probes/sweeps/ first")
    found = cases(pd.read_csv(args.sweep / "table.csv"))
    args.out.mkdir(parents=True, exist_ok=True)
    found.to_csv(args.out / "cases.csv", index=False)
    draw(found).savefig(args.out / "cases.png", dpi=100)
    for circuit in sorted(args.sweep.glob("runs/*route.measure-*/circuit.png")):
        name = run_of(circuit.parent.name, "route.measure")
        (args.out / f"circuit-{name}.png").write_bytes(circuit.read_bytes())
    for condition, failing in found[found["fails"]].groupby("condition"):
        localised = (failing["verdict"] == "localised").sum()
        print(f"{condition}: {localised} of {len(failing)} failing cases localise.")


if __name__ == "__main__":
    main()
