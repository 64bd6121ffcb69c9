"""Where does each head look from a read-out, and does that change with the candidate digit?

The control is the same problems with each of the other digits.
"""

import numpy as np
from common import Experiment

import sudoku_interp as si


def main() -> None:
    run = Experiment("attention_patterns", __doc__, n=300)
    twins = si.make_twins(run.n, line=None, seed=run.seed)
    for name, model, condition in run.models():
        if not condition.stepwise:
            print(f"{name}: skipped, since a direct answer has no read-outs")
            continue
        rotations = si.figure_2(model, twins[0])
        for layer in range(model.cfg.n_layers):
            rotations.plot(layer).savefig(run.path(name, "figure-2", "layer", layer))
        on_blocker = {}
        for digit in range(1, 7):
            result = si.attention_patterns(model, twins.with_digit(digit))
            result.plot().savefig(run.path(name, "digit", digit))
            frame, held_out = result.to_frame(), digit not in condition.split.trained.digits
            run.record(frame, model=name, digit=digit, held_out=held_out)
            on_blocker[f"{digit}{'*' * held_out}"] = frame[frame["to"] == "blocker"]
        mean = sum(frame["attention"].to_numpy() for frame in on_blocker.values())
        rows = {digit: frame.iloc[int(np.argmax(mean))] for digit, frame in on_blocker.items()}
        head = next(iter(rows.values()))
        shares = ", ".join(f"{digit}: {row['attention']:.0%}" for digit, row in rows.items())
        print(f"{name}: L{head['layer']}H{head['head']} attends most to the blocker. {shares}")
    run.finish(f"* is a held-out digit. Table and figures: {run.table.parent}")


if __name__ == "__main__":
    main()
