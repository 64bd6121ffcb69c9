"""What trainings say of the cause: whether its predictions hold, and how early a failure shows."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from claims import Measure, difference_interval, verdict
from figures import PANELS, side_by_side
from matplotlib.figure import Figure
from scipy import stats

from sudoku_interp.plotting import style
from sudoku_interp.storage.files import read_json
from sudoku_interp.tasks.conditions import USUAL_SETS

ROOT = Path(__file__).parent.parent
BASE = "digits-unpadded"
#: Two conditions, a bound on the first's lead in held-out whole sequences, in points, and whether
#: the lead lies above it. These were written before the runs of sweeps/predictions.toml.
PREDICTIONS = (
    # No fixed position is left to rely on.
    ("digits-shifted", BASE, 20, True),
    # The digit's position matters, and not the lines'.
    ("digits-aligned", BASE, 20, True),
    ("digits-spaced", BASE, 20, False),
    ("digits-spaced", "digits-aligned", 0, False),
    # The token alone now finds the digit.
    ("digits-own-tokens", BASE, 20, True),
)
#: Stages of training, as accuracy within distribution. Always saying no scores about 50.
STAGES = (70, 80, 90)


def held_out(table: pd.DataFrame, condition: str) -> "pd.Series[float]":
    return Measure(condition, "usual_held_out", "whole_sequence").by_seed(table)


def predictions(table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for condition, other, bound, above in PREDICTIONS:
        first, second = held_out(table, condition), held_out(table, other)
        lead, low, high = difference_interval(first, second)
        rows.append(
            {"condition": condition, "against": other, "seeds": f"{len(first)} and {len(second)}"}
            | {"mean": first.mean(), "other_mean": second.mean()}
            | {"lead": lead, "low": low, "high": high}
            | {"predicted": f"{'over' if above else 'under'} {bound}"}
            | {"verdict": verdict(low, high, bound, above)}
        )
    return pd.DataFrame(rows).round(1)


def draw_predictions(table: pd.DataFrame) -> Figure:
    names = [BASE, *dict.fromkeys(condition for condition, *_ in PREDICTIONS)]
    shown = {title: score for title, score in PANELS.items() if score[0] == "usual_held_out"}
    labels = {name: name.removeprefix("digits-") for name in names}
    figure, _ = side_by_side(table, labels, shown)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def read_curves(sweep: Path) -> dict[int, pd.DataFrame]:
    """Each seed's validation accuracy in percent, by update."""
    records = (read_json(path, "sweep-job") for path in sweep.glob(f"records/{BASE}-seed*.json"))
    return {
        record["labels"]["seed"]: 100
        * pd.DataFrame(record["curve"])
        .set_index("update")[list(USUAL_SETS)]
        .set_axis(["within", "held_out"], axis=1)
        for record in sorted(records, key=lambda record: record["labels"]["seed"])
    }


def onsets(curves: dict[int, pd.DataFrame], final: "pd.Series[float]") -> pd.DataFrame:
    """Held-out accuracy as each run first reaches each stage, beside its score at the end."""
    rows = [
        {"stage": stage, "seed": seed, "update": update, "held_out": row["held_out"]}
        | {"last_update": curve.index[-1], "final": final[seed]}
        for stage in STAGES
        for seed, curve in curves.items()
        for update, row in curve[curve["within"] >= stage].head(1).iterrows()
    ]
    return pd.DataFrame(rows)


def foresight(found: pd.DataFrame) -> pd.DataFrame:
    """How well each stage ranks the seeds as they end. With so few, p comes from permutations."""
    shuffles = stats.PermutationMethod(n_resamples=9999, rng=np.random.default_rng(0))
    rows = []
    for stage, some in found.groupby("stage"):
        if len(some) < 2:
            rows.append({"stage": stage, "seeds": len(some)})
            continue
        rank = stats.pearsonr(some["held_out"].rank(), some["final"].rank(), method=shuffles)
        rows.append(
            {"stage": stage, "seeds": len(some)}
            | {"share_of_run": np.median(some["update"] / some["last_update"])}
            | {"rank_correlation": rank.statistic, "p": rank.pvalue}
        )
    return pd.DataFrame(rows).round(3)


def draw_curves(curves: dict[int, pd.DataFrame], final: "pd.Series[float]") -> Figure:
    """From the seed that fails most to the one that fails least."""
    columns = min(5, len(curves))
    rows = -(-len(curves) // columns)
    figure = style.new_figure(1 + 2 * columns, 0.8 + 1.8 * rows)
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, seed in zip(grid, sorted(curves, key=final.__getitem__), strict=False):
        for column, colour in (("within", style.TRAINED), ("held_out", style.HELD_OUT)):
            axes.plot(curves[seed][column], color=colour)
        axes.set_title(f"seed {seed}, ends at {final[seed]:.0f}%", size=10)
    for axes in grid[len(curves) :]:
        axes.set_visible(False)
    figure.supxlabel("update", size=10)
    figure.supylabel("whole sequences, %", size=10)
    labels = "trained digits", "held-out digits"
    figure.legend(grid[0].lines, labels, loc="outside upper center", ncols=2, frameon=False)
    return style.whole(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("stand-in", "predictions"):
        default = ROOT / "results" / name
        parser.add_argument(f"--{name}", type=Path, default=default, help="a sweep's folder")
    parser.add_argument("--out", type=Path, default=ROOT / "results/cause-summary")
    args = parser.parse_args()
    folders = args.stand_in, args.predictions
    for folder in folders:
        if not (folder / "table.csv").is_file():
            parser.error(f"{folder} has no table.csv; run its file in probes/sweeps/ first")
    table = pd.concat([pd.read_csv(folder / "table.csv") for folder in folders])
    final = held_out(table, BASE)
    curves = {seed: curve for seed, curve in read_curves(args.stand_in).items() if seed in final}
    if not curves:
        parser.error(f"{args.stand_in} has no finished run of {BASE}")
    args.out.mkdir(parents=True, exist_ok=True)
    draw_predictions(table).savefig(args.out / "predictions.png", dpi=100)
    draw_curves(curves, final).savefig(args.out / "onsets.png", dpi=100)
    found = onsets(curves, final).round(2)
    tables = {"predictions": predictions(table), "onsets": found, "foresight": foresight(found)}
    for name, frame in tables.items():
        frame.to_csv(args.out / f"{name}.csv", index=False)
        print(frame.to_string(index=False), end="\n\n")


if __name__ == "__main__":
    main()
