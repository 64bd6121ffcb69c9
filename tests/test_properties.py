"""What must hold of every public method, and of every column that a result derives."""

import inspect
import pickle
from dataclasses import dataclass, fields
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import GRID, tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp.engine.sites import CELL_KINDS, HEAD_KINDS, KINDS, NEURON_KINDS


@dataclass(frozen=True)
class Data:
    problems: si.Problems
    others: si.Problems
    pairs: si.Pairs
    twins: si.Twins
    fresh: si.Twins
    train: si.Counterfactuals
    test: si.Counterfactuals
    grids: list

    def shuffled(self):
        rng = np.random.default_rng(0)

        def shuffle(value):
            order = rng.permutation(len(value))
            if isinstance(value, si.Counterfactuals):
                parts = (getattr(value, field.name)[order] for field in fields(value)[1:])
                return si.Counterfactuals(value.variable, *parts)
            return [value[i] for i in order] if isinstance(value, list) else value[order]

        return Data(*(shuffle(getattr(self, field.name)) for field in fields(self)))


def make_data():
    problems, others = si.hidden_singles(20, seed=1), si.hidden_singles(60, seed=2)
    twins, fresh = (si.make_twins(9, line=None, seed=seed).with_digit(2) for seed in (3, 4))
    train, test = (
        si.make_counterfactuals("candidate", si.hidden_singles(200, seed=seed), 16)
        for seed in (5, 6)
    )
    pairs = si.Pairs(twins.blocked, twins.free, twins.line)
    grids = [si.Grid(grid) for grid in si.hidden_singles(6, strict=True).grids[::2]]
    return Data(problems, others, pairs, twins, fresh, train, test, grids)


DATA = make_data()
HEAD, STREAM = si.Site("z", 2, "readout", 1), si.Site("resid_pre", 1, "readout")
QUERY = si.Site("q", 2, "all", 0)
ABLATIONS = [si.Mean(HEAD), si.Resample(STREAM), si.Intervention(QUERY, torch.zeros_like)]
SWEEP = [HEAD, si.Site("v", 2, "cells"), *ABLATIONS]


def centred(x):
    return x - x.mean(dim=0)


def features(model, data):
    pytest.importorskip("sae_lens", reason="sae-lens is not installed")
    site = si.Site("resid_pre", 1, "all")
    found = si.train_features(model, site, data.others, data.fresh, features=8, k=2, steps=3)
    return found.lost.assign(explained=found.variance_explained, most=found.frequency.max())


def edge_curve(model, data, **options):
    return si.trace_edges(model, data.twins, data.fresh, steps=2, sizes=[9, 40], **options).curve


def logits_of(model):
    return model(model.to_tokens(DATA.problems[:2])).flatten().detach()


#: A call of each public function that takes a model.
METHODS = {
    "run": lambda m, d: si.run(m, d.twins, [*ABLATIONS, si.Intervention(HEAD, centred)]),
    "activations": lambda m, d: si.activations(m, d.problems, HEAD).flatten(),
    "solve": lambda m, d: sorted(map(str, m.solve(d.problems[:], interventions=ABLATIONS[:2]))),
    "verify": lambda m, d: si.verify(m),
    "evaluate": lambda m, d: si.evaluate(m, d.grids, n=30),
    "attention_patterns": lambda m, d: si.attention_patterns(m, d.twins),
    "figure_2": lambda m, d: si.figure_2(m, DATA.twins[0]),
    "explore": lambda m, d: si.explore(m, DATA.problems[0], patch=HEAD),
    "patch": lambda m, d: si.patch(m, d.pairs, SWEEP),
    "patch_twins": lambda m, d: si.patch_twins(m, d.twins.with_digit(4), d.twins, SWEEP),
    "twin_difference": lambda m, d: si.twin_difference(m, d.twins),
    "patch_layouts": lambda m, d: si.patch_layouts(m, d.twins, SWEEP),
    "patch_naked_into_hidden": lambda m, d: si.patch_naked_into_hidden(m, d.twins, SWEEP),
    "patch_paths": lambda m, d: si.patch_paths(m, d.pairs, receivers=QUERY),
    "attribute_paths": lambda m, d: si.attribute_paths(m, d.pairs, receivers=QUERY, steps=2),
    "digit_rotation": lambda m, d: si.digit_rotation(m, d.twins.free, ["resample"], role="readout"),
    "logit_lens": lambda m, d: si.logit_lens(m, d.twins),
    "logit_attribution": lambda m, d: si.logit_attribution(m, d.twins),
    "linear_probe": lambda m, d: si.linear_probe(m, "candidate", d.others, {"new": d.problems}),
    "knock_out": lambda m, d: si.knock_out(m, d.twins, "blocker"),
    "force_attention": lambda m, d: si.force_attention(m, d.twins, "candidate"),
    "trace_circuit": lambda m, d: si.trace_circuit(m, d.twins, d.fresh, steps=2, keep=0.1),
    "cross_contexts": lambda m, d: si.cross_contexts(m, d.twins, [4]),
    "match_digits": lambda m, d: si.match_digits(m, d.twins),
    "split_attention": lambda m, d: si.split_attention(m, d.twins),
    "trace_edges": partial(edge_curve, ranking="gradients"),
    "pruned edges": edge_curve,
    "mean-ablated edges": partial(edge_curve, ranking="gradients", ablation="mean"),
    "run_edges": lambda m, d: si.run_edges(m, d.twins, ["embed -> L2H1 K", "L2H1 -> logits"]),
    "find_subspace": lambda m, d: si.find_subspace(m, STREAM, d.train, {"new": d.test}, epochs=2),
    "interchange": lambda m, d: si.interchange(
        m, si.CausalModel.built_in(), {"row": [HEAD, STREAM]}, d.others, 8
    ),
    "train_features": features,
    "top_examples": lambda m, d: si.top_examples(m, d.twins, si.Site("pre", 1, "cells", neuron=3)),
    "map_models": lambda m, d: si.map_models([m], lambda each: si.run(each, d.twins), control=True),
    "compare_models": lambda m, d: si.compare_models(m, m._untrained(9), d.twins),
    "weigh_hypotheses": lambda m, d: si.weigh_hypotheses(m, d.twins, d.fresh, 4),
    "fine_tune": lambda m, d: logits_of(si.fine_tune(m, d.problems, steps=2, batch_size=2)),
    "localise": lambda m, d: si.localise(m, d.grids, n_twins=2),
    "repair": lambda m, d: logits_of(si.repair(m, n=48)),
}
#: These fit all their puzzles at once, and refuse a budget that does not hold them.
LARGE = ("localise", "repair")
SLOW = (*LARGE, "train_features", "trace_circuit", "pruned edges", "mean-ablated edges")
BUDGETS = dict.fromkeys(LARGE, 0.4) | {"mean-ablated edges": 0.04}
CASES = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in METHODS]


def assert_same(found, expected):
    if isinstance(expected, si.Diagnosis):
        assert found.report["finding"] == expected.report["finding"]
    elif isinstance(expected, si.Result):
        assert_same(
            *(x.to_frame().drop(columns="problem", errors="ignore") for x in (found, expected))
        )
    elif isinstance(expected, pd.DataFrame | dict):
        tables = (pd.DataFrame([x]) if isinstance(x, dict) else x for x in (found, expected))
        pd.testing.assert_frame_equal(*tables, rtol=2e-3, atol=2e-3)
    elif isinstance(expected, np.ndarray | torch.Tensor):
        assert_allclose(*(np.sort(np.asarray(x)) for x in (found, expected)), rtol=2e-3, atol=2e-3)
    else:
        assert found == expected


@pytest.fixture(scope="module")
def failing():
    return si.HookedSudokuTransformer.from_pretrained(
        "digits-unpadded", 2, recipe="fast-1", device="cpu"
    )


@pytest.fixture(scope="module")
def labelled():
    """Sorted labels differ between problems, so they show any mixing of a batch's rows."""
    model = tiny_model("pre", "srl").declare_training("digits-srl")
    model.W_U.detach().mul_(30)
    return model


def test_every_public_function_of_a_model_is_covered():
    functions = {name: getattr(si, name) for name in si.__all__}
    takes_a_model = {
        name
        for name, function in functions.items()
        if inspect.isfunction(function)
        and next(iter(inspect.signature(function).parameters), "") in ("model", "models")
    }
    assert takes_a_model - {"make_sites"} == METHODS.keys() & functions.keys()


def check_invariance(name, model, gigabytes):
    expected = METHODS[name](model, DATA)
    with si.memory_budget(gigabytes):
        assert_same(METHODS[name](model, DATA.shuffled()), expected)
    assert_same(pickle.loads(pickle.dumps(expected)), expected)


@pytest.mark.parametrize("name", CASES)
def test_a_result_is_the_same_in_any_order_and_budget_and_it_pickles(name, failing):
    check_invariance(name, failing, BUDGETS.get(name, 0.02))


@pytest.mark.parametrize("name", [name for name in METHODS if name not in SLOW])
def test_it_is_so_under_sorted_labels_too(name, labelled):
    check_invariance(name, labelled, 0.004)


def test_every_public_value_pickles(failing):
    problem = si.HiddenSingle(GRID, (1, 2), 3, "row")
    minimal = si.make_minimal_pairs(DATA.problems, "line1.row")
    values = [
        *(getattr(DATA, field.name) for field in fields(DATA)),
        *(*si.CONDITIONS.values(), *si.RECIPES.values(), *si.shipped_models()),
        *(si.Zero(HEAD), si.Add(STREAM, 1.0), si.Replace(STREAM, 0.0), *ABLATIONS),
        *(si.Site("z", 0, direction=np.ones(32)), si.Scope(digits=[1]), si.Split("rows", [1])),
        *(problem, minimal, failing.solve(problem), failing.provenance, failing.cfg),
        *(si.InputError("why"), si.attention_patterns(failing, problem).circuitsvis().html),
    ]
    for value in values:
        assert repr(pickle.loads(pickle.dumps(value))) == repr(value)
    assert pickle.loads(pickle.dumps(failing.W_O)).equal(failing.W_O)
    assert logits_of(pickle.loads(pickle.dumps(failing))).equal(logits_of(failing))


@st.composite
def sites(draw, roles=("all", "cells", "blocker", "other_peers", "candidate", "row", "readout")):
    kind = draw(st.sampled_from(KINDS))
    layer = 0 if "embed" in kind else draw(st.integers(0, 2))
    head = draw(st.none() | st.integers(0, 1)) if kind in HEAD_KINDS else None
    neuron = draw(st.none() | st.integers(0, 5)) if kind in NEURON_KINDS else None
    roles = ("cells", "blocker") if kind in CELL_KINDS else roles
    return si.Site(kind, layer, draw(st.sampled_from(roles)), head, neuron)


def assert_all_zero(result):
    table = result.to_frame()
    derived = table.filter(regex="^(effect|recovery|repair|leakage)")
    assert derived.filter(regex="^recovery").notna().all(axis=None)
    assert_allclose(derived, 0, atol=1e-3)


@settings(max_examples=25)
@given(site=sites())
def test_an_idle_patch_scores_zero_in_every_column(failing, site):
    twins, gap = DATA.twins[:3], np.full(3, 5.0)
    idle = [site, si.Intervention(site, torch.clone), si.Add(site, 0.0)]
    assert_all_zero(si.patch_twins(failing, twins, twins, idle, gap=gap))
    assert_all_zero(si.patch(failing, DATA.pairs[:3], idle[1:]))


@pytest.mark.parametrize("role", ["blocker", "other_peers", "cells"])
def test_cells_are_the_same_in_both_tasks_so_patching_them_scores_zero(failing, role):
    sweep = si.make_sites(failing, role, ["resid_pre", "k", "v"])
    twins = si.make_twins(24).with_digit(5)
    assert_all_zero(si.patch_naked_into_hidden(failing, twins, sweep))


@pytest.mark.parametrize("method", [si.patch_paths, si.attribute_paths])
def test_an_idle_path_scores_zero(failing, method):
    same = si.Pairs(DATA.problems, DATA.problems)
    assert_allclose(method(failing, same, receivers=QUERY).effect, 0, atol=1e-4)


@settings(max_examples=25)
@given(
    st.lists(sites(), min_size=2, max_size=4, unique_by=lambda site: site.hook),
    st.lists(st.sampled_from([si.Zero, si.Mean, si.Resample]), min_size=4, max_size=4),
    st.randoms(use_true_random=False),
)
def test_independent_interventions_act_alike_in_any_order(labelled, places, actions, random):
    together = [action(site) for site, action in zip(places, actions, strict=False)]
    expected = si.run(labelled, DATA.twins[:3], together)
    random.shuffle(together)
    assert_allclose(si.run(labelled, DATA.twins[:3], together), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_each_control_fails_an_untrained_model(failing, seed):
    model, twins, fresh = failing._untrained(seed), DATA.twins, DATA.fresh
    assert si.evaluate(model, n=20).scores["within"]["final_answer"] <= 0.5
    assert si.localise(model, n_twins=2).verdict == "not learned"
    assert not si.weigh_hypotheses(model, twins, fresh, 4).supported
    for result in (
        si.patch_naked_into_hidden(model, twins, [HEAD]),
        si.knock_out(model, twins, "blocker"),
        si.force_attention(model, twins, "blocker"),
    ):
        assert result.to_frame()["recovery"].isna().all()
    assert si.trace_edges(model, twins, fresh, steps=1).curve["faithfulness"].isna().all()
    with pytest.raises(si.InputError, match="no circuit to trace"):
        si.trace_circuit(model, twins, fresh)

    many, new = si.make_twins(200, seed=1), si.make_twins(100, seed=2)
    probe = si.linear_probe(model, "blocked", many, {"new": new}).to_frame()
    assert (probe["low"] < probe["chance"] + 0.05).all()
    train, test = (
        si.make_counterfactuals("candidate", si.hidden_singles(200, seed=s), 64) for s in (1, 2)
    )
    found = si.find_subspace(model, STREAM, train, {"new": test}, epochs=2).to_frame()
    assert (found["low"] <= 0.5).all()
    for pair in ((failing, model), (model, failing)):
        table = si.compare_models(*pair, new).to_frame()
        assert table["similarity"].mean() < table["control"].mean()
