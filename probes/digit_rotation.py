"""Does accuracy depend on the candidate digit, and which heads matter more for some digits?

Every digit gets the same problems. Zero and mean ablation are checks on resample ablation.
"""

from common import Experiment

import sudoku_interp as si


def main() -> None:
    run = Experiment("digit_rotation", __doc__, n=100)
    for name, model, condition in run.models():
        problems = si.hidden_singles(run.n, seed=run.seed, steps=condition.stepwise)
        result = si.digit_rotation(model, problems, seed=run.seed)
        for measure in ("accuracy", "margin"):
            result.plot(measure).savefig(run.path(name, measure))
        frame = result.to_frame()
        run.record(frame, model=name)
        plain = frame[frame["ablation"] == "none"].to_dict("records")
        shares = [f"{row['digit']}{'*' * row['held_out']}: {row['accuracy']:.0%}" for row in plain]
        resampled = frame[frame["ablation"] == "resample"]
        change = resampled.pivot_table("margin_change", ["layer", "head"], "digit")
        spread = (change.max(axis=1) - change.min(axis=1)).rename("spread").reset_index()
        top = spread.nlargest(1, "spread").to_dict("records")[0]
        print(
            f"{name}: {', '.join(shares)}. Resampling L{top['layer']}H{top['head']} matters most "
            f"unequally, by {top['spread']:.1f} logits between digits."
        )
    run.finish(f"* is a held-out digit. Table and figures: {run.table.parent}")


if __name__ == "__main__":
    main()
