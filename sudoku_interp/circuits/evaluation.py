"""The one way to judge a circuit: run it alone, and see how much of the model's answer it keeps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from sudoku_interp.circuits.edge_graph import EdgeGraph, Mask, Nodes
from sudoku_interp.circuits.edge_runner import EdgeRun
from sudoku_interp.circuits.node_runner import NodeRun
from sudoku_interp.engine import statistics
from sudoku_interp.engine.interventions import Mean, Scene, Zero
from sudoku_interp.engine.metrics import Metric, Scorer, metric_name
from sudoku_interp.engine.runner import ReadLogits, Run, as_numpy, in_batches
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.memory import most_under_own_budget, pair_batches
from sudoku_interp.tasks.problems_or_twins import Subjects

#: What a node or an edge carries when it is outside the circuit.
Ablation = Literal["donor", "mean", "zero"]
_INTERVENTIONS = {"mean": Mean, "zero": Zero}
#: How many examples may stay prepared. One batch always does.
_MOST_PREPARED = 64
Examples = Int[np.ndarray, "example"]
Runner = TypeVar("Runner", EdgeRun, NodeRun)


@dataclass(frozen=True)
class Trial:
    """The examples on which circuits are run. An example is one pair, or two twins."""

    model: HookedSudokuTransformer
    subjects: Subjects
    graph: EdgeGraph
    metric: Metric | None = None
    ablation: Ablation = "donor"
    #: A search runs many circuits on the same examples, so some batches stay prepared.
    _prepared: dict[Any, Any] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.subjects.pairs) // self._sides

    def __getitem__(self, examples: Examples) -> Self:
        pairs = self.subjects.pairs[self._rows(examples)]
        return replace(self, subjects=replace(self.subjects, pairs=pairs))

    @property
    def _sides(self) -> int:
        return 1 + self.subjects.are_twins

    @property
    def metric_name(self) -> str:
        return metric_name(self.metric, self.subjects.pairs, self.subjects.are_twins)

    def _rows(self, examples: Examples) -> Int[np.ndarray, "pair"]:
        return np.concatenate([examples + side * len(self) for side in range(self._sides)])

    def on_each_side(self, values: Float[Tensor, "example ..."]) -> Float[Tensor, "pair ..."]:
        return torch.cat([values] * self._sides)

    def paired(self, values: Float[Tensor, "pair ..."]) -> Float[Tensor, "example ..."]:
        return torch.sub(*values.chunk(2)) if self.subjects.are_twins else values

    def score(self, run: Run, logits: ReadLogits) -> Float[Tensor, "pair"]:
        return self._scorer(logits[None], run)[0]

    def in_batches(
        self,
        runner: type[Runner],
        work: Callable[[Runner, Examples], Tensor],
        examples: Examples | None = None,
        summed: bool = False,
    ) -> np.ndarray:
        """Return what `work` finds on each batch of these examples or of all, joined or summed."""
        chosen = np.arange(len(self)) if examples is None else examples
        cost = runner.cost * self._sides

        def on_batch(at: slice) -> list[Tensor]:
            return [work(self._batch(runner, chosen, at), chosen[at])]

        return as_numpy(in_batches(self.model, len(chosen), on_batch, cost=cost, summed=summed)[0])

    def _batch(self, runner: type[Runner], chosen: Examples, at: slice) -> Runner:
        key = runner, tuple(chosen[at])
        if key not in self._prepared:
            room = min(_MOST_PREPARED, most_under_own_budget(self.model, runner.cost * self._sides))
            while self._prepared and sum(len(k[1]) for k in (*self._prepared, key)) > room:
                self._prepared.popitem()
            pairs = self.subjects.pairs[self._rows(chosen[at])]
            run = Run(self.model, pairs, only_read=runner is NodeRun)
            self._prepared[key] = runner(run, self.graph, self._stand_ins(run, at))
        batch: Runner = self._prepared[key]
        return batch

    def mean(self, nodes: Bool[Tensor, "role node"]) -> Float[Tensor, ""]:
        """Return a circuit's mean metric without waiting for the device. Call it in `measuring`."""
        every = np.arange(len(self))
        found = []
        for at in pair_batches(self.model, len(self), NodeRun.cost * self._sides):
            batch = self._batch(NodeRun, every, at)
            found.append(self.paired(self.score(batch.run, batch.logits(nodes))))
        return torch.cat(found).float().mean()

    def values(self, circuits: Sequence[Mask] | Sequence[Nodes]) -> Float[np.ndarray, "circuit n"]:
        """Return the metric that each circuit of edges, or of nodes, gives by itself."""

        def work(batch: Any, _: Examples) -> Tensor:
            known: dict[bytes, Tensor] = {}
            found = []
            effective: Any = list(map(batch.effective, circuits))
            # Circuits of nodes go to the device together.
            sent = send(np.stack(effective), self.model.device) if runner is NodeRun else effective
            for circuit, given in zip(effective, sent, strict=True):
                if (key := np.packbits(circuit).tobytes()) not in known:
                    known[key] = self.paired(self.score(batch.run, batch.logits(given)))
                found.append(known[key])
            return torch.stack(found, dim=1)

        runner: Any = EdgeRun if circuits[0].shape == self.graph.every.shape else NodeRun
        return self.in_batches(runner, work).T

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.metric)

    @cached_property
    def _scene(self) -> Scene:
        ablations = list(map(_INTERVENTIONS[self.ablation], self.graph.outputs))
        return Scene(self.model, self.subjects.pairs, ablations)

    def _stand_ins(self, run: Run, at: slice) -> list[Tensor] | None:
        if self.ablation == "donor":
            return None
        values = (each._edit(self._scene, run, at).value for each in self._scene.interventions)
        return [value.expand(len(run.pairs), *value.shape[1:]) for value in values]


def faithfulness(
    gained: Float[np.ndarray, "n"],
    gap: Float[np.ndarray, "n"],
    puzzles: statistics.Puzzles,
    metric: str,
) -> statistics.Estimate:
    """Return the share of the gap that a circuit gains, or NaN if there is no clear gap."""
    share = statistics.share_interval(gained, gap, puzzles, statistics.least_gap(metric))
    return statistics.as_estimate(share + 0)
