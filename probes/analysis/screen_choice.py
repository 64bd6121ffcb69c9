"""Pick a reading of the paper from the finished screen, and write the sweep that confirms it.

A reading takes one side of every factor. Its predicted accuracy in a condition is the condition's
mean plus or minus half of each factor's effect there, plus a term for one pair of factors that
interact. Its margin is the smallest distance by which the four predictions clear their aims, so a
negative margin predicts a miss.
"""

import argparse
from itertools import product
from pathlib import Path

import pandas as pd
from screen_effects import DESIGN, INTERACTION, ROOT, effects, read_runs, terms_of

FAILING, CURES = DESIGN["CONDITIONS"][0], DESIGN["CONDITIONS"][1:]
#: The aims for strict held-out final answers, in percent.
FAILS_BELOW, CURED_ABOVE = 65, 90
CONFIRMATION_SEEDS = [400, 401, 402, 403]
#: How ALiBi is read has no bearing on how sorted labels are, so each gets its own choice.
_PER_CONDITION = "scheme"


def _choice(factor: str, condition: str) -> str:
    return f"{factor} of {condition}" if factor == _PER_CONDITION else factor


def rank_readings(runs: pd.DataFrame) -> pd.DataFrame:
    """Return every reading with its predictions and its margin, the largest margin first."""
    if missing := set(range(DESIGN["N_RUNS"])) - set(runs["run"]):
        raise ValueError(f"a reading is picked from the whole screen; {len(missing)} runs remain.")
    table = effects(runs)
    table = table[
        (table["response"] == "final_answer") & table["condition"].isin(runs["condition"])
    ]
    table = table.assign(choice=list(map(_choice, table["factor"], table["condition"])))
    sizes = table.pivot_table("effect", "choice", "condition", fill_value=0, sort=False)
    choices = sizes.index.drop(INTERACTION)
    readings = pd.DataFrame(product((False, True), repeat=len(choices)), columns=choices)
    predicted = terms_of(readings) @ sizes + runs.groupby("condition")["final_answer"].mean()
    room = predicted[list(CURES)] - CURED_ABOVE
    room[FAILING] = FAILS_BELOW - predicted[FAILING]
    ranked = readings.join(predicted).assign(margin=room.min(axis=1))
    return ranked.sort_values("margin", ascending=False, kind="stable", ignore_index=True)


def confirmation_file(reading: "pd.Series[float]") -> str:
    """Return a sweep file that tries this reading on fresh pilot seeds."""
    tables = ['# Written by screen_choice.py.\nout = "../results/confirmation"\n']
    for condition in (*DESIGN["CONDITIONS"], DESIGN["COLUMNS"]):
        others = [name for name in DESIGN["FACTORS"] if reading.get(_choice(name, condition))]
        tables.append(DESIGN["trial_table"]("best", condition, CONFIRMATION_SEEDS, others))
    return "\n".join(tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", type=Path, default=ROOT / "results/screen")
    parser.add_argument("--out", type=Path, default=ROOT / "results/screen-summary")
    parser.add_argument("--file", type=Path, default=ROOT / "sweeps/confirmation.toml")
    args = parser.parse_args()
    try:
        best = rank_readings(read_runs(args.sweep))[:20]
    except ValueError as error:
        parser.error(str(error))
    args.out.mkdir(parents=True, exist_ok=True)
    best.round(1).to_csv(args.out / "readings.csv", index=False)
    args.file.write_text(confirmation_file(best.iloc[0]))
    print(best.round(1).iloc[0].to_string())


if __name__ == "__main__":
    main()
