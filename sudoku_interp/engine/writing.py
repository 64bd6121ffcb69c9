"""The edits of `solve`, as the changes that each step of generation makes."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np
from jaxtyping import Bool, Int
from torch import Tensor

from sudoku_interp.engine.edits import Edit, as_changes, position_first
from sudoku_interp.engine.packing import KEPT_KINDS
from sudoku_interp.engine.sites import EMBEDDING_KINDS, Site, hook_kind
from sudoku_interp.model.devices import send_together
from sudoku_interp.model.generation import CachedSteps, Steps, Window
from sudoku_interp.model.hooks import Change, Changes
from sudoku_interp.model.network import Network
from sudoku_interp.sudoku.geometry import N_CELLS


def as_steps(
    model: Network,
    edits_of: Callable[[slice, int], list[Edit]],
    restarts: Int[np.ndarray, "restart"],
    by_token: bool,
    late: Bool[np.ndarray, "stage n 36"] | None,
    alike: Int[np.ndarray, "n"] | None,
) -> tuple[Steps, CachedSteps | None]:
    """Return the steps for plain passes and, if the edits act `by_token`, those for cached keys.

    `edits_of` takes some problems, and how many of the words at `restarts` have been written.
    `CachedSteps` explains `late` and `alike`.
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
        changes = as_changes(found)
        if window.cells is None:
            return changes
        return [(hook, partial(_at_cells, window.cells, hook, each)) for hook, each in changes]

    cached = CachedSteps(in_window, restarts, late, alike)
    can_cache = by_token and not model.cfg.grid_sees_prompt
    return lambda at, position: as_changes(edits(at, position)), cached if can_cache else None


def _at_cells(cells: Int[np.ndarray, "row cell"], hook: str, change: Change, old: Tensor) -> Tensor:
    """Make a change that expects whole grids, in a pass over some cells of each."""
    kind = hook_kind(hook)
    old = position_first(kind, old)
    index = tuple(send_together([np.arange(len(cells))[:, None], cells], old.device))
    whole = old.new_zeros(len(old), N_CELLS, *old.shape[2:]).index_put_(index, old)
    new = position_first(kind, change(position_first(kind, whole)))
    return position_first(kind, new[index])


def late_cells(
    model: Network, sites: list[Site], tokens: Bool[np.ndarray, "stage site n pos"]
) -> Bool[np.ndarray, "stage n 36"] | None:
    """Return `CachedSteps.late_cells` for these sites, or None if a restart reads all afresh."""
    cells, words = np.split(tokens, [N_CELLS], axis=3)
    for index, site in enumerate(sites):
        first_keys = site.layer + (site.kind not in ("resid_pre", "k", "v"))
        is_early = site.kind in EMBEDDING_KINDS or first_keys < model.cfg.n_layers - 1
        moves = (tokens[:, index] != tokens[0, index]).any()
        if (is_early and cells[:, index].any()) or (moves and words[:, index].any()):
            return None
    return np.asarray(cells.any(axis=1))
