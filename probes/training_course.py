"""Experiment 1, over training. When do held-out digits part from trained ones?

Name run folders that were trained with --snapshot-every. Any other model gives one point.
Each held-out digit's fetcher is found in the finished model, as in route.py, and followed back.
"""

from pathlib import Path
from typing import NamedTuple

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
TASKS = {"Naked Single": "#009E73", "Hidden Single": "#E69F00"}


class Fetcher(NamedTuple):
    layer: int
    head: int
    role: str

    def __str__(self) -> str:
        return f"L{self.layer}H{self.head} at {self.role}"

    def attention(self, model: Model, twins: si.Twins) -> float:
        every_head = si.split_attention(model, twins, role=self.role).attention
        return float(every_head[self.layer, self.head])


def find_fetcher(model: Model, naked: si.Twins) -> Fetcher:
    shares = {
        Fetcher(layer, head, role): share
        for role in ("question", "readout")
        for (layer, head), share in np.ndenumerate(
            si.split_attention(model, naked, role=role).attention[:-1]
        )
    }
    return max(shares, key=shares.__getitem__)


def point(model: Model, twins: si.Twins, fetchers: dict[int, Fetcher]) -> dict[str, object]:
    """Twin differences, in which the digits of each kind take turns, and fetchers' attention."""
    found = Findings(model)

    def mixed(digits: tuple[int, ...]) -> si.Twins:
        by = np.resize(digits, len(twins)) - twins.blocked.digits
        return si.Twins(twins.blocked.rotate(by), twins.free.rotate(by), twins.line)

    row: dict[str, object] = {"update": model.provenance.updates if model.provenance else 0}
    sides = mixed(found.trained), mixed(found.held_out), found.naked(mixed(found.held_out))
    for label, side in zip(LINES, sides, strict=True):
        row[label] = float(si.twin_difference(model, side).mean())
    for digit, fetcher in fetchers.items():
        hidden = twins.with_digit(digit)
        row[f"fetcher of {digit}"] = str(fetcher)
        for task, side in zip(TASKS, (found.naked(hidden), hidden), strict=True):
            row[f"attention to {digit}, {task}"] = fetcher.attention(model, side)
    return row


def draw(frame: pd.DataFrame, fetchers: dict[int, Fetcher], title: str) -> Figure:
    figure = Figure(figsize=(7, 3.2 + 1.5 * len(fetchers)), layout="constrained")
    heights = [2] + [1] * len(fetchers)
    top, *others = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for label, colour in LINES.items():
        top.plot(frame["update"], frame[label], ".-", color=colour, label=label)
    top.set(ylabel="twin difference, logits", title=title)
    for axes, (digit, fetcher) in zip(others, fetchers.items(), strict=True):
        for task, colour in TASKS.items():
            axes.plot(frame["update"], frame[f"attention to {digit}, {task}"], ".-", color=colour)
        axes.set(ylabel="attention", ylim=(-0.05, 1.05))
        axes.set_title(f"{fetcher}, on digit {digit}", size=10)
    figure.axes[-1].set_xlabel("update")
    figure.legend(loc="outside lower center", ncols=len(LINES), frameon=False, fontsize=9)
    return figure


def main() -> None:
    run = Experiment("training_course", __doc__, n=48)
    twins = si.make_twins(run.n, line=None, seed=run.seed)
    for name, model, _ in run.models():
        paths = sorted(Path(run.spec).glob("snapshots/*.safetensors"))
        earlier = (Model.from_pretrained(path, device=run.args.device) for path in paths)
        try:
            found = Findings(model)
            fetchers = {
                digit: find_fetcher(model, found.naked(twins.with_digit(digit)))
                for digit in found.held_out
            }
            points = [point(model, twins, fetchers)]
            points += [point(each, twins, fetchers) for each in earlier]
        except si.InputError as error:
            print(f"{name}: skipped, since {error}")
            continue
        frame = pd.DataFrame(points).drop_duplicates("update").sort_values("update")
        run.record(frame, model=str(model.provenance) if paths else name)
        draw(frame, fetchers, str(model.provenance)).savefig(run.path(name))
    run.finish(f"Table and figures: {run.table.parent}")


if __name__ == "__main__":
    main()
