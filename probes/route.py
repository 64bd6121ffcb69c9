"""The whole route of an answer, and why position matters to the heads that fetch the digit.

A digit's fetcher is the head, before the last layer, that attends to it most in a Naked Single.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from common import run_on_each
from findings import Findings, Model

import sudoku_interp as si

SOURCES = ("token", "position", "context")


def add_circuit(found: Findings, model: Model, path: Path, sides: list[si.Twins]) -> None:
    name, steps = path.stem, min(120, 4 * len(sides[0]))
    circuit = si.trace_circuit(model, *sides, steps=steps)
    circuit.plot().savefig(path)
    found.estimate(name, "faithfulness", None, circuit.faithfulness)
    found.add(name, "best random circuit", None, circuit.random.max() / circuit.whole.mean())
    found.add(name, "all but the circuit", None, circuit.removed.mean() / circuit.whole.mean())
    for row in circuit.to_frame().to_dict("records"):
        about = f"{row['component']}: {row['job']}; reads {row['reads'] or 'nothing in particular'}"
        found.column(f"{name}, needed", about, None, row, "needed")


def add_fetcher(found: Findings, model: Model, out: Path, twins: si.Twins, digit: int) -> None:
    hidden = twins.with_digit(digit)
    by_role = {
        role: si.split_attention(model, found.naked(hidden), role=role)
        for role in ("question", "readout")
    }
    role = max(by_role, key=lambda role: by_role[role].attention[:-1].max())
    naked, split = by_role[role], si.split_attention(model, hidden, role=role)
    head = divmod(int(naked.attention[:-1].argmax()), model.cfg.n_heads)
    label = "L{}H{} at ".format(*head) + role
    for task, result in (("Naked Single", naked), ("Hidden Single", split)):
        result.plot().savefig(out / f"split-{digit}-{task.split()[0].lower()}.png")
        found.add(f"fetcher's attention, {task}", label, digit, result.attention[head])
    change = (split.terms[head] - naked.terms[head]).sum(axis=0)
    for index, source in enumerate(SOURCES):
        found.add("change in log odds, by part of the key", source, digit, change[index])
        before, after = naked.written[head][index], split.written[head][index]
        moved = np.linalg.norm(after - before) / np.linalg.norm(naked.written[head].sum(axis=0))
        found.add("change in what it would write, by part", source, digit, float(moved))
    rest = split.rest[head] - naked.rest[head]
    found.add("change in log odds, by part of the key", "rest", digit, rest)


def add_probes(found: Findings, model: Model, out: Path, n: int, seed: int) -> None:
    train, test = (si.make_twins(k * n, line=None, seed=(seed, k)) for k in (8, 2))
    tests = {str(digit): test.with_digit(digit) for digit in (found.trained[0], *found.held_out)}
    for target in ("candidate", "blocked"):
        result = si.linear_probe(model, target, found.naked(train), tests)
        result.plot().savefig(out / f"probe-{target}.png")
        for row in result.to_frame().query("point.str.endswith('MLP')").to_dict("records"):
            numbers, digit = (row["accuracy"], row["low"], row["high"]), int(row["test"])
            found.add(f"Naked Single's probe for {target}", row["point"], digit, *numbers)
            found.add(f"control task for {target}", row["point"], digit, row["control"])


def measure(model: Model, out: Path, n: int = 48, sample_seed: int = 0) -> pd.DataFrame:
    found = Findings(model)
    scope = found.condition.split.trained
    sides = [si.make_twins(n, scope, line=None, seed=(sample_seed, part)) for part in (0, 1)]
    add_circuit(found, model, out / "circuit.png", sides)
    for digit in (*found.trained, *found.held_out):
        add_fetcher(found, model, out, sides[1], digit)
    add_probes(found, model, out, n, sample_seed)
    found.draw(out / "route.png", omit="circuit, needed")
    return found.frame()


if __name__ == "__main__":
    run_on_each(measure)
