"""Subnetwork probing: learning a mask that keeps the few heads and MLPs that answer a line."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from sudoku_interp.circuits.node_result import CircuitResult
from sudoku_interp.circuits.wiring import carried, sources
from sudoku_interp.engine.metrics import logit_difference
from sudoku_interp.engine.runner import Run, as_numpy, in_batches
from sudoku_interp.engine.sites import Site
from sudoku_interp.engine.statistics import MIN_GAP
from sudoku_interp.errors import InputError, check_float, check_int
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.hooks import changing
from sudoku_interp.model.measuring import check_model
from sudoku_interp.model.quick_pass import Start, quick_pass
from sudoku_interp.sudoku.geometry import SIZE
from sudoku_interp.sudoku.puzzles import require_fresh
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.generate import Seed, make_rng
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.problems_or_twins import both_twins
from sudoku_interp.tasks.twins import NoTwinsError, Twins, check_twins

#: A layer's units are its heads, then its MLP.
Gates = Float[Tensor, "#batch layer role unit"]
Kept = Bool[np.ndarray, "layer role unit"]

_BATCH, _RATE, _SPARSITY_PENALTY = 12, 0.4, 0.004
RANDOM_CIRCUITS = 20


def resample_sources(twins: Twins, rng: np.random.Generator) -> Problems:
    """Return, for each pair of twins, one of another pair with its digits rotated at random."""
    order = rng.permutation(len(twins))
    other = np.empty_like(order)
    other[order] = np.roll(order, 1)
    sides = Problems.of([twins.blocked, twins.free])
    picked = sides[other + len(twins) * rng.integers(2, size=len(twins))]
    return picked.rotate(rng.integers(SIZE, size=len(twins)))


class _Masked:
    """Runs twins with each component between its own output and its resample source's."""

    def __init__(
        self, model: HookedSudokuTransformer, twins: Twins, rng: np.random.Generator
    ) -> None:
        self.model, self.twins = model, twins
        self.pairs, self.donors = both_twins(twins), resample_sources(twins, rng)
        self.roles = self.pairs.separate_roles
        #: Each token's index into `roles`.
        self.groups = np.argmax([self.pairs.tokens_with(role) for role in self.roles], axis=0)
        cfg = model.cfg
        self.shape = cfg.n_layers, len(self.roles), cfg.n_heads + 1
        #: After the last layer only the read-out matters, and some roles have no token.
        self.possible = np.zeros(self.shape, dtype=bool)
        self.possible[
            :-1, np.unique(self.groups[np.arange(self.groups.shape[1]) <= self.pairs.readouts()])
        ] = True
        self.possible[-1, self.roles.index("readout")] = True
        self.outputs = [Site(k, n) for n in range(cfg.n_layers) for k in ("z", "mlp_out")]

    def site(self, layer: int, role: int, unit: int) -> Site:
        if unit == self.model.cfg.n_heads:
            return Site("mlp_out", layer, self.roles[role])
        return Site("z", layer, self.roles[role], unit)

    def on_rows(self, rows: np.ndarray) -> Callable[[Gates], Float[Tensor, "n"]]:
        """Return a function from gates to these rows' twin differences. Twins share a source."""
        both = np.concatenate([rows, rows + len(self.twins)])
        run, donors = Run(self.model, self.pairs[both]), Pairs(self.donors[rows], self.donors[rows])
        last = np.full((len(rows), 1), run.length - 1)
        lender = Run(self.model, donors, read=last, lends_to=self.pairs.grids[rows])
        theirs = lender.quickly((), [site.hook for site in self.outputs])[1]
        theirs = {hook: torch.cat([value] * 2) for hook, value in theirs.items()}
        model, columns = self.model, send(run.columns, self.model.device)
        groups = send(self.groups[both, : run.length], model.device)
        each, start = torch.arange(len(both), device=model.device)[:, None], None
        if run.packs:
            first = model.blocks[0]
            resid = model(run.tokens, run.ids, stop_at_layer=0)
            start = Start(0, resid, *first.project(resid))  # type: ignore[operator]

        def mix(site: Site, gates: Gates, own: Tensor) -> Tensor:
            # A quick pass gives the last layer's outputs at the read-outs alone.
            at = columns if own.shape[1] < run.length else slice(None)
            layer = gates.expand(len(both), -1, -1, -1)[each, site.layer, groups[:, at]]
            share = layer[..., :-1, None] if site.kind == "z" else layer[..., -1:]
            return theirs[site.hook][:, at].lerp(own, share.to(own.dtype))

        def difference(gates: Gates) -> Tensor:
            with changing(model, [(s.hook, partial(mix, s, gates)) for s in self.outputs]):
                if start:
                    logits = quick_pass(model, run.tokens, run.ids, columns, start)
                else:
                    logits = run.forward()[0][:, columns]
            return torch.sub(*logit_difference(run.from_columns(logits))[:, 0].chunk(2))

        return difference

    @cached_property
    def _in_one_batch(self) -> Callable[[Gates], Float[Tensor, "n"]]:
        """The search measures many circuits on the same twins, so their sources are run once."""
        return self.on_rows(np.arange(len(self.twins)))

    def measure(self, circuits: list[Kept]) -> Float[np.ndarray, "circuit n"]:
        """Return the twin difference that each circuit keeps."""

        def work(at: slice) -> list[Tensor]:
            gates = send(np.array(circuits, dtype=np.float32)[:, None], self.model.device)
            rows = np.arange(len(self.twins))[at]
            difference = self._in_one_batch if len(rows) == len(self.twins) else self.on_rows(rows)
            return [torch.stack(list(map(difference, gates)), dim=1)]

        return as_numpy(in_batches(self.model, len(self.twins), work, cost=2)[0]).T


@torch.inference_mode(False)
def _ranked(
    model: HookedSudokuTransformer, twins: Twins, steps: int, rng: np.random.Generator
) -> Float[np.ndarray, "layer role unit"]:
    """Return each component's log odds of being kept, learned under noisy 0-or-1 gates."""
    masked = _Masked(model, twins, rng)
    whole = masked.measure([np.ones(masked.shape, dtype=bool)])[0]
    odds = torch.full(masked.shape, 2.0, device=model.device, requires_grad=True)
    optimiser = torch.optim.Adam([odds], _RATE, betas=(0.8, 0.95))

    def gradient(rows: np.ndarray, noise: np.ndarray, at: slice) -> list[Tensor]:
        difference, wanted = masked.on_rows(rows[at]), send(whole[rows[at]], model.device)
        with torch.enable_grad():
            gates = (1.2 * (1.5 * (odds + send(noise[at], model.device))).sigmoid() - 0.1).clamp(
                0, 1
            )
            errors = (difference(torch.cat([gates, gates])) - wanted).abs() / float(whole.mean())
            loss = (errors + _SPARSITY_PENALTY * odds.sigmoid().sum()).sum() / len(rows)
            return list(torch.autograd.grad(loss, odds))

    for _ in range(steps):
        masked.donors, rows = resample_sources(twins, rng), rng.permutation(len(twins))[:_BATCH]
        noise = rng.logistic(size=(len(rows), *masked.shape)).astype(np.float32)
        (total,) = in_batches(model, len(rows), partial(gradient, rows, noise), cost=2, summed=True)
        odds.grad = total.to(model.device)
        optimiser.step()
    return odds.detach().cpu().numpy()


def _smallest(masked: _Masked, odds: Float[np.ndarray, "layer role unit"], needed: float) -> Kept:
    """Return the fewest of the best components that keep enough, less any that are not needed."""
    ranks = (-odds).ravel().argsort(kind="stable").argsort().reshape(odds.shape)
    size = 4
    while size < masked.possible.sum() and masked.measure([ranks < size]).mean() < needed:
        size += max(2, size // 4)
    kept = (ranks < size) & masked.possible
    for rank in reversed(range(kept.sum())):
        if kept.sum() > 1 and masked.measure([kept & (ranks != rank)]).mean() >= needed:
            kept &= ranks != rank
    return kept


def _like(kept: Kept, possible: Kept, rng: np.random.Generator) -> Kept:
    """Return as many components in each layer, at random."""
    other = np.zeros_like(kept)
    for layer in range(len(kept)):
        chosen = rng.choice(np.flatnonzero(possible[layer]), kept[layer].sum(), replace=False)
        other[layer].flat[chosen] = True
    return other


def trace_circuit(
    model: HookedSudokuTransformer,
    twins: Twins,
    fresh: Twins,
    *,
    keep: float = 0.8,
    steps: int = 100,
    seed: Seed = 0,
) -> CircuitResult:
    """Return a circuit that keeps a share of the twin difference on `twins`, measured on `fresh`.

    A component is one head or MLP at one role. Every other one is resample-ablated.
    """
    check_model(model)
    check_float("keep", keep, 0, 1)
    check_int("steps", steps, 1)
    if (
        min(len(check_twins(twins)), len(check_twins(fresh))) < 2
        or twins.blocked.format != fresh.blocked.format
    ):
        raise InputError("a circuit needs two sets of two twins or more, in one format.")
    require_fresh(twins.blocked.grids, fresh.blocked.grids, ("twins", "fresh"))
    rng, order = make_rng(seed), fresh.order
    twins, fresh, as_given = twins[twins.order], fresh[order], order.argsort()
    chooser, judge = _Masked(model, twins, rng), _Masked(model, fresh, rng)
    if (whole := chooser.measure([chooser.possible]).mean()) < MIN_GAP:
        raise NoTwinsError(
            f"the twin difference is {whole:.1f} logits here, so there is no circuit to trace."
        )
    # A role that no fresh twin has, such as earlier lines at the first line, cannot be confirmed.
    chooser.possible &= judge.possible
    odds = np.where(chooser.possible, _ranked(model, twins, steps, rng), -np.inf)
    kept = _smallest(chooser, odds, keep * whole)
    places = [tuple(map(int, place)) for place in np.argwhere(kept)]
    sites = [chooser.site(*place) for place in places]
    without = [kept.copy() for _ in places]
    for circuit, place in zip(without, places, strict=True):
        circuit[place] = False
    controls = [_like(kept, chooser.possible, rng) for _ in range(RANDOM_CIRCUITS)]
    values = judge.measure([np.ones_like(kept), kept, ~kept, *without, *controls])[:, as_given]
    return CircuitResult(
        components=[site.fields() for site in sites],
        roles=chooser.roles,
        whole=values[0],
        alone=values[1],
        removed=values[2],
        without_each=values[3 : 3 + len(sites)],
        random=values[3 + len(sites) :].mean(axis=1),
        carries=carried(model, fresh, sites, rng),
        edges=sources(model, fresh, judge.donors, sites, judge.roles, judge.groups),
        puzzles=fresh.puzzles[as_given],
    )
