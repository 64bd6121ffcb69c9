"""How attention from the read-out differs between held-out problems and trained ones."""

import operator
from typing import SupportsIndex

import numpy as np
from jaxtyping import Float

from sudoku_interp.diagnosis.records import AttentionChange, AttentionShift, HeadShift
from sudoku_interp.engine.statistics import as_estimate, mean_interval
from sudoku_interp.methods.attention_patterns import attention_patterns
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.tasks.roles import CELL_ROLES
from sudoku_interp.tasks.twins import Twins

#: A change of less than this share of a head's attention is not worth reporting.
LEAST_SHIFT = 0.05

Sides = tuple[Twins, list[Twins]]
_BLOCKER = CELL_ROLES.index("blocker")
_OTHER_HEADS = 2


class _Contrast:
    def __init__(
        self, model: HookedSudokuTransformer, held_out: Twins, within: list[Twins]
    ) -> None:
        results = [attention_patterns(model, twins) for twins in (held_out, *within)]
        self.names, self.puzzles = results[0].role_names, held_out.puzzles
        #: For each result, attention by layer, head, role and problem.
        self.by_role = np.stack([result.by_role() for result in results])
        self.paper = np.stack([result.on_blockers() for result in results])

    @property
    def change(self) -> np.ndarray:
        return (self.by_role[0] - self.by_role[1:].mean(axis=0)).mean(axis=-1)

    def compare(self, values: np.ndarray) -> AttentionChange:
        held_out, within = values[0], values[1:].mean(axis=0)
        change = as_estimate(mean_interval(held_out - within, self.puzzles))
        return {
            "within": float(within.mean()),
            "held_out": float(held_out.mean()),
            "change": change,
            "clear": abs(change["value"]) >= LEAST_SHIFT and change["low"] * change["high"] > 0,
        }

    def describe(
        self, layer: int, head: int, lost: SupportsIndex, gained: SupportsIndex
    ) -> HeadShift:
        loss, gain = (
            self.compare(self.by_role[:, layer, head, role]) | {"to": self.names[role]}
            for role in map(operator.index, (lost, gained))
        )
        return {"layer": layer, "head": head, "loss": loss, "gain": gain}


def attention_shift(
    model: HookedSudokuTransformer, choose: Sides, confirm: Sides
) -> AttentionShift:
    """Pick the largest losses of attention on `choose`, and measure them on `confirm`."""
    change, fresh = _Contrast(model, *choose).change, _Contrast(model, *confirm)
    first = _least(change[..., _BLOCKER])
    # Each other head's largest loss, then the heads where that is largest.
    losses, roles = change.min(axis=-1), change.argmin(axis=-1)
    losses[first] = np.inf
    others = []
    for _ in range(min(_OTHER_HEADS, losses.size - 1)):
        head = _least(losses)
        others.append(fresh.describe(*head, roles[head], change[head].argmax()))
        losses[head] = np.inf
    return {
        "n": len(confirm[0]),
        "last_layer_maximum_on_blocker": fresh.compare(fresh.paper),
        "blocker": fresh.describe(*first, _BLOCKER, change[first].argmax()),
        "others": others,
    }


def _least(values: Float[np.ndarray, "layer head"]) -> tuple[int, int]:
    return divmod(int(values.argmin()), values.shape[1])
