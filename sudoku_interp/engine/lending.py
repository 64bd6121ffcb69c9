"""Activations that other problems lend to a run: their mean, or those of one that is drawn.

Under sorted labels, a lender is run with the labels of the problem that it lends to. Otherwise an
ablation would also move the positions, and a site that holds nothing else would seem to matter.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.engine.edits import position_first
from sudoku_interp.engine.runner import Run, in_batches
from sudoku_interp.engine.sites import Site
from sudoku_interp.errors import InputError
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.sudoku.geometry import Grids
from sudoku_interp.sudoku.puzzles import puzzle_keys, scrambled
from sudoku_interp.tasks.pairs import Pairs

Lent = dict[Site, Float[Tensor, "#batch pos ..."]]


def lending_site(site: Site) -> Site:
    """Return the site whose values serve this one: the whole activation, or the same feature."""
    return Site(site.kind, site.layer) if site.feature is None else replace(site, role="all")


def draw_lenders(grids: Grids, source: Pairs, seed: int) -> Pairs:
    """Return for each grid a problem of `source` on another puzzle. This is the resample's draw.

    The seed and the grid's puzzle decide, so twins take the same problem.
    """
    source = source[source.order]
    own = puzzle_keys(grids)
    theirs = puzzle_keys(source.grids)
    if (theirs == theirs[0]).all() and (own == theirs[0]).any():
        raise InputError("resample ablation needs problems on at least two puzzles.")
    draws = scrambled(scrambled(own) + seed)
    while (same := theirs[draws % len(theirs)] == own).any():
        draws[same] = scrambled(draws[same])
    return source[np.asarray(draws % len(theirs))]


def lend(
    model: HookedSudokuTransformer,
    lenders: Pairs,
    sites: Collection[Site],
    length: int,
    lends_to: Grids | None,
) -> Lent:
    """Return each site's values at the lenders' first `length` tokens."""
    run = Run(model, lenders, read=np.full((len(lenders), 1), length - 1), lends_to=lends_to)
    cache = run.activations({site.hook for site in sites})
    lent = {}
    for site in sites:
        width = site.shape(model, length)[-1]
        lent[site] = position_first(site.kind, cache[site.hook])[:, :length, ..., :width]
    return lent


def lend_mean(
    model: HookedSudokuTransformer,
    lenders: Pairs,
    sites: Collection[Site],
    length: int,
    lends_to: Grids | None = None,
) -> Lent:
    """Return each site's mean over the lenders: one for all, or one for each of some grids."""

    def mean(grid: np.ndarray | None) -> list[Tensor]:
        def total(at: slice) -> list[Tensor]:
            some = lenders[at]
            grids = None if grid is None else np.tile(grid, (len(some), 1))
            lent = lend(model, some, sites, length, grids)
            return [site.carried(lent[site]).float().sum(dim=0) for site in sites]

        return [each / len(lenders) for each in in_batches(model, len(lenders), total, summed=True)]

    if lends_to is None:
        return {site: x[None].to(model.W_U) for site, x in zip(sites, mean(None), strict=True)}
    _, firsts, which = np.unique(puzzle_keys(lends_to), return_index=True, return_inverse=True)
    by_site = zip(*map(mean, lends_to[firsts]), strict=True)
    rows = send(which, model.device)
    return {s: torch.stack(x).to(model.W_U)[rows] for s, x in zip(sites, by_site, strict=True)}
