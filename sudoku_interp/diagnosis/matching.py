"""Held-out twins and trained ones that differ in nothing else that a head could follow.

A split changes more than it names. No Hidden Single about a column has its blocker in that column,
so a head that looks down columns would seem to lose the blocker there, though it looks as before.
"""

import numpy as np
from jaxtyping import Int

from sudoku_interp.sudoku.geometry import HOUSE_OF
from sudoku_interp.tasks import roles
from sudoku_interp.tasks.splits import Scope
from sudoku_interp.tasks.twins import NoTwinsError, Twins

#: However few twins are wanted, the pool has this many more, so that it holds most kinds.
SPARE_TWINS = 192


def _geometry(twins: Twins) -> Int[np.ndarray, "n 5"]:
    """Return each twin's line, its copies of the digit, and which houses its blocker shares."""
    marks = roles.cell_roles(twins.blocked, twins.line)
    blocker = (marks == roles.CELL_ROLES.index("blocker")).argmax(axis=1)
    queried = roles.queried_cells(twins.blocked, twins.line)
    copies = (twins.blocked.grids == twins.blocked.digits[:, None]).sum(axis=1)
    return np.column_stack([twins.line, copies, *(HOUSE_OF[:, queried] == HOUSE_OF[:, blocker])])


def match_twins(held_out: Twins, pool: Twins, n: int, trained: Scope) -> tuple[Twins, Twins]:
    """Return up to `n` held-out twins, and for each a twin of `pool` with the same geometry.

    The two also ask about the same kind of house and the same digit, where `trained` allows it.
    """
    houses = held_out.blocked.houses[:, None]
    fits = (_geometry(held_out)[:, None] == _geometry(pool)).all(axis=-1)
    fits &= (houses == pool.blocked.houses) | ~np.isin(houses, pool.blocked.houses)
    partners: dict[int, int] = {}
    for index, row in enumerate(fits):
        if row.any() and len(partners) < n:
            partners[index] = int(row.argmax())
            fits[:, partners[index]] = False
    if len(partners) < 2:
        raise NoTwinsError("these grids hold fewer than two held-out twins like trained ones.")
    held_out, pool = held_out[np.array(list(partners))], pool[np.array(list(partners.values()))]
    turns = held_out.blocked.digits.astype(int) - pool.blocked.digits
    turns *= trained.contains(pool.blocked.rotate(turns))
    return held_out, Twins(pool.blocked.rotate(turns), pool.free.rotate(turns), pool.line)
