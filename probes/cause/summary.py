"""Sum up the sweeps of routes, places and variables, and judge `predictions.md`."""

from pathlib import Path

import pandas as pd

PROBES = Path(__file__).parents[1]
RESULTS = PROBES / "cause/results"
MODEL = ["condition", "seed"]
#: The account was worked out on these models, so they judge no prediction.
EXPLORED = [(f"digits-{name}", seed) for name in ("unpadded", "padded", "alibi") for seed in (3, 4)]
#: These bounds are those of `predictions.md`.
FAILS_UNDER, GAP_UNDER, ALIGNED, CLOSES, HOLDS = 0.9, 0.75, 0.9, 0.7, 0.8
REPAIRS = [
    "first layer attends as in the Naked Single",
    "best head from the Naked Single",
    "copy from the Naked Single",
    "extra words hidden from the first layer",
    "extra words hidden from later layers",
    "goal's numbers hidden from the first layer",
    "digit's own stream from the Naked Single",
]


def by_model(routes: pd.DataFrame, study: pd.DataFrame) -> pd.DataFrame:
    """Return each model's held-out accuracy, and how its trained digits reach the read-out."""
    trained = routes[(routes["digit"] == "trained") & (routes["task"] == "hidden")]
    values = trained.pivot(index=MODEL, columns="measure", values="value")
    shares = values.div(values["as it is"], axis=0)
    scores = study[(study["set"] == "held_out") & (study["part"] == "all")].set_index(MODEL)
    return pd.DataFrame(
        {
            "held_out": scores["final_answer"].reindex(values.index),
            "through_copy": shares["the copy alone"],
            "without_copy": shares["all but the copy"],
            "lost_if_moved": 1 - shares["digit moved"],
            "lost_without_word_before": 1 - shares["word before it hidden"],
        }
    )


def by_gap(routes: pd.DataFrame) -> pd.DataFrame:
    """Return, for each held-out digit that has a gap, the share of it that each repair closes."""
    hidden, naked = (
        routes[(routes["digit"] != "trained") & (routes["task"] == task)].pivot(
            index=[*MODEL, "digit"], columns="measure", values="value"
        )
        for task in ("hidden", "naked")
    )
    own, full = hidden["as it is"], naked["as it is"]
    sizes = {"hidden": own, "naked": full, "naked_through_copy": naked["the copy alone"] / full}
    closed = hidden[REPAIRS].sub(own, axis=0).div(full - own, axis=0)
    return pd.DataFrame(sizes).join(closed)[own < GAP_UNDER * full]


def by_variable(align: pd.DataFrame, digits: str = "trained") -> pd.DataFrame:
    rows = align[align["digits"] == digits]
    return rows.pivot_table(index=MODEL, columns="variable", values="accuracy", sort=False)


def judged(models: pd.DataFrame, gaps: pd.DataFrame, align: pd.DataFrame) -> pd.DataFrame:
    """Return how many of its cases each prediction is true of, leaving out the explored models."""
    fails = models["held_out"] < FAILS_UNDER
    condition = models.index.get_level_values("condition")
    readers = align[align["hidden"] == "digit"].set_index(MODEL)
    taught = gaps[gaps["naked_through_copy"] >= 0.5]
    cases = {str(name): each >= ALIGNED for name, each in by_variable(align).items()} | {
        "one reader": (readers["recovery"] >= 0.5) & readers["site"].str.startswith("L2"),
        "copy and failure": models["through_copy"][fails] > 0.5,
        "no copy, no failure": models["through_copy"][~fails] < 0.5,
        "first-layer attention": gaps["first layer attends as in the Naked Single"] >= CLOSES,
        "extra words": taught["extra words hidden from the first layer"] >= CLOSES,
        "padding and position": models["lost_if_moved"][condition == "digits-padded"] >= 0.5,
        "ALiBi and the word before": (
            models["lost_without_word_before"][(condition == "digits-alibi") & ~fails] >= 0.5
        ),
    }
    rows = []
    for name, outcomes in cases.items():
        fresh = outcomes[[case[:2] not in EXPLORED for case in outcomes.index]]
        verdict = "untested" if fresh.empty else "holds" if fresh.mean() >= HOLDS else "missed"
        rows.append((name, fresh.sum(), len(fresh), verdict))
    return pd.DataFrame(rows, columns=["prediction", "true_of", "cases", "verdict"])


def tables() -> dict[str, pd.DataFrame]:
    routes, places, align, study = (
        pd.read_csv(PROBES / folder / "table.csv", dtype={"digit": str})
        for folder in (
            "cause/results/routes",
            "cause/results/places",
            "algorithm/results/align",
            "reproduction/results/study",
        )
    )
    models, gaps = by_model(routes, study), by_gap(pd.concat([routes, places]))
    variables = by_variable(align).join(by_variable(align, "held out").add_suffix(" (held out)"))
    return {
        "models": models.reset_index(),
        "gaps": gaps.reset_index(),
        "variables": variables.reset_index(),
        "predictions": judged(models, gaps, align),
    }


if __name__ == "__main__":
    for name, table in tables().items():
        table.to_csv(RESULTS / f"{name}.csv", index=False, float_format="%.3f")
        print(table.round(2).to_string(index=False), end="\n\n")
