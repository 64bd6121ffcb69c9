"""Where a circuit's heads stop looking at what they read."""

from typing import Any

import numpy as np

from sudoku_interp.circuits.node_result import CircuitResult
from sudoku_interp.diagnosis.records import CircuitRecord
from sudoku_interp.diagnosis.shift import LEAST_SHIFT
from sudoku_interp.engine.sites import Site
from sudoku_interp.engine.statistics import mean_interval
from sudoku_interp.methods.attention_patterns import AttentionResult, attention_patterns
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.sudoku.puzzles import Puzzles
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.roles import CELL_ROLES, EARLIER, OTHER_LINES
from sudoku_interp.tasks.twins import Twins


def in_turns(sides: list[Twins]) -> Twins:
    """Return each problem once, from each side in turn."""
    n = len(sides[0])
    turns = np.arange(n) % len(sides) * n + np.arange(n)
    blocked, free = (Problems.of([getattr(s, name) for s in sides]) for name in ("blocked", "free"))
    return Twins(blocked[turns], free[turns], sides[0].line)


def _attention(
    seen: list[AttentionResult], site: Site, reads: list[str], puzzles: Puzzles
) -> dict[str, Any]:
    """Return a head's attention to what it reads most, unless it falls on another of its targets.

    `seen` has the held-out problems first.
    """
    names = seen[0].role_names
    after, *trained = (each.by_role()[site.layer, site.head] for each in seen)
    before = np.mean(trained, axis=0)
    targets = [names.index(OTHER_LINES if role == EARLIER else role) for role in reads]
    targets += [int(before.mean(axis=-1).argmax()), names.index("blocker")]
    lost = before - after
    # A circuit has dozens of targets, so an interval that merely clears zero is not enough.
    mean, low, _ = mean_interval(lost, puzzles)
    falls = (mean >= before.mean(axis=-1) / 3) & (low >= 2 * LEAST_SHIFT)
    falling = [target for target in targets if falls[target]]
    to = max(falling, key=lambda target: mean[target], default=targets[0])
    return {
        "reads": names[to],
        "within": float(before[to].mean()),
        "held_out": float(after[to].mean()),
        "breaks": bool(falling),
    }


def describe_route(
    model: HookedSudokuTransformer,
    circuit: CircuitResult,
    case: str,
    held_out: Twins,
    within: list[Twins],
) -> CircuitRecord:
    """Return each component's job, and for a head at a word its attention to one role."""
    asking = {s.role for s in circuit.sites if s.kind == "z"} - {*CELL_ROLES, EARLIER}
    seen = {
        role: [attention_patterns(model, side, role) for side in (held_out, *within)]
        for role in sorted(asking)
    }
    steps = []
    for index, site in enumerate(circuit.sites):
        step: Any = {"name": str(site), "job": circuit.job(index), "reads": None}
        if site.kind == "z" and site.role in seen:
            step |= _attention(seen[site.role], site, circuit.reads(index), held_out.puzzles)
        steps.append(step)
    return {
        "case": case,
        "n": len(circuit.whole),
        "faithfulness": None if np.isnan(circuit.faithfulness["value"]) else circuit.faithfulness,
        "steps": steps,
    }
