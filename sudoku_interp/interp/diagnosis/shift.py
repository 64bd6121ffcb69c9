"""How attention from the read-out differs between held-out problems and trained ones."""

from typing import Any

import numpy as np

from sudoku_interp.interp.attention import attention_patterns
from sudoku_interp.interp.roles import CELL_ROLES
from sudoku_interp.interp.statistics import as_estimate, mean_interval
from sudoku_interp.interp.twins import Twins
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.sudoku.geometry import N_CELLS

#: A change of less than this share of a head's attention is not worth reporting.
LEAST_SHIFT = 0.05

Sides = tuple[Twins, list[Twins]]
_BLOCKER = CELL_ROLES.index("blocker")


class _Contrast:
    def __init__(
        self, model: HookedSudokuTransformer, held_out: Twins, within: list[Twins]
    ) -> None:
        results = [attention_patterns(model, twins) for twins in (held_out, *within)]
        self.names, self.puzzles = results[0].role_names, held_out.puzzles
        #: For each result, attention by layer, head, role and problem.
        self.by_role = np.stack([result.by_role() for result in results])
        self.paper = np.stack(
            [(r.on_cells() * (r.key_roles[:, :N_CELLS] == _BLOCKER)).sum(axis=1) for r in results]
        )

    @property
    def change(self) -> np.ndarray:
        return (self.by_role[0] - self.by_role[1:].mean(axis=0)).mean(axis=-1)

    def compare(self, values: np.ndarray) -> dict[str, Any]:
        held_out, within = values[0], values[1:].mean(axis=0)
        change = as_estimate(mean_interval(held_out - within, self.puzzles))
        return {
            "within": float(within.mean()),
            "held_out": float(held_out.mean()),
            "change": change,
            "clear": abs(change["value"]) >= LEAST_SHIFT and change["low"] * change["high"] > 0,
        }

    def describe(self, layer: int, head: int, role: int) -> dict[str, Any]:
        measured = self.compare(self.by_role[:, layer, head, role])
        return {"layer": int(layer), "head": int(head), "to": self.names[role], **measured}


def attention_shift(
    model: HookedSudokuTransformer, choose: Sides, confirm: Sides
) -> dict[str, Any]:
    """Pick the largest losses of attention on `choose`, and measure them on `confirm`."""
    change, fresh = _Contrast(model, *choose).change, _Contrast(model, *confirm)
    layer, head = map(int, np.unravel_index(change[..., _BLOCKER].argmin(), change.shape[:2]))
    others = change.copy()
    others[..., _BLOCKER] = others[layer, head] = 0
    return {
        "n": len(confirm[0]),
        "last_layer_maximum_on_blocker": fresh.compare(fresh.paper),
        "blocker": fresh.describe(layer, head, _BLOCKER),
        "instead": fresh.describe(layer, head, int(change[layer, head].argmax())),
        "other_loss": fresh.describe(*map(int, np.unravel_index(others.argmin(), others.shape))),
    }
