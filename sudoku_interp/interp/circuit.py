"""The few heads and MLPs that answer a line on their own, with everything else resampled."""

from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from sudoku_interp.errors import InputError, check_float, check_int
from sudoku_interp.interp.circuit_result import CircuitResult
from sudoku_interp.interp.engine import activations, logit_difference, pick
from sudoku_interp.interp.hooks import changing
from sudoku_interp.interp.roles import CELL_ROLES, EARLIER
from sudoku_interp.interp.sites import Site, hook_name
from sudoku_interp.interp.statistics import MIN_GAP
from sudoku_interp.interp.steering import both_twins
from sudoku_interp.interp.twins import NoTwinsError, Twins
from sudoku_interp.interp.wiring import carried, sources
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.memory import chunks
from sudoku_interp.sudoku.geometry import SIZE
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import LINE_ROLES
from sudoku_interp.tasks.generate import Seed, make_rng

#: A layer's units are its heads, then its MLP.
Gates = Float[Tensor, "#batch layer role unit"]
Kept = Bool[np.ndarray, "layer role unit"]

_BATCH, _RATE, _PRICE = 12, 0.4, 0.004
RANDOM_CIRCUITS = 20


def token_groups(twins: Twins) -> list[str]:
    """Roles that between them cover every token up to the read-out, each once."""
    form = twins.blocked.format
    prompt = form.roles[: form.position("line1.row_word")]
    return [*CELL_ROLES, *prompt, EARLIER, *LINE_ROLES[:-1]]


def strangers(twins: Twins, rng: np.random.Generator) -> Problems:
    """For each pair of twins, one of another pair with its digits rotated at random."""
    order = rng.permutation(len(twins))
    other = np.empty_like(order)
    other[order] = np.roll(order, 1)
    sides = Problems.of([twins.blocked, twins.free])
    picked = sides[other + len(twins) * rng.integers(2, size=len(twins))]
    return picked.rotate(rng.integers(SIZE, size=len(twins)))


class _Gated:
    """Runs twins with each component somewhere between its own output and a stranger's."""

    def __init__(
        self, model: HookedSudokuTransformer, twins: Twins, rng: np.random.Generator
    ) -> None:
        self.model, self.twins, self.roles = model, twins, token_groups(twins)
        pairs = both_twins(twins)
        length = pairs.readout.max() + 1
        self.tokens, self.read = pairs.recipient.tokens[:, :length], pairs.readouts()
        self.donors = strangers(twins, rng)
        self.groups = np.argmax([pairs.tokens_with(role)[:, :length] for role in self.roles], 0)
        cfg = model.cfg
        self.shape = cfg.n_layers, len(self.roles), cfg.n_heads + 1
        #: After the last layer only the read-out matters, and some roles have no token.
        self.possible = np.zeros(self.shape, dtype=bool)
        self.possible[:-1, np.unique(self.groups[np.arange(length) <= self.read])] = True
        self.possible[-1, self.roles.index("readout")] = True
        self.hooks = [hook_name(k, n) for n in range(cfg.n_layers) for k in ("z", "mlp_out")]

    def site(self, layer: int, role: int, unit: int) -> Site:
        if unit == self.model.cfg.n_heads:
            return Site("mlp_out", layer, self.roles[role])
        return Site("z", layer, self.roles[role], unit)

    def batch(self, rows: np.ndarray) -> dict[str, Tensor]:
        """Both twins of these rows. They share a stranger."""
        both, device = np.concatenate([rows, rows + len(self.twins)]), self.model.device
        donors = self.donors[rows].tokens[:, : self.tokens.shape[1]]
        cache = activations(self.model, donors, self.hooks)[1]
        own = {
            name: send(getattr(self, name)[both], device) for name in ("tokens", "read", "groups")
        }
        return own | {hook: torch.cat([value, value]) for hook, value in cache.items()}

    def _mixed(self, batch: dict[str, Tensor], gates: Gates) -> AbstractContextManager[None]:
        groups = batch["groups"][:, None, :, None]
        by_token = gates.expand(len(groups), -1, -1, -1).take_along_dim(groups, dim=2)

        def mix(index: int, x: Tensor) -> Tensor:
            layer = by_token[:, index // 2]
            share = layer[..., -1:] if index % 2 else layer[..., :-1, None]
            return batch[self.hooks[index]].lerp(x, share.to(x.dtype))

        return changing(self.model, [(hook, partial(mix, i)) for i, hook in enumerate(self.hooks)])

    def difference(self, batch: dict[str, Tensor], gates: Gates) -> Float[Tensor, "n"]:
        with self._mixed(batch, gates):
            logits = pick(self.model(batch["tokens"]), batch["read"])
        return torch.sub(*logit_difference(logits)[:, 0].chunk(2))

    @torch.no_grad()
    def measure(self, circuits: list[Kept]) -> Float[np.ndarray, "circuit n"]:
        """The twin difference that each circuit keeps."""
        gates = send(np.array(circuits, dtype=np.float32)[:, None], self.model.device)
        rows, columns = np.arange(len(self.twins)), []
        for at in chunks(self.model, 2 * len(rows)):
            if len(some := rows[at.start // 2 : at.stop // 2]):
                batch = self.batch(some)
                columns.append(torch.stack([self.difference(batch, each) for each in gates]))
        return torch.cat(columns, dim=1).float().cpu().numpy()


def _ranked(
    model: HookedSudokuTransformer, twins: Twins, steps: int, rng: np.random.Generator
) -> Float[np.ndarray, "layer role unit"]:
    """Learn each component's odds of being kept, at a price for each, under noisy 0-or-1 gates."""
    gated = _Gated(model, twins, rng)
    whole = send(gated.measure([np.ones(gated.shape, dtype=bool)])[0], model.device)
    odds = torch.full(gated.shape, 2.0, device=model.device, requires_grad=True)
    optimiser = torch.optim.Adam([odds], _RATE, betas=(0.8, 0.95))
    for _ in range(steps):
        gated.donors = strangers(twins, rng)
        rows = rng.permutation(len(twins))[:_BATCH]
        batch, wanted = gated.batch(rows), whole[send(rows, model.device)]
        noise = rng.logistic(size=(len(rows), *gated.shape)).astype(np.float32)
        with torch.enable_grad():
            gates = (1.2 * (1.5 * (odds + send(noise, model.device))).sigmoid() - 0.1).clamp(0, 1)
            kept = gated.difference(batch, torch.cat([gates, gates]))
            loss = (kept - wanted).abs().mean() / whole.mean() + _PRICE * odds.sigmoid().sum()
            (odds.grad,) = torch.autograd.grad(loss, odds)
        optimiser.step()
    return odds.detach().cpu().numpy()


def _smallest(gated: _Gated, odds: Float[np.ndarray, "layer role unit"], needed: float) -> Kept:
    """The shortest run of the best components that keeps enough, less those it can do without."""
    ranks = (-odds).ravel().argsort(kind="stable").argsort().reshape(odds.shape)
    size = 4
    while size < gated.possible.sum() and gated.measure([ranks < size]).mean() < needed:
        size += max(2, size // 4)
    kept = (ranks < size) & gated.possible
    for rank in reversed(range(kept.sum())):
        if gated.measure([kept & (ranks != rank)]).mean() >= needed:
            kept &= ranks != rank
    return kept


def _like(kept: Kept, possible: Kept, rng: np.random.Generator) -> Kept:
    """As many components in each layer, at random."""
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
    """Find components that keep a share of the twin difference on `twins`; measure on `fresh`.

    A component is one head or MLP at one role. Every other one takes its output from a stranger.
    """
    model.require_eval("a probe")
    check_float("keep", keep, 0, 1)
    check_int("steps", steps, 1)
    if min(len(twins), len(fresh)) < 2 or twins.blocked.format != fresh.blocked.format:
        raise InputError("a circuit needs two sets of two twins or more, in one format.")
    rng = make_rng(seed)
    chooser, judge = _Gated(model, twins, rng), _Gated(model, fresh, rng)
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
    values = judge.measure([np.ones_like(kept), kept, ~kept, *without, *controls])
    return CircuitResult(
        components=[asdict(site) for site in sites],
        roles=chooser.roles,
        whole=values[0],
        alone=values[1],
        removed=values[2],
        without_each=values[3 : 3 + len(sites)],
        random=values[3 + len(sites) :].mean(axis=1),
        carries=carried(model, fresh, sites, rng),
        edges=sources(model, fresh, judge.donors, sites, judge.roles, judge.groups),
        puzzles=fresh.puzzles,
    )
