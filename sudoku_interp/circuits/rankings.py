"""Ways to rank the edges or the nodes of a graph. `Trial.values` judges what any of them gives."""

from collections.abc import Callable
from functools import partial
from itertools import cycle

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.optimize import brentq
from scipy.special import expit
from torch import Tensor

from sudoku_interp.circuits.edge_graph import Mask, Nodes
from sudoku_interp.circuits.edge_runner import EdgeRun
from sudoku_interp.circuits.evaluation import Examples, Trial
from sudoku_interp.circuits.gradients import Point, integrate
from sudoku_interp.circuits.node_runner import NodeRun
from sudoku_interp.circuits.paths import path_effects
from sudoku_interp.engine.runner import ReadLogits, Run
from sudoku_interp.model.devices import send

Edges = Int[np.ndarray, "edge"]
Attribution = Float[np.ndarray, "edge n"]

_GOLDEN_RATIO = (5**0.5 - 1) / 2
#: Each round of exact removal drops this share of the edges that are left.
_DROPPED = 0.15
#: Pruning reorders this many edges, for circuits whose sizes lie between these two.
_PRUNED = 250
_SMALLEST, _LARGEST = 5, 100
_PRUNING_STEPS = 64
_PRUNING_BATCH = 16
_PRUNING_RATE = 1.0
#: An edge's first score is this times the logarithm of its rank, so that few edges are half on.
_STEEPNESS = -4.3
_GATE_BATCH = 12
_GATE_RATE = 0.4
_SPARSITY_PENALTY = 0.004


def best_first(scores: Float[np.ndarray, "item"]) -> Int[np.ndarray, "item"]:
    return np.argsort(-scores, kind="stable")


def _spread(n: int) -> Float[np.ndarray, "n"]:
    """Return `n` numbers that cover 0 to 1 evenly, as do any that follow one another."""
    return ((0.5 + _GOLDEN_RATIO * np.arange(n)) % 1).astype(np.float32)


class _Shortfall:
    """How far a circuit's metric is from the model's, as a share of what there is to explain."""

    def __init__(self, trial: Trial, every: Mask | Nodes) -> None:
        none, self.whole = trial.values([np.zeros_like(every), every])
        self.gap = float(np.abs(self.whole - none).mean()) or 1.0
        self.trial = trial

    def __call__(
        self, run: Run, examples: Examples, logits: ReadLogits
    ) -> Float[Tensor, "example"]:
        values = self.trial.paired(self.trial.score(run, logits))
        return (values - send(self.whole[examples], values.device)).abs() / self.gap


def attribute(trial: Trial, steps: int) -> Attribution:
    """Return what integrated gradients credit to each edge, in each example."""
    # Saturated attention switches within a short part of the path, which a fixed grid of
    # points can step over. So each example's points are shifted by a different amount.
    shifts = _spread(len(trial)) * (steps > 1)
    along = (shifts[:, None] + np.arange(steps, dtype=np.float32)) / steps

    def work(batch: EdgeRun, examples: Examples) -> Tensor:
        points = trial.on_each_side(send(along[examples], trial.model.device))
        return trial.paired(batch.attribution(partial(trial.score, batch.run), points.T))

    return trial.in_batches(EdgeRun, work).T


@torch.inference_mode(False)
def by_pruning(trial: Trial, attribution: Attribution) -> Edges:
    """Learn scores for the best edges, so that the top few give the model's answer at any size.

    Attribution credits an edge for routes that only the whole model has. Here each step runs a
    circuit of another size, with the edges near its limit partly on, and follows the gradient.
    """
    order = best_first(np.abs(attribution).mean(axis=1))
    edges = order[:_PRUNED]
    shortfall = _Shortfall(trial, trial.graph.every)
    scores = torch.tensor(_STEEPNESS * np.log(3.0 + np.arange(len(edges))), device="cpu")
    optimiser = torch.optim.Adam([scores], _PRUNING_RATE, betas=(0.8, 0.95), eps=1e-4)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.3, _PRUNING_STEPS)
    batches = np.array_split(np.arange(len(trial)), -(-len(trial) // _PRUNING_BATCH))
    sizes = _SMALLEST * (min(_LARGEST, len(edges) / 2) / _SMALLEST) ** _spread(_PRUNING_STEPS)

    def gradient(size: float, examples: Examples) -> Float[np.ndarray, "edge"]:
        own = scores.numpy()
        limit = brentq(lambda x: expit(own - x).sum() - size, own.min() - 20, own.max() + 20)
        strengths = expit(own - limit)
        is_on = strengths > 0.01

        def work(batch: EdgeRun, some: Examples) -> Tensor:
            on = send(strengths[is_on].astype(np.float32), trial.model.device)
            return batch.gradient(partial(shortfall, batch.run, some), edges[is_on], on)

        found = np.zeros(len(edges))
        found[is_on] = trial.in_batches(EdgeRun, work, examples, summed=True) / len(examples)
        # The size is fixed, so whatever strength one edge gains, the others lose.
        slopes = strengths * (1 - strengths) * is_on
        return np.asarray(slopes * (found - slopes @ found / slopes.sum()))

    for size, examples in zip(sizes, cycle(batches)):
        scores.grad = torch.from_numpy(gradient(size, examples))
        optimiser.step()
        schedule.step()
    order[:_PRUNED] = edges[best_first(scores.numpy())]
    return order


def by_removal(trial: Trial, edges: Edges) -> Edges:
    """Order edges by dropping, round after round, those that the circuit misses least."""
    edges = edges.copy()
    left = len(edges)
    while left > 1:
        without = [trial.graph.mask(np.delete(edges[:left], index)) for index in range(left)]
        whole, *values = trial.values([trial.graph.every, *without])
        edges[:left] = edges[best_first(np.abs(np.array(values) - whole).mean(axis=1))]
        left -= max(1, int(_DROPPED * left))
    return edges


def by_paths(trial: Trial, attribution: Attribution) -> Edges:
    """Rank each edge between two heads by exact path patching, and the others by attribution."""
    paths = trial.graph.paths
    values = path_effects(trial.model, trial.subjects.pairs, [*paths.values()], trial.metric)
    effects = attribution.mean(axis=1)
    effects[list(paths)] = trial.subjects.paired(values[2:]).mean(axis=1)
    return best_first(np.abs(effects))


def by_nodes(trial: Trial, attribution: Attribution, steps: int, rng: np.random.Generator) -> Edges:
    """Rank each edge by the weaker of the two nodes that it joins, and then by attribution."""
    graph = trial.graph
    odds = learn_gates(trial, steps, rng)
    # The embeddings and the logits are in every circuit.
    odds = np.pad(odds, ((0, 0), (1, 1)), constant_values=np.inf)
    roles, receivers, senders = graph.every.nonzero()
    weaker = np.minimum(odds[roles, senders], odds.max(axis=0)[graph.owners[receivers]])
    return np.lexsort([-np.abs(attribution.mean(axis=1)), -weaker])


@torch.inference_mode(False)
def learn_gates(
    trial: Trial,
    steps: int,
    rng: np.random.Generator,
    redrawn: Callable[[Trial], Trial] = lambda trial: trial,
) -> Float[np.ndarray, "role node"]:
    """Return each node's log odds of being kept, learned under noisy 0-or-1 gates.

    This is subnetwork probing. `redrawn` may give each step's examples new donors.
    """
    device = trial.model.device
    every = trial.graph.every_node
    shortfall = _Shortfall(trial, np.ones_like(every))
    odds = torch.full(every.shape, 2.0, device=device, requires_grad=True)
    optimiser = torch.optim.Adam([odds], _GATE_RATE, betas=(0.8, 0.95))

    def work(batch: NodeRun, examples: Examples) -> Tensor:
        def run_at(noise: Float[Tensor, "example role node"]) -> Point:
            gates = (1.2 * (1.5 * (odds + noise)).sigmoid() - 0.1).clamp(0, 1)
            errors = shortfall(batch.run, examples, batch.gated(trial.on_each_side(gates)))
            return Point(errors + _SPARSITY_PENALTY * odds.sigmoid().sum(), [odds])

        noise = rng.logistic(size=(len(examples), *every.shape)).astype(np.float32)
        return integrate(run_at, [send(noise, device)])[0]

    for _ in range(steps):
        chosen = rng.permutation(len(trial))[:_GATE_BATCH]
        total = redrawn(trial).in_batches(NodeRun, work, chosen, summed=True)
        odds.grad = send(total / len(chosen), device)
        optimiser.step()
    return np.where(every, odds.detach().cpu().numpy(), -np.inf)
