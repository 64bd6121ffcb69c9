"""Edge circuits: rank every edge by attribution, then run the best ones by themselves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.circuits.edge_graph import EdgeGraph
from sudoku_interp.circuits.edge_result import EdgeResult, faithfulness
from sudoku_interp.circuits.edge_runner import EdgeRun
from sudoku_interp.engine import statistics
from sudoku_interp.engine.metrics import Metric, Scorer, metric_name
from sudoku_interp.engine.runner import ReadLogits, as_numpy, in_batches
from sudoku_interp.errors import InputError, check_choice, check_int, check_type, listed
from sudoku_interp.methods.cross_task_patching import naked_twins
from sudoku_interp.model.devices import send
from sudoku_interp.model.fast_paths import require_unchanged
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.sudoku.puzzles import require_fresh
from sudoku_interp.tasks.formats import HIDDEN_SINGLE
from sudoku_interp.tasks.generate import Seed, make_rng
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.problems_or_twins import blocked_minus_free, both_twins
from sudoku_interp.tasks.twins import Twins, check_twins

Contrast = Literal["blocker", "layout"]
Edges = Int[np.ndarray, "edge"]
_SIZES = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 100, 200, 500, 1000, 2000, 5000)
#: One pair with a stream for each receiver needs as much memory as this many plain pairs.
_COST = 4
#: Each round of refining drops this share of the edges that are left.
_DROPPED = 0.15
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class _Comparison:
    """The recipients run the circuit. Every other edge carries its output on the donor."""

    model: HookedSudokuTransformer
    pairs: Pairs
    metric: Metric | None
    #: Whether the pairs are blocked twins and then free ones, whose values are to be subtracted.
    are_twins: bool = False

    @classmethod
    def of(
        cls,
        model: HookedSudokuTransformer,
        given: Twins | Pairs,
        contrast: Contrast,
        metric: Metric | None,
    ) -> Self:
        check_model(model)
        require_unchanged(model, "an edge circuit, which gives each receiver its own stream,")
        check_choice("contrast", contrast, ("blocker", "layout"))
        if isinstance(given, Pairs):
            if contrast != "blocker":
                raise InputError("pairs have their own donors, so give them no contrast.")
            return cls(model, given, metric)
        twins = check_twins(given)
        if contrast == "blocker":
            return cls(model, Pairs(twins.free, twins.blocked, twins.line), metric)
        if twins.blocked.format != HIDDEN_SINGLE:
            raise InputError("the layout contrast needs Hidden Singles, and makes the Naked ones.")
        hidden, naked = both_twins(twins), both_twins(naked_twins(model, twins))
        # The other twin is the first donor, so that the blocker's cell has its role in both twins.
        pairs = Pairs(hidden.donor, naked.recipient, naked.line, hidden.line)
        return cls(model, pairs.with_donor(hidden.recipient), metric, True)

    @property
    def puzzles(self) -> statistics.Puzzles:
        return self.pairs.puzzles[: len(self.pairs) // (1 + self.are_twins)]

    def graph(self, by_role: bool) -> EdgeGraph:
        roles = self.pairs.separate_roles if by_role else ["all"]
        return EdgeGraph(self.model.cfg.n_layers, self.model.cfg.n_heads, tuple(roles))

    def _score(self, run: EdgeRun, logits: ReadLogits) -> Float[Tensor, "batch"]:
        return Scorer(self.metric)(logits[None], run.run)[0]

    def _paired(self, values: Float[Tensor, "n row"]) -> Float[np.ndarray, "row n"]:
        found = as_numpy(values).T
        return blocked_minus_free(found) if self.are_twins else found

    def attribution(self, graph: EdgeGraph, steps: int) -> Float[np.ndarray, "edge n"]:
        # Saturated attention switches within a short part of the path, which a fixed grid of
        # points can step over. So each pair's points are shifted by a different amount.
        n = len(self.puzzles)
        shifts = np.resize((0.5 + _GOLDEN_RATIO * np.arange(n)) % 1, len(self.pairs))
        along = (np.arange(steps)[:, None] + shifts * (steps > 1)).astype(np.float32) / steps

        def work(at: slice) -> list[Tensor]:
            run = EdgeRun(self.model, self.pairs[at], graph)
            points = send(along[:, at], self.model.device)
            return [run.attribution(lambda logits: self._score(run, logits), points)]

        return self._paired(in_batches(self.model, len(self.pairs), work, cost=_COST)[0])

    def values(self, graph: EdgeGraph, circuits: Sequence[Edges]) -> Float[np.ndarray, "circuit n"]:
        def work(at: slice) -> list[Tensor]:
            run = EdgeRun(self.model, self.pairs[at], graph)
            known: dict[bytes, Tensor] = {}
            found = []
            for edges in circuits:
                mask = graph.connected(graph.mask(edges), run.same_layout)
                if (key := np.packbits(mask).tobytes()) not in known:
                    known[key] = self._score(run, run.logits(mask))
                found.append(known[key])
            return [torch.stack(found, dim=1)]

        return self._paired(in_batches(self.model, len(self.pairs), work, cost=_COST)[0])

    def refined(self, graph: EdgeGraph, edges: Edges) -> Edges:
        """Order edges by dropping, round after round, those that the circuit misses least."""
        dropped: list[int] = []
        while len(edges) > 1:
            without = [np.delete(edges, index) for index in range(len(edges))]
            whole, *values = self.values(graph, [np.arange(len(graph.ends)), *without])
            errors = np.abs(np.array(values) - whole).mean(axis=1)
            edges = edges[np.argsort(-errors, kind="stable")]
            keep = len(edges) - max(1, int(_DROPPED * len(edges)))
            edges, dropped = edges[:keep], [*edges[keep:], *dropped]
        return np.array([*edges, *dropped], dtype=int)


def trace_edges(
    model: HookedSudokuTransformer,
    twins: Twins | Pairs,
    fresh: Twins | Pairs,
    *,
    by_role: bool = False,
    contrast: Contrast = "blocker",
    steps: int = 8,
    refine: int = 0,
    sizes: Sequence[int] | None = None,
    random: int = 3,
    metric: Metric | None = None,
    seed: Seed = 0,
) -> EdgeResult:
    """Rank every edge on `twins`, and measure circuits of the best ones on `fresh`.

    An edge runs from the embeddings, a head or an MLP to a later Q, K, V or MLP, or to the logits.
    `by_role` splits it by the role of its token. A circuit runs on the blocked twin, and every edge
    outside it carries its output on the free twin. With `contrast="layout"` it runs on the Naked
    Single, and the other edges come from the Hidden Single, so it explains why those two differ.
    With pairs, it runs on the recipients, and the other edges come from the donors.

    The ranking uses integrated gradients with `steps` points; one step is plain attribution
    patching. `refine` reorders that many of the best edges by removing them exactly, which is
    slower and gives better small circuits. Each size is compared with `random` random circuits.
    """
    search, test = (_Comparison.of(model, each, contrast, metric) for each in (twins, fresh))
    require_fresh(search.pairs.grids, test.pairs.grids, ("twins", "fresh"))
    search = _Comparison.of(model, twins[twins.order], contrast, metric)
    check_type("by_role", by_role, bool)
    graph, rng = search.graph(by_role), make_rng(seed)
    if not set(test.graph(by_role).roles) <= set(graph.roles):
        raise InputError("by role, the fresh problems need the same format as the first ones.")
    total, draws = len(graph.ends), check_int("random", random, 0)
    asked = [size for size in _SIZES if size < total] if sizes is None else listed(sizes)
    sizes = sorted({0, total, *(check_int("a circuit's size", n, 0, total) for n in asked)})
    check_int("refine", refine, 0, total)

    attribution = search.attribution(graph, check_int("steps", steps, 1))
    order = np.argsort(-np.abs(attribution.mean(axis=1)), kind="stable")
    order[:refine] = search.refined(graph, order[:refine])
    rankings = [order, *(rng.permutation(total) for _ in range(draws))]
    values = test.values(graph, [ranking[:size] for ranking in rankings for size in sizes])
    values = values.reshape(len(rankings), len(sizes), -1)
    senders, receivers, roles = map(list, zip(*(graph.ends[i] for i in order), strict=True))
    parts = np.array_split(attribution[order], -(-total // 2000))
    bounds = [statistics.mean_interval(part, search.puzzles) for part in parts]
    method = "attribution patching" if steps == 1 else f"integrated gradients, {steps} steps"
    return EdgeResult(
        senders=senders,
        receivers=receivers,
        roles=roles,
        attribution=np.concatenate(bounds, axis=1).astype(np.float32),
        method=method + (f", best {refine} refined" if refine else ""),
        metric=metric_name(metric, test.pairs, test.are_twins),
        sizes=sizes,
        values=values[0],
        random=values[1:],
        puzzles=test.puzzles,
        same_layout=test.pairs.same_layout,
    )


def run_edges(
    model: HookedSudokuTransformer,
    twins: Twins | Pairs,
    edges: Sequence[str],
    *,
    contrast: Contrast = "blocker",
    metric: Metric | None = None,
) -> statistics.Estimate:
    """Return the faithfulness of a circuit of your own, with its 95% interval.

    `edges` are names such as "L0H1 -> L2H0 Q" or "embed -> L0 MLP at blocker", as
    `EdgeResult.circuit` gives them. The other arguments are those of `trace_edges`.
    """
    test, names = _Comparison.of(model, twins, contrast, metric), list(map(str, listed(edges)))
    graph = test.graph(by_role=any(" at " in name for name in names))
    every = np.arange(len(graph.ends))
    none, some, whole = test.values(graph, [every[:0], graph.indices(names), every])
    name = metric_name(metric, test.pairs, test.are_twins)
    return faithfulness(some - none, whole - none, test.puzzles, name)
