"""The edits of `solve`, as the changes that each step of generation makes."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from jaxtyping import Int

from sudoku_interp.engine.edits import Edit, as_changes
from sudoku_interp.engine.packing import KEPT_KINDS
from sudoku_interp.engine.sites import EMBEDDING_KINDS
from sudoku_interp.model.generation import CachedSteps, Steps, Window
from sudoku_interp.model.hooks import Changes
from sudoku_interp.model.network import Network


def as_steps(
    model: Network,
    edits_of: Callable[[slice, int], list[Edit]],
    restarts: Int[np.ndarray, "restart"],
    by_token: bool,
) -> tuple[Steps, CachedSteps | None]:
    """Return the steps for plain passes and, if the edits act `by_token`, those for cached keys.

    `edits_of` takes some problems, and how many of the words at `restarts` have been written.
    """

    @lru_cache(maxsize=1)
    def kept(start: int, stop: int, passed: int) -> list[Edit]:
        return edits_of(slice(start, stop), passed)

    def edits(at: slice, position: int) -> list[Edit]:
        return kept(at.start, at.stop, int((restarts < position).sum()))

    def in_window(at: slice, position: int, window: Window) -> Changes:
        found = []
        for edit in edits(at, position):
            is_early = edit.site.kind in (*KEPT_KINDS, *EMBEDDING_KINDS)
            sees_all = is_early or edit.site.layer < model.cfg.n_layers - 1
            tokens = window.tokens if sees_all else window.read
            if edit.where[window.rows][:, tokens[tokens < edit.where.shape[1]]].any():
                found.append(edit.within(window.rows, tokens))
        return as_changes(found)

    cached = CachedSteps(in_window, restarts)
    can_cache = by_token and not model.cfg.grid_sees_prompt
    return lambda at, position: as_changes(edits(at, position)), cached if can_cache else None
