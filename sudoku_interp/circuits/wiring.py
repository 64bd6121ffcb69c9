"""What each component of a circuit carries, and which tokens each head takes it from."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.engine.edits import Edit
from sudoku_interp.engine.metrics import logit_difference
from sudoku_interp.engine.runner import Run, as_numpy, in_batches
from sudoku_interp.engine.sites import Site, hook_name
from sudoku_interp.methods.activation_patching import patch
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.sudoku.geometry import COLUMN_OF, ROW_OF, SIZE
from sudoku_interp.sudoku.symmetry import rotate_digits
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.problems_or_twins import both_twins
from sudoku_interp.tasks.twins import Twins

#: A head's sources are looked for among this many of the roles that it attends to most.
_SOURCES = 4


def _moved(problems: Problems, rows: np.ndarray | int, columns: np.ndarray | int) -> Problems:
    """The prompt asks about other cells of the same grid."""

    def shift(cells: np.ndarray) -> np.ndarray:
        return (ROW_OF[cells] + rows) % SIZE * SIZE + (COLUMN_OF[cells] + columns) % SIZE

    goals = np.where(problems.goals < 0, -1, shift(problems.goals[:, None])[:, 0])
    return replace(problems, cells=shift(problems.cells), goals=goals)


def carried(
    model: HookedSudokuTransformer, twins: Twins, sites: list[Site], rng: np.random.Generator
) -> dict[str, list[float]]:
    """Return the share of the twin difference lost if a site's donor differs in one thing.

    Those runs only lend activations, so they need not be fair questions.
    """
    pairs = both_twins(twins)
    own, by = pairs.recipient, np.tile(rng.integers(1, SIZE, len(twins)), 2)
    donors = {
        "digit": replace(own, digits=rotate_digits(own.digits, by)),
        "row": _moved(own, 2 * (by[:, None] % 2 + 1), 0),
        "column": _moved(own, 0, 3),
        "blocker": Problems.of([twins.free, twins.free]),
    }
    found = {}
    for name, donor in donors.items():
        result = patch(model, pairs.with_donor(donor), sites)
        signs = np.repeat([1, -1], len(twins))
        found[name] = (-(result.effect[0] @ signs) / (result.recipient[0] @ signs)).tolist()
    return found


def sources(
    model: HookedSudokuTransformer,
    twins: Twins,
    donors: Problems,
    sites: list[Site],
    roles: list[str],
    groups: Int[np.ndarray, "n pos"],
) -> list[dict[str, Any]]:
    """Return, for each head and role that it attends to, the loss if its values are resampled."""
    pairs, heads = (
        both_twins(twins).with_donor(Problems.of([donors] * 2)),
        [s for s in sites if s.kind == "z"],
    )
    values = {site.layer: Site("v", site.layer) for site in heads}
    hooks = [hook_name(kind, layer) for layer in values for kind in ("z", "v", "pattern")]
    if not heads:
        return []

    def members(run: Run, at: slice) -> Float[Tensor, "batch pos role"]:
        return send(groups[at, : run.length, None] == np.arange(len(roles)), model.device).float()

    def attention(at: slice) -> list[Tensor]:
        run = Run(model, pairs[at], hooks)
        member, masses = members(run, at), []
        for site in heads:
            pattern = run.cache[hook_name("pattern", site.layer)][:, site.head].float()
            masses.append(
                einsum(
                    member[..., roles.index(site.role)], pattern @ member, "b q, b q role -> role"
                )
            )
        return [torch.stack(masses)]

    (masses,) = in_batches(model, len(pairs), attention, summed=True)
    most = (masses / masses.sum(dim=1, keepdim=True).clamp(min=1)).topk(_SOURCES)
    wanted = [
        (site, *found)
        for site, indices, shares in zip(
            heads, most.indices.tolist(), most.values.tolist(), strict=True
        )
        for found in zip(indices, shares, strict=True)
    ]

    def resampled(at: slice) -> list[Tensor]:
        run = Run(model, pairs[at], hooks)
        theirs, member, found = (
            run.patches(values.values())[0],
            members(run, at),
            [run.logits[None]],
        )
        for site, source, _ in wanted:
            z, v, pattern = (run.cache[hook_name(k, site.layer)] for k in ("z", "v", "pattern"))
            change = (theirs[values[site.layer]].value - v) * member[..., source, None, None]
            value = z + einsum(pattern, change.to(z.dtype), "b h q k, b k h d -> b q h d")
            where = groups[at, : run.length] == roles.index(site.role)
            found += run.rerun([[Edit(site, where, value)]])
        return [logit_difference(torch.cat(found))[..., 0].T]

    totals = np.repeat([1, -1], len(twins)) @ as_numpy(in_batches(model, len(pairs), resampled)[0])
    return [
        {"to": sites.index(site), "from": roles[source], "attention": mass, "effect": float(lost)}
        for (site, source, mass), lost in zip(wanted, 1 - totals[1:] / totals[0], strict=True)
    ]
