"""Held-out twins and trained ones that differ in nothing else that a head could follow.

A split changes more than it names. No Hidden Single about a column has its blocker in that column,
so a head that looks down columns would seem to lose the blocker there, though it looks as before.
"""

import numpy as np
from jaxtyping import Int

from sudoku_interp.sudoku.geometry import HOUSE_OF
from sudoku_interp.tasks import roles
from sudoku_interp.tasks.twins import NoTwinsError, Twins

#: However few twins are wanted, the pool has this many more, so that it holds most kinds.
SPARE_TWINS = 128


def geometry(twins: Twins) -> Int[np.ndarray, "n 4"]:
    """Return each twin's line, and whether its blocker shares the queried row, column and box."""
    marks = roles.cell_roles(twins.blocked, twins.line)
    blocker = (marks == roles.CELL_ROLES.index("blocker")).argmax(axis=1)
    queried = roles.queried_cells(twins.blocked, twins.line)
    return np.column_stack([twins.line, *(HOUSE_OF[:, queried] == HOUSE_OF[:, blocker])])


def match_twins(held_out: Twins, pool: Twins, n: int) -> tuple[Twins, Twins]:
    """Return up to `n` held-out twins, and for each a twin of `pool` with the same geometry.

    The two also ask about the same kind of house, unless the pool never asks about that kind.
    """
    houses = held_out.blocked.houses[:, None]
    fits = (geometry(held_out)[:, None] == geometry(pool)).all(axis=-1)
    fits &= (houses == pool.blocked.houses) | ~np.isin(houses, pool.blocked.houses)
    partners: dict[int, int] = {}
    for index, row in enumerate(fits):
        if row.any() and len(partners) < n:
            partners[index] = int(row.argmax())
            fits[:, partners[index]] = False
    if len(partners) < 2:
        raise NoTwinsError("these grids hold fewer than two held-out twins like trained ones.")
    return held_out[np.array(list(partners))], pool[np.array(list(partners.values()))]
