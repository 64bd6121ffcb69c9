"""Edge circuits, against a slow reference written with hooks, and against TransformerLens."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import ARCHITECTURES, tiny_model
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp.circuits.edge_graph import EdgeGraph
from sudoku_interp.circuits.edge_runner import EdgeRun
from sudoku_interp.circuits.evaluation import Trial
from sudoku_interp.engine.metrics import logit_difference
from sudoku_interp.engine.runner import Run
from sudoku_interp.tasks.problems_or_twins import Subjects

TWINS = si.make_twins(3, line=None)
FIRST, OTHERS = si.make_twins(3), si.make_twins(3, line=None, seed=1)


def small(norm="post", positions="sinusoidal", **options):
    model = tiny_model(norm, positions, n_layers=2, **options).double()
    model.declare_training("digits-unpadded")
    return model


def reference(model, pairs, graph, weights, ablation="donor"):
    """Build each receiver's stream one sender at a time, and give it to the model's own hooks."""
    model.cfg.use_split_qkv_input = model.cfg.use_attn_result = model.cfg.use_hook_mlp_in = True
    post, live = model.cfg.norm == "post", {}
    _, donor = model.run_with_cache(model.to_tokens(pairs.donor))
    if ablation != "donor":
        own = model.run_with_cache(model.to_tokens(pairs.recipient))[1]
        donor = {
            hook: x.mean(dim=0, keepdim=True) * (ablation == "mean") for hook, x in own.items()
        }
    roles = np.argmax([pairs.tokens_with(role) for role in graph.roles], axis=0)
    senders, receivers = (sum(each, []) for each in (graph.senders, graph.receivers))  # noqa: RUF017

    def stream(receiver, stages):
        def mixed(sender, hook, *at):
            share = weights[roles, receivers.index(receiver), senders.index(sender), None]
            return torch.lerp(donor[hook][:, :, *at], live[hook][:, :, *at], share)

        x = mixed("embed", "blocks.0.hook_resid_pre")
        for stage in range(stages):
            block, name = model.blocks[stage // 2], f"blocks.{stage // 2}"
            if stage % 2:
                x = x + mixed(f"L{stage // 2} MLP", f"{name}.hook_mlp_out")
            else:
                heads = enumerate(graph.senders[stage + 1])
                x = (
                    x
                    + block.attn.b_O
                    + sum(mixed(s, f"{name}.attn.hook_result", h) for h, s in heads)
                )
            x = (block.ln2 if stage % 2 else block.ln1)(x) if post else x
        return x

    def feed(value, hook):
        layer, kind = hook.layer(), hook.name.rpartition("hook_")[2]
        if kind == "mlp_in":
            return stream(f"L{layer} MLP", 2 * layer + 1)
        heads = graph.senders[2 * layer + 1]
        return torch.stack([stream(f"{head} {kind[0].upper()}", 2 * layer) for head in heads], 2)

    inputs = [
        f"blocks.{n}.hook_{k}"
        for n in range(2)
        for k in ("q_input", "k_input", "v_input", "mlp_in")
    ]
    saving = (
        lambda name: name.endswith(("resid_pre", "result", "mlp_out")),
        lambda x, hook: live.update({hook.name: x}),
    )
    model.run_with_hooks(
        model.to_tokens(pairs.recipient), fwd_hooks=[saving, *((n, feed) for n in inputs)]
    )
    model.cfg.use_split_qkv_input = model.cfg.use_attn_result = model.cfg.use_hook_mlp_in = False
    logits = model.unembed(model.ln_final(stream("logits", 4)))
    return logit_difference(logits[range(len(pairs)), pairs.readout])


def quickly(model, twins, fresh, **options):
    """Trace edges with the least work, for a test that is not about the ranking."""
    return si.trace_edges(model, twins, fresh, **{"ranking": "gradients", "steps": 1, **options})


def graph_of(pairs, by_role):
    return EdgeGraph(2, 2, tuple(pairs.separate_roles) if by_role else ("all",))


PAIRS = {
    "twins": si.Pairs(TWINS.free, TWINS.blocked, TWINS.line),
    "same grid": si.Pairs(replace(FIRST.free, digits=FIRST.free.digits % 6 + 1), FIRST.free),
}


@pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)
@pytest.mark.parametrize("kind", PAIRS)
@torch.no_grad()
def test_any_circuit_gives_the_reference_s_logits(norm, positions, kind):
    model, pairs, rng = small(norm, positions), PAIRS[kind], np.random.default_rng(0)
    for by_role, share in ((False, 0.4), (False, 0.8), (True, 0.6)):
        graph = graph_of(pairs, by_role)
        mask = graph.every & (rng.random(graph.every.shape) < share)
        found = logit_difference(EdgeRun(Run(model, pairs), graph).logits(mask))[:, 0]
        assert_allclose(
            found, reference(model, pairs, graph, torch.tensor(mask).double()), atol=1e-9
        )


@pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)
@pytest.mark.parametrize("readers", ["none", "L0H", "L1H1 K"])
@torch.no_grad()
def test_stages_that_reach_no_key_or_value_may_run_at_the_read_out_alone(norm, positions, readers):
    model, pairs = small(norm, positions), PAIRS["same grid"]
    graph = graph_of(pairs, by_role=False)
    kept = [
        index
        for index, (sender, receiver, _) in enumerate(graph.ends)
        if receiver[-1] not in "KV" or (receiver.startswith(readers) and "MLP" not in sender)
    ]
    mask = graph.mask(np.array(kept))
    found = logit_difference(EdgeRun(Run(model, pairs), graph).logits(mask))[:, 0]
    assert_allclose(found, reference(model, pairs, graph, torch.tensor(mask).double()), atol=1e-9)


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("ablation", ["mean", "zero"])
@torch.no_grad()
def test_edges_that_are_ablated_to_their_mean_or_zero_give_the_reference_s_answer(norm, ablation):
    model = small(norm)
    subjects = Subjects.of(TWINS)
    graph = graph_of(subjects.pairs, by_role=False)
    mask = graph.every & (np.random.default_rng(0).random(graph.every.shape) < 0.7)
    none, some, whole = (
        subjects.paired(reference(model, subjects.pairs, graph, weights, ablation).numpy())
        for weights in torch.tensor(np.array([mask & False, mask, graph.every])).double()
    )
    assert_allclose(
        Trial(model, subjects, graph, None, ablation).values([mask])[0], some, atol=1e-6
    )
    result = quickly(model, OTHERS, TWINS, ablation=ablation, sizes=[])
    assert_allclose(result.values, [none, whole], atol=1e-6)
    assert_allclose(whole, si.twin_difference(model, TWINS), atol=1e-5)


@pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES[2:5])
def test_a_circuit_of_nodes_equals_the_circuit_of_all_their_edges(norm, positions):
    subjects = Subjects.of(PAIRS["twins"])
    graph = graph_of(subjects.pairs, by_role=True)
    trial = Trial(small(norm, positions), subjects, graph)
    nodes = np.random.default_rng(0).random(graph.every_node.shape) < 0.6
    edges = graph.every & np.pad(nodes, ((0, 0), (1, 0)), constant_values=True)[:, None]
    found, whole = trial.values([nodes, np.ones_like(nodes)])
    assert_allclose(found, trial.values([edges])[0], atol=1e-6)
    assert np.abs(found - whole).max() > 1e-3


def test_a_patched_path_equals_the_circuit_without_that_edge():
    model = small()
    pairs = PAIRS["twins"]
    graph = graph_of(pairs, by_role=False)
    every = np.arange(len(graph.ends))
    circuits = [graph.every, *(graph.mask(np.delete(every, number)) for number in graph.paths)]
    whole, *without = Trial(model, Subjects.of(pairs), graph).values(circuits)
    effects = [si.patch_paths(model, pairs, *ends).effect[0] for ends in graph.paths.values()]
    assert_allclose(without - whole, effects, atol=1e-5)
    assert len(effects) == 12
    assert np.abs(effects).max() > 1e-3


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_the_gradient_inside_a_circuit_is_the_reference_s(norm):
    model = small(norm)
    pairs = PAIRS["twins"]
    graph = graph_of(pairs, by_role=True)
    rng = np.random.default_rng(0)
    edges = rng.permutation(len(graph.ends))[: len(graph.ends) * 2 // 3]
    strengths = torch.tensor(rng.random(len(edges)))
    places = np.flatnonzero(graph.every)[edges]
    weights = torch.zeros(graph.every.size).double().index_copy(0, torch.tensor(places), strengths)
    reference(
        model, pairs, graph, weights.requires_grad_().view(graph.every.shape)
    ).sum().backward()
    with torch.no_grad():
        found = EdgeRun(Run(model, pairs), graph).gradient(logit_difference, edges, strengths)
    assert_allclose(found, weights.grad[places], atol=1e-9)
    assert found.abs().max() > 1e-3


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("by_role", [False, True])
def test_attribution_at_the_recipient_is_the_derivative_of_the_mask(norm, by_role):
    model, pairs = small(norm), PAIRS["twins"]
    graph = graph_of(pairs, by_role)
    weights = torch.ones(graph.every.shape, dtype=torch.float64, requires_grad=True)
    reference(model, pairs, graph, weights).sum().backward()
    with torch.no_grad():
        run = EdgeRun(Run(model, pairs), graph)
        found = run.attribution(logit_difference, torch.ones(1, 3).double()).sum(dim=0)
    assert_allclose(found, weights.grad[graph.every], atol=1e-9)
    assert found.abs().max() > 1e-3


@pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES[:4])
@pytest.mark.parametrize("by_role", [False, True])
def test_the_curve_runs_from_the_donor_s_answer_to_the_recipient_s(norm, positions, by_role):
    model, naked = small(norm, positions), TWINS.as_naked_singles()
    ends = {
        "blocker": [si.run(model, side, line=TWINS.line) for side in (TWINS.free, TWINS.blocked)],
        "layout": [si.twin_difference(model, side) for side in (TWINS, naked)],
    }
    for contrast, expected in ends.items():
        options = {"by_role": by_role, "contrast": contrast, "sizes": [5], "random": 1}
        result = quickly(model, OTHERS, TWINS, **options)
        assert_allclose(result.values[[0, -1]], expected, atol=1e-5)


def test_cells_that_see_the_prompt_are_recomputed():
    model, pairs = small(grid_sees_prompt=True), PAIRS["same grid"]
    result = quickly(model, OTHERS, pairs, sizes=[])
    assert_allclose(result.values, [si.run(model, pairs.donor), si.run(model, pairs)], atol=1e-5)


def test_integrated_gradients_out_of_the_embeddings_sum_to_the_whole_effect():
    result = quickly(small(), FIRST, OTHERS, steps=256, sizes=[])
    total = result.to_frame().query("sender == 'embed'")["attribution"].sum()
    assert total == pytest.approx(si.twin_difference(small(), FIRST).mean(), rel=0.03)


@pytest.fixture(scope="module")
def planted():
    twins, fresh = (si.make_twins(16, seed=seed).with_digit(4) for seed in (1, 2))
    return lambda fault, **options: si.trace_edges(
        si.planted_model(fault, device="cpu"),
        twins,
        fresh[:8],
        contrast="layout",
        sizes=[4, 20],
        **options,
    )


ANSWER = {"L1 MLP -> logits", "L1H0 -> L1 MLP"}


@pytest.mark.parametrize(
    ("fault", "edges"),
    [
        ("addressing", {"embed -> L0H0 K", "L0H0 -> L1H0 Q", *ANSWER}),
        ("transport", {"embed -> L0H0 V", "L0H0 -> L1H0 Q", *ANSWER}),
        ("context", {"L0H5 -> L0 MLP", "L0 MLP -> L1H0 Q", *ANSWER}),
        ("matching", {"embed -> L0H5 K", "L0H5 -> L1H3 Q", "L1H3 -> L1 MLP", "L1 MLP -> logits"}),
    ],
)
@pytest.mark.parametrize("ranking", ["gradients", pytest.param("pruning", marks=pytest.mark.slow)])
def test_a_ranking_finds_a_fault_although_attention_is_saturated(planted, ranking, fault, edges):
    result = planted(fault, ranking=ranking)
    assert set(result.circuit(4)) == edges
    curve = result.curve.set_index("edges")
    assert_allclose(curve[["faithfulness", "random"]].iloc[[0, -1]], [[0, 0], [1, 1]], atol=1e-6)
    assert curve["faithfulness"][4] == pytest.approx(1, abs=0.01)
    assert abs(curve["random"][4]) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("ranking", ["paths", "nodes"])
def test_each_other_ranking_is_judged_on_the_same_curve_and_finds_the_fault(planted, ranking):
    result = planted("transport", ranking=ranking, random=0)
    assert {"embed -> L0H0 V", "L0H0 -> L1H0 Q", *ANSWER} <= set(result.circuit(20))
    assert result.curve.set_index("edges")["faithfulness"][20] == pytest.approx(1, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("ablation", ["mean", "zero"])
def test_run_edges_agrees_with_a_traced_curve_under_each_ablation(trained, ablation):
    twins, fresh = (si.make_twins(12, seed=seed).with_digit(2) for seed in (1, 2))
    result = si.trace_edges(trained, twins, fresh, ablation=ablation, sizes=[100], random=1)
    best = result.curve.set_index("edges").loc[100]
    kept = si.run_edges(trained, fresh, result.circuit(100), ablation=ablation)["value"]
    assert kept == pytest.approx(best["faithfulness"], abs=1e-3)
    assert kept > best["random"] + 0.3


@pytest.mark.slow
def test_pruning_gives_better_small_circuits_than_gradients_alone():
    model = si.HookedSudokuTransformer.from_pretrained("digits-unpadded", 3, recipe="fast-2")
    twins, fresh = (si.make_twins(16, seed=seed).with_digit(4) for seed in (1, 2))
    options = {"contrast": "layout", "sizes": [20], "random": 0}
    pruned, plain = (
        si.trace_edges(model, twins, fresh, ranking=ranking, **options).curve["faithfulness"][1]
        for ranking in ("pruning", "gradients")
    )
    assert pruned > plain + 0.15


def test_plain_gradients_miss_that_fault(planted):
    result = planted("addressing", ranking="gradients", steps=1, random=0)
    assert "L0H0 -> L1H0 Q" not in result.circuit(4)


def test_refining_puts_the_needed_edges_first_and_run_edges_agrees(planted):
    result = planted("addressing", ranking="gradients", refine=10, random=0)
    assert result.smallest() <= 4
    model, twins = si.planted_model(), si.make_twins(8).with_digit(4)
    kept, broken = (
        si.run_edges(model, twins, edges, contrast="layout")["value"]
        for edges in (result.circuit(), result.circuit()[1:])
    )
    assert (kept, broken) == pytest.approx((1, 0), abs=0.01)


def test_a_result_saves_exports_and_overlaps(tmp_path):
    first, second = (quickly(small(n), FIRST, OTHERS) for n in ("pre", "post"))
    first.save(tmp_path / "edges")
    loaded = si.Result.load(tmp_path / "edges")
    assert loaded.curve.equals(first.curve)
    kept = first.circuit(20)
    expected = len(kept) ** 2 / 46
    assert loaded.overlap(first, 20) == {
        "shared": kept,
        "jaccard": 1,
        "chance": pytest.approx(expected / (2 * len(kept) - expected)),
    }
    mine, theirs = set(kept), set(second.circuit(20))
    assert 0 < first.overlap(second, 20)["jaccard"] == len(mine & theirs) / len(mine | theirs)
    graph = json.loads(first.to_json(20))
    names = [f"{e['source']} -> {e['target']} {e['input']}".strip() for e in graph["edges"]]
    assert names == kept
    assert {edge["target"] for edge in graph["edges"]} <= {node["id"] for node in graph["nodes"]}
    with pytest.raises(si.InputError, match="different graphs"):
        first.overlap(quickly(small(), FIRST, OTHERS, by_role=True, sizes=[]))


def test_three_layers_of_ten_heads_have_1180_edges():
    assert len(EdgeGraph(3, 10).ends) == 1180


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: si.run_edges(m, FIRST, ["L1H0 -> L0H0 Q"]), "unknown edge"),
        (lambda m: si.trace_edges(m, FIRST, OTHERS, sizes=[10**6]), "size must be"),
        (lambda m: si.trace_edges(m, FIRST, OTHERS, contrast="digit"), "unknown contrast"),
        (lambda m: si.trace_edges(m, FIRST, OTHERS, ranking="prune"), "Did you mean 'pruning'"),
        (lambda m: si.run_edges(m, FIRST, [], ablation="means"), "Did you mean 'mean'"),
        (lambda m: si.run_edges(m, FIRST, [], ablation="zero", contrast="layout"), "has none"),
        (lambda m: si.trace_edges(m, FIRST, OTHERS, ablation="mean", ranking="paths"), "has none"),
        (lambda m: si.trace_edges(m, FIRST.free, FIRST), "must be Twins"),
        (
            lambda m: si.trace_edges(m, FIRST, OTHERS, metric=lambda x, p: x[:, 0].detach()),
            "differentiable",
        ),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(si.InputError, match=message):
        call(small())


def test_every_edge_of_a_circuit_lies_on_a_path(trained):
    twins, fresh = (si.make_twins(12, line=None, seed=seed).with_digit(2) for seed in (1, 2))
    result = quickly(trained, twins, fresh, steps=2, sizes=[12], random=0)
    size = next(size for size in range(1, 99) if 0 < len(result.circuit(size)) < size)
    circuit, best = result.circuit(size), result.to_frame()["edge"][:size].tolist()
    ends = [re.fullmatch(r"(.*) -> (.*?)(?: [QKV])?", edge).groups() for edge in circuit]
    senders, receivers = map(set, zip(*ends, strict=True))
    assert senders - {"embed"} == receivers - {"logits"}
    assert si.run_edges(trained, fresh, circuit) == pytest.approx(
        si.run_edges(trained, fresh, best)
    )
