"""Edge circuits: rank every edge, then run the best ones by themselves."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from jaxtyping import Float

from sudoku_interp.circuits import rankings
from sudoku_interp.circuits.edge_graph import EdgeGraph
from sudoku_interp.circuits.edge_result import EdgeResult
from sudoku_interp.circuits.evaluation import Ablation, Trial, faithfulness
from sudoku_interp.engine import statistics
from sudoku_interp.engine.metrics import Metric
from sudoku_interp.errors import InputError, check_choice, check_int, check_type, listed
from sudoku_interp.methods.cross_task_patching import naked_twins
from sudoku_interp.model.fast_paths import require_unchanged
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.sudoku.puzzles import require_fresh
from sudoku_interp.tasks.formats import HIDDEN_SINGLE
from sudoku_interp.tasks.generate import Seed, make_rng
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.problems_or_twins import Subjects, both_twins
from sudoku_interp.tasks.twins import Twins, check_twins

Contrast = Literal["blocker", "layout"]
Ranking = Literal["pruning", "gradients", "paths", "nodes"]
_SIZES = (1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 100, 200, 500, 1000, 2000, 5000)
_GATE_STEPS = 100


def _subjects(
    model: HookedSudokuTransformer, given: Twins | Pairs, contrast: Contrast, ablation: Ablation
) -> Subjects:
    """Return the recipients that run a circuit, with their donors, in the order given."""
    check_model(model)
    require_unchanged(model, "an edge circuit, which gives each receiver its own stream,")
    check_choice("contrast", contrast, get_args(Contrast))
    check_choice("ablation", ablation, get_args(Ablation))
    if isinstance(given, Pairs):
        if contrast != "blocker":
            raise InputError("pairs have their own donors, so give them no contrast.")
        return Subjects.of(given)
    twins = check_twins(given)
    if ablation != "donor":
        if contrast != "blocker":
            raise InputError(f"a contrast chooses the donors, and {ablation} ablation has none.")
        return Subjects.of(twins)
    if contrast == "blocker":
        return Subjects.of(Pairs(twins.free, twins.blocked, twins.line))
    if twins.blocked.format != HIDDEN_SINGLE:
        raise InputError("the layout contrast needs Hidden Singles, and makes the Naked ones.")
    hidden = both_twins(twins)
    naked = both_twins(naked_twins(model, twins))
    # The other twin is the first donor, so that the blocker's cell has its role in both twins.
    pairs = Pairs(hidden.donor, naked.recipient, naked.line, hidden.line)
    return Subjects(pairs.with_donor(hidden.recipient), are_twins=True)


def _ranked(
    search: Trial, ranking: Ranking, steps: int, refine: int, rng: np.random.Generator
) -> tuple[rankings.Edges, Float[np.ndarray, "3 edge"]]:
    """Return the edges, best first, and their mean attributions with intervals."""
    attribution = rankings.attribute(search, steps)
    match ranking:
        case "pruning":
            order = rankings.by_pruning(search, attribution)
        case "gradients":
            order = rankings.best_first(np.abs(attribution.mean(axis=1)))
        case "paths":
            order = rankings.by_paths(search, attribution)
        case "nodes":
            order = rankings.by_nodes(search, attribution, _GATE_STEPS, rng)
    order[:refine] = rankings.by_removal(search, order[:refine])
    # In parts, since the bootstrap holds a thousand means of each edge.
    parts = np.array_split(attribution[order], -(-len(order) // 2000))
    bounds = [statistics.mean_interval(part, search.subjects.puzzles) for part in parts]
    return order, np.concatenate(bounds, axis=1).astype(np.float32)


def _method(ranking: Ranking, steps: int, refine: int, ablation: Ablation) -> str:
    parts = ["attribution patching" if steps == 1 else f"integrated gradients, {steps} steps"]
    if ranking != "gradients":
        parts.append(f"ranked by {ranking}")
    if refine:
        parts.append(f"best {refine} refined")
    if ablation != "donor":
        parts.append(f"{ablation} ablation")
    return ", ".join(parts)


def trace_edges(
    model: HookedSudokuTransformer,
    twins: Twins | Pairs,
    fresh: Twins | Pairs,
    *,
    by_role: bool = False,
    contrast: Contrast = "blocker",
    ablation: Ablation = "donor",
    ranking: Ranking = "pruning",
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
    With pairs, it runs on the recipients, and the other edges come from the donors. With
    `ablation="mean"` or `"zero"` the other edges carry that instead, and both twins are run.

    Each edge's attribution comes from integrated gradients with `steps` points; one step is plain
    attribution patching. `ranking="gradients"` ranks by that alone. The default, "pruning", then
    learns a better order for the best 250 by running small circuits of them. "paths" ranks the
    edges between heads by exact path patching, and "nodes" ranks by subnetwork probing. `refine`
    reorders that many of the best edges by removing them exactly. Each size is compared with
    `random` random circuits.

    Every receiver gets its own residual stream, with the norms computed afresh, so a circuit's
    output is exact under post-norm too. A mean is taken at each position, over both twins or over
    the recipients of pairs. Mean and zero ablation also remove what the twins have in common, so
    they need more edges than a donor does. A head that attends at 0% or 100% has almost no
    gradient, so one step can miss it; `refine=40` finds such an edge among the best 40.
    """
    known, new = (_subjects(model, each, contrast, ablation) for each in (twins, fresh))
    require_fresh(known.pairs.grids, new.pairs.grids, ("twins", "fresh"))
    check_type("by_role", by_role, bool)
    check_choice("ranking", ranking, get_args(Ranking))
    if ranking == "paths" and ablation != "donor":
        raise InputError(f"a path is patched from a donor, and {ablation} ablation has none.")
    graph = EdgeGraph.of(model, known.pairs, by_role)
    if not set(EdgeGraph.of(model, new.pairs, by_role).roles) <= set(graph.roles):
        raise InputError("by role, the fresh problems need the same format as the first ones.")
    total = len(graph.ends)
    asked = [size for size in _SIZES if size < total] if sizes is None else listed(sizes)
    sizes = sorted({0, total, *(check_int("a circuit's size", n, 0, total) for n in asked)})
    steps = check_int("steps", steps, 1)
    refine = check_int("refine", refine, 0, total)
    rng = make_rng(seed)
    controls = [rng.permutation(total) for _ in range(check_int("random", random, 0))]

    order, attribution = _ranked(
        Trial(model, known, graph, metric, ablation)[twins.order], ranking, steps, refine, rng
    )
    test = Trial(model, new, graph, metric, ablation)
    circuits = [graph.mask(edges[:size]) for edges in (order, *controls) for size in sizes]
    values = test.values(circuits).reshape(1 + len(controls), len(sizes), -1)
    senders, receivers, roles = map(list, zip(*(graph.ends[i] for i in order), strict=True))
    return EdgeResult(
        senders=senders,
        receivers=receivers,
        roles=roles,
        attribution=attribution,
        method=_method(ranking, steps, refine, ablation),
        metric=test.metric_name,
        sizes=sizes,
        values=values[0],
        random=values[1:],
        puzzles=new.puzzles,
        same_layout=ablation == "donor" and new.pairs.same_layout,
    )


def run_edges(
    model: HookedSudokuTransformer,
    twins: Twins | Pairs,
    edges: Sequence[str],
    *,
    contrast: Contrast = "blocker",
    ablation: Ablation = "donor",
    metric: Metric | None = None,
) -> statistics.Estimate:
    """Return the faithfulness of a circuit of your own, with its 95% interval.

    `edges` are names such as "L0H1 -> L2H0 Q" or "embed -> L0 MLP at blocker", as
    `EdgeResult.circuit` gives them. The other arguments are those of `trace_edges`.
    """
    subjects = _subjects(model, twins, contrast, ablation)
    names = list(map(str, listed(edges)))
    graph = EdgeGraph.of(model, subjects.pairs, by_role=any(" at " in name for name in names))
    test = Trial(model, subjects, graph, metric, ablation)
    circuit = graph.mask(graph.indices(names))
    none, some, whole = test.values([np.zeros_like(circuit), circuit, graph.every])
    return faithfulness(some - none, whole - none, subjects.puzzles, test.metric_name)
