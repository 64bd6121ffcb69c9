"""Subnetwork probing: learning a mask that keeps the few heads and MLPs that answer a line."""

from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float

from sudoku_interp.circuits.edge_graph import EdgeGraph, Nodes
from sudoku_interp.circuits.evaluation import Trial
from sudoku_interp.circuits.node_result import CircuitResult
from sudoku_interp.circuits.rankings import best_first, learn_gates
from sudoku_interp.circuits.wiring import carried, sources
from sudoku_interp.engine.lending import draw_lenders
from sudoku_interp.engine.statistics import MIN_GAP
from sudoku_interp.errors import InputError, check_float, check_int
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model, measuring
from sudoku_interp.sudoku.geometry import DIGITS
from sudoku_interp.sudoku.puzzles import require_fresh
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.generate import Seed, make_rng
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.problems_or_twins import Subjects
from sudoku_interp.tasks.twins import NoTwinsError, Twins, check_twins

RANDOM_CIRCUITS = 20


def _every_rotation(*sets: Twins) -> Pairs:
    sides = [side for twins in sets for side in (twins.blocked, twins.free)]
    problems = Problems.of([side.with_digit(digit) for side in sides for digit in DIGITS])
    return Pairs(problems, problems)


def _resampled(trial: Trial, source: Pairs, rng: np.random.Generator) -> Trial:
    """Return the same twins, with donors on other puzzles. Two twins take the same one."""
    pairs = trial.subjects.pairs
    donors = draw_lenders(pairs.grids, source, int(rng.integers(2**62))).recipient
    return replace(trial, subjects=Subjects(pairs.with_donor(donors), are_twins=True))


def _present(trial: Trial) -> Nodes:
    """Return the nodes that can reach the logits, at roles that some token has."""
    pairs = trial.subjects.pairs
    is_used = [pairs.tokens_with(role).any() for role in trial.graph.roles]
    return trial.graph.every_node & np.array(is_used)[:, None]


def _smallest(
    trial: Trial, odds: Float[np.ndarray, "role node"], possible: Nodes, needed: float
) -> Nodes:
    """Return the fewest of the best components that keep enough, less any that are not needed."""
    ranks = best_first(np.where(possible, odds, -np.inf).ravel()).argsort().reshape(odds.shape)
    device = trial.model.device
    with measuring(trial.model):
        order = send(ranks, device)
        size = 4
        while size < possible.sum() and trial.mean(order < size) < needed:
            size += max(2, size // 4)
        best = (ranks < size) & possible
        # The device makes each choice itself, so that nothing waits for it.
        kept = send(best, device)
        for rank in reversed(range(best.sum())):
            fewer = kept & (order != rank)
            kept = torch.where(fewer.any() & (trial.mean(fewer) >= needed), fewer, kept)
    return kept.cpu().numpy()


def _like(graph: EdgeGraph, kept: Nodes, possible: Nodes, rng: np.random.Generator) -> Nodes:
    """Return as many components in each layer, at random."""
    other = np.zeros_like(kept)
    layers = np.array([site.layer for site in graph.nodes])
    for layer in range(graph.n_layers):
        places = np.flatnonzero(possible & (layers == layer))
        other.flat[rng.choice(places, kept[:, layers == layer].sum(), replace=False)] = True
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

    This is subnetwork probing. A component is one head or MLP at one role. Outside the circuit,
    each takes its output from another puzzle at a random rotation, the same one for both twins.
    Embeddings are never replaced.

    Each component learns its odds of being kept, over `steps` updates of noisy gates with a
    sparsity penalty. The best are taken until they keep the share `keep`, and any that is not
    needed is then dropped. Faithfulness is measured on `fresh`, so it can fall short of `keep`. The
    control is 20 random circuits. Another seed can find another circuit that does as well.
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
    rng = make_rng(seed)
    known = Subjects.of(twins[twins.order])
    graph = EdgeGraph.of(model, known.pairs, by_role=True)
    source = _every_rotation(twins)
    search = _resampled(Trial(model, known, graph), source, rng)
    # The fresh twins may all lie on one puzzle, so the others lend to them too.
    test = _resampled(Trial(model, Subjects.of(fresh), graph), _every_rotation(twins, fresh), rng)
    every = np.ones_like(graph.every_node)
    if (whole := search.values([every]).mean()) < MIN_GAP:
        raise NoTwinsError(
            f"the twin difference is {whole:.1f} logits here, so there is no circuit to trace."
        )

    # A role that no fresh twin has, such as earlier lines at the first line, cannot be confirmed.
    possible = _present(search) & _present(test)
    odds = learn_gates(search, steps, rng, lambda some: _resampled(some, source, rng))
    kept = _smallest(search, odds, possible, keep * whole)
    places = sorted(np.argwhere(kept).tolist(), key=lambda place: graph.nodes[place[1]].layer)
    sites = [replace(graph.nodes[node], role=graph.roles[role]) for role, node in places]
    without = [kept.copy() for _ in places]
    for circuit, (role, node) in zip(without, places, strict=True):
        circuit[role, node] = False
    controls = [_like(graph, kept, possible, rng) for _ in range(RANDOM_CIRCUITS)]
    values = test.values([every, kept, ~kept, *without, *controls])
    return CircuitResult(
        components=[site.fields() for site in sites],
        roles=list(graph.roles),
        whole=values[0],
        alone=values[1],
        removed=values[2],
        without_each=values[3 : 3 + len(sites)],
        random=values[3 + len(sites) :].mean(axis=1),
        carries=carried(model, fresh[fresh.order], sites, rng),
        edges=sources(test, sites),
        puzzles=fresh.puzzles,
    )
