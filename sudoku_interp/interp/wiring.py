"""What each component of a circuit carries, and which tokens each head takes it from."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from einops import einsum
from jaxtyping import Int

from sudoku_interp.interp.edits import Edit
from sudoku_interp.interp.engine import Baseline, activations, logit_difference
from sudoku_interp.interp.pairs import Pairs
from sudoku_interp.interp.patching import patch
from sudoku_interp.interp.sites import Site, hook_name
from sudoku_interp.interp.steering import both_twins
from sudoku_interp.interp.twins import Twins
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.memory import chunks
from sudoku_interp.sudoku.geometry import COLUMN_OF, ROW_OF, SIZE
from sudoku_interp.sudoku.symmetry import rotate_digits
from sudoku_interp.tasks.batch import Problems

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
    """The share of the twin difference lost if a site comes from a run that differs in one thing.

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


@torch.no_grad()
def sources(
    model: HookedSudokuTransformer,
    twins: Twins,
    strangers: Problems,
    sites: list[Site],
    roles: list[str],
    groups: Int[np.ndarray, "n pos"],
) -> list[dict[str, Any]]:
    """For each head and role that it attends to, the loss when their values are a stranger's."""
    pairs, heads = both_twins(twins), [site for site in sites if site.kind == "z"]
    layers = {site.layer for site in heads}
    hooks = [hook_name(kind, layer) for layer in layers for kind in ("z", "pattern")]
    donors = np.tile(strangers.tokens[:, : groups.shape[1]], (2, 1))
    wanted: list[tuple[Site, int, float]] = []
    columns: list[torch.Tensor] = []
    for at in chunks(model, len(pairs)):
        some: Pairs = pairs[at]
        base = Baseline(model, some.recipient.tokens, some.readouts(), hooks)
        theirs = activations(model, donors[at, : base.length], [hook_name("v", n) for n in layers])[
            1
        ]
        own = groups[at, : base.length]
        member = send(own[..., None] == np.arange(len(roles)), model.device).float()
        for site in heads if not columns else ():
            pattern = base.cache[hook_name("pattern", site.layer)][:, site.head].float()
            asking = member[..., roles.index(site.role)]
            mass = einsum(asking, pattern @ member, "b q, b q role -> role") / asking.sum().clamp(1)
            most = mass.topk(_SOURCES)
            wanted += [
                (site, *x) for x in zip(most.indices.tolist(), most.values.tolist(), strict=True)
            ]
        found = [logit_difference(base.logits)[:, 0]]
        for site, source, _ in wanted:
            z, v, pattern = (base.cache[hook_name(k, site.layer)] for k in ("z", "v", "pattern"))
            change = (theirs[hook_name("v", site.layer)] - v) * member[..., source, None, None]
            value = z + einsum(pattern, change.to(z.dtype), "b h q k, b k h d -> b q h d")
            (logits,) = base.rerun([[Edit(site, own == roles.index(site.role), value)]])
            found.append(logit_difference(logits)[0, :, 0])
        columns.append(torch.stack(found).float().cpu())
    totals = torch.cat(columns, dim=1).numpy() @ np.repeat([1, -1], len(twins))
    return [
        {"to": sites.index(site), "from": roles[source], "attention": mass, "effect": float(lost)}
        for (site, source, mass), lost in zip(wanted, 1 - totals[1:] / totals[0], strict=True)
    ]
