"""Where a circuit's heads stop looking at what they read."""

from typing import Any

import numpy as np

from sudoku_interp.interp.attention import attention_patterns
from sudoku_interp.interp.circuit_result import CircuitResult
from sudoku_interp.interp.diagnosis.shift import LEAST_SHIFT
from sudoku_interp.interp.roles import CELL_ROLES, EARLIER
from sudoku_interp.interp.twins import Twins
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.tasks.batch import Problems


def in_turns(sides: list[Twins]) -> Twins:
    """Each problem once, from each side in turn."""
    n = len(sides[0])
    turns = np.arange(n) % len(sides) * n + np.arange(n)
    blocked, free = (Problems.of([getattr(s, name) for s in sides]) for name in ("blocked", "free"))
    return Twins(blocked[turns], free[turns], sides[0].line)


def describe_route(
    model: HookedSudokuTransformer, circuit: CircuitResult, within: Twins, held_out: Twins
) -> dict[str, Any]:
    """Each component's job, and for a head at a word its attention to what it reads most."""
    asking = {s.role for s in circuit.sites if s.kind == "z"} - {*CELL_ROLES, EARLIER}
    seen = {
        role: [attention_patterns(model, side, role) for side in (within, held_out)]
        for role in sorted(asking)
    }
    steps = []
    for index, site in enumerate(circuit.sites):
        step: dict[str, Any] = {"name": str(site), "job": circuit.job(index), "reads": None}
        if site.kind == "z" and site.role in seen and (reads := circuit.reads(index)):
            to = "other_lines" if reads[0] == EARLIER else reads[0]
            before, after = (
                float(r.by_role()[site.layer, site.head, r.role_names.index(to)].mean())
                for r in seen[site.role]
            )
            breaks = before - after >= max(LEAST_SHIFT, before / 3)
            step |= {"reads": to, "within": before, "held_out": after, "breaks": breaks}
        steps.append(step)
    return {
        "n": len(circuit.whole),
        "faithfulness": None if np.isnan(circuit.faithfulness["value"]) else circuit.faithfulness,
        "steps": steps,
    }
