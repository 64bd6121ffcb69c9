"""What each component of a circuit carries, and which tokens each head takes it from."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.circuits.evaluation import Trial
from sudoku_interp.engine.edits import Edit
from sudoku_interp.engine.metrics import logit_difference
from sudoku_interp.engine.runner import Run, as_numpy, in_runs
from sudoku_interp.engine.sites import Site, hook_name
from sudoku_interp.methods.activation_patching import patch
from sudoku_interp.model.devices import send, send_together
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
    own = pairs.recipient
    by = np.tile(rng.integers(1, SIZE, len(twins)), 2)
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


def sources(trial: Trial, sites: list[Site]) -> list[dict[str, Any]]:
    """Return, for each head and role that it attends to, the loss if its values are resampled."""
    if not (heads := [site for site in sites if site.kind == "z"]):
        return []
    model = trial.model
    pairs = trial.subjects.pairs
    roles = trial.graph.roles
    members = trial.graph.role_numbers(pairs)[..., None] == np.arange(len(roles))
    values = {site.layer: Site("v", site.layer) for site in heads}
    hooks = [hook_name(kind, layer) for layer in values for kind in ("z", "v", "pattern")]

    def attention(run: Run, at: slice) -> list[Float[Tensor, "head role"]]:
        member = send(members[at, : run.length], model.device).float()
        masses = []
        for site in heads:
            pattern = run.cache[hook_name("pattern", site.layer)][:, site.head].float()
            asking = member[..., roles.index(site.role)]
            masses.append(einsum(asking, pattern @ member, "b q, b q role -> role"))
        return [torch.stack(masses)]

    (masses,) = in_runs(model, pairs, attention, hooks, summed=True)
    shares = masses / masses.sum(dim=1, keepdim=True).clamp(min=1)
    wanted = [
        (site, source, float(own[source]))
        for site, own in zip(heads, shares, strict=True)
        for source in own.topk(_SOURCES).indices.tolist()
    ]

    # No two heads of the circuit have one head and role. So a single tensor can hold, for all those
    # of a layer, what each writes when the first of its sources is resampled, and so on.
    numbers = trial.graph.role_numbers(pairs)
    chosen = np.full((model.cfg.n_layers, _SOURCES, len(roles), model.cfg.n_heads), -1)
    for index, (site, source, _) in enumerate(wanted):
        chosen[site.layer, index % _SOURCES, roles.index(site.role), site.head] = source

    def resampled(run: Run, at: slice) -> list[Tensor]:
        theirs = run.from_donors(values.values())[0]
        role, sources = send_together([numbers[at, : run.length], chosen], model.device)
        outputs = {}
        for layer, rank in product(values, range(_SOURCES)):
            z, v, pattern = (run.cache[hook_name(k, layer)] for k in ("z", "v", "pattern"))
            is_source = sources[layer, rank][role].mT[..., None] == role[:, None, None]
            change = theirs[values[layer].hook] - v
            moved = einsum(pattern * is_source, change, "b h q k, b k h d -> b q h d")
            outputs[layer, rank] = z + moved
        variants = [
            [Edit(site, run.where(site.role), outputs[site.layer, index % _SOURCES])]
            for index, (site, _, _) in enumerate(wanted)
        ]
        found = torch.cat([run.logits[None], *run.rerun(variants)])
        return [logit_difference(found)[..., 0].T]

    totals = trial.subjects.paired(as_numpy(in_runs(model, pairs, resampled, hooks)[0]).T).sum(1)
    return [
        {"to": sites.index(site), "from": roles[source], "attention": mass, "effect": float(lost)}
        for (site, source, mass), lost in zip(wanted, 1 - totals[1:] / totals[0], strict=True)
    ]
