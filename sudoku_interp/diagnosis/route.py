"""Where a circuit's heads stop looking at what they read."""

import numpy as np

from sudoku_interp.circuits.node_result import CircuitResult
from sudoku_interp.diagnosis.records import CircuitRecord, CircuitStep
from sudoku_interp.diagnosis.shift import LEAST_SHIFT
from sudoku_interp.methods.attention_patterns import attention_patterns
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.roles import CELL_ROLES, EARLIER, OTHER_LINES
from sudoku_interp.tasks.twins import Twins


def in_turns(sides: list[Twins]) -> Twins:
    """Return each problem once, from each side in turn."""
    n = len(sides[0])
    turns = np.arange(n) % len(sides) * n + np.arange(n)
    blocked, free = (Problems.of([getattr(s, name) for s in sides]) for name in ("blocked", "free"))
    return Twins(blocked[turns], free[turns], sides[0].line)


def describe_route(
    model: HookedSudokuTransformer,
    circuit: CircuitResult,
    case: str,
    held_out: Twins,
    within: list[Twins],
) -> CircuitRecord:
    """Return each component's job, and for a head at a word its attention to what it reads most."""
    asking = {s.role for s in circuit.sites if s.kind == "z"} - {*CELL_ROLES, EARLIER}
    seen = {
        role: [attention_patterns(model, side, role) for side in (held_out, *within)]
        for role in sorted(asking)
    }
    steps = []
    for index, site in enumerate(circuit.sites):
        step: CircuitStep = {"name": str(site), "job": circuit.job(index), "reads": None}
        if site.kind == "z" and site.role in seen and (reads := circuit.reads(index)):
            to = OTHER_LINES if reads[0] == EARLIER else reads[0]
            after, *trained = (
                float(r.by_role()[site.layer, site.head, r.role_names.index(to)].mean())
                for r in seen[site.role]
            )
            before = float(np.mean(trained))
            breaks = before - after >= max(LEAST_SHIFT, before / 3)
            step |= {"reads": to, "within": before, "held_out": after, "breaks": breaks}
        steps.append(step)
    return {
        "case": case,
        "n": len(circuit.whole),
        "faithfulness": None if np.isnan(circuit.faithfulness["value"]) else circuit.faithfulness,
        "steps": steps,
    }
