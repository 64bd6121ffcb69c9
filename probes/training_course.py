"""Experiment 1, over training. When do held-out digits part from trained ones?

Name run folders that were trained with --snapshot-every. Any other model gives one point.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from common import Experiment
from findings import Findings, Model
from matplotlib.figure import Figure

import sudoku_interp as si

LINES = {
    "Hidden Single, trained": "#0072B2",
    "Hidden Single, held out": "#E69F00",
    "Naked Single, held out": "#009E73",
}


def point(model: Model, twins: si.Twins) -> dict[str, float]:
    """Twin differences. The digits of each kind take turns."""
    found = Findings(model)

    def mixed(digits: tuple[int, ...]) -> si.Twins:
        by = np.resize(digits, len(twins)) - twins.blocked.digits
        return si.Twins(twins.blocked.rotate(by), twins.free.rotate(by), twins.line)

    sides = mixed(found.trained), mixed(found.held_out), found.naked(mixed(found.held_out))
    values = (float(si.twin_difference(model, side).mean()) for side in sides)
    updates = model.provenance.updates if model.provenance else 0
    return {"update": updates, **dict(zip(LINES, values, strict=True))}


def main() -> None:
    run = Experiment("training_course", __doc__, n=48)
    twins = si.make_twins(run.n, line=None, seed=run.seed)
    for name, model, _ in run.models():
        paths = sorted(Path(run.spec).glob("snapshots/*.safetensors"))
        earlier = (Model.from_pretrained(path, device=run.args.device) for path in paths)
        try:
            points = [point(model, twins), *(point(each, twins) for each in earlier)]
        except si.InputError as error:
            print(f"{name}: skipped, since {error}")
            continue
        frame = pd.DataFrame(points).drop_duplicates("update").sort_values("update")
        run.record(frame, model=str(model.provenance) if paths else name)
        figure = Figure(figsize=(6, 3.2), layout="constrained")
        axes = figure.subplots()
        for label, colour in LINES.items():
            axes.plot(frame["update"], frame[label], ".-", color=colour, label=label)
        axes.set(xlabel="update", ylabel="twin difference, logits", title=str(model.provenance))
        axes.legend(frameon=False)
        figure.savefig(run.path(name))
    print(f"Table and figures: {run.table.parent}")


if __name__ == "__main__":
    main()
