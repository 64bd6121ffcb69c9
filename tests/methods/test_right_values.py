"""Inputs on which a method could give a figure that misleads, each with its right value."""

import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import GRID, tiny_model
from numpy.testing import assert_allclose
from scipy import stats

import sudoku_interp as si
from sudoku_interp.engine.statistics import mean_interval, share_interval
from sudoku_interp.model.scoring import _effective_size

load = si.HookedSudokuTransformer.from_pretrained
TWINS, FRESH = (si.make_twins(12, line=None, seed=seed).with_digit(2) for seed in (1, 2))
STREAM = si.Site("resid_post", 1, "readout")


@pytest.fixture(scope="module")
def direct():
    return load("all-direct", recipe="fast-2")


def test_a_model_that_takes_a_shortcut_scores_chance_first(direct):
    table = si.evaluate(direct, n=400).to_frame().query("part == 'all'")
    assert table["problems"].tolist() == ["strict", "usual"]
    strict, usual = table.to_dict("records")
    assert strict["set"] == "within"
    assert strict["final_low"] < 0.5 < strict["final_high"] < 0.6
    assert usual["final_answer"] > 0.85
    assert direct.provenance.scores["within"]["final_answer"] < 0.55


def test_its_diagnosis_says_that_it_has_not_learned(direct):
    diagnosis = si.localise(direct, n_twins=4)
    assert diagnosis.verdict == "not learned"
    assert 40 < int(re.search(r"(\d+)% of strict", diagnosis.headline)[1]) < 60


def test_grids_with_no_strict_pair_cannot_pass_a_direct_model(direct):
    assert "within" not in si.evaluate(direct, [GRID]).scores
    assert si.localise(direct, [GRID], n_twins=2).verdict in ("inconclusive", "not learned")


def test_problems_that_go_alike_within_a_puzzle_count_as_one():
    puzzles = np.arange(200) // 10
    assert _effective_size(puzzles % 2 == 0, puzzles) == pytest.approx(20)
    assert _effective_size(np.arange(200) % 2 == 0, puzzles) == 200
    assert _effective_size(np.ones(200, dtype=bool), puzzles) == 20


def test_few_measurements_get_students_interval_and_one_gets_none(trained):
    values = np.array([1.0, 2.0, 4.0])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert_allclose(mean_interval(values, np.arange(3))[1:], expected)
    assert_allclose(share_interval(2 * values, np.full(3, 2.0), np.arange(3))[1:], expected)
    pair = si.Pairs(TWINS.blocked, TWINS.free, TWINS.line)[:1]
    (row,) = si.patch(trained, pair, si.Site("resid_pre", 0)).to_frame().to_dict("records")
    assert row["recovery"] == pytest.approx(1)
    assert np.isnan(
        [row[f"{a}_{b}"] for a in ("effect", "recovery") for b in ("low", "high")]
    ).all()


def test_a_patch_that_copies_the_answer_is_all_leakage_in_both_directions():
    model = load("digits-unpadded", 2, recipe="fast-1")
    site = si.Site("resid_post", 2, "readout")
    table = si.patch_naked_into_hidden(model, si.make_twins(24).with_digit(5), site).to_frame()
    assert (table["recovery"] > 0.5).all()
    assert_allclose(table["repair"], 0, atol=1e-3)


def test_a_function_gets_one_problem_at_a_time(trained):
    site = si.Site("z", 2, "readout")
    mean = si.Intervention(site, lambda x: x.mean(0).expand_as(x))
    assert_allclose(si.run(trained, TWINS, [mean]), si.run(trained, TWINS), atol=1e-4)


def test_a_metric_that_mixes_problems_is_refused(model):
    with pytest.raises(si.InputError, match="depends on the others in its batch"):
        si.run(model, TWINS, metric=lambda logits, _: logits[:, 9] - logits[:, 9].mean())


@pytest.mark.parametrize("seed", range(3))
def test_twins_are_resampled_from_the_same_source(trained, seed):
    last = si.Resample(si.Site("resid_post", 2, "readout"), seed=seed)
    assert_allclose(si.run(trained, TWINS, [last]), 0, atol=1e-4)
    assert_allclose(si.patch_twins(trained, TWINS, TWINS, [last]).leakage, 0, atol=1e-4)


def test_directions_that_overlap_cannot_both_be_set(model):
    a, b, c = (
        si.Site("resid_pre", 1, direction=v) for v in ([1] * 16, [1] + [0] * 15, [0, 1] + [0] * 14)
    )
    with pytest.raises(si.InputError, match="not orthogonal"):
        si.run(model, TWINS, [si.Zero(a), si.Zero(b)])
    with pytest.raises(si.InputError, match="not orthogonal"):
        model.solve(TWINS.free, interventions=[si.Zero(a), si.Zero(b)])
    plane = si.Site("resid_pre", 1, subspace=[b.direction, c.direction])
    both = si.run(model, TWINS, [si.Zero(b), si.Zero(c)])
    assert_allclose(both, si.run(model, TWINS, [si.Zero(plane)]), atol=1e-5)


@pytest.fixture
def features():
    """An autoencoder with random weights, whose feature 0 is never active."""
    rng = np.random.default_rng(0)
    shapes = (16, 12), (12,), (12, 16), (16,)
    W_enc, b_enc, W_dec, b_dec = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    b_enc[0] = -1e4
    return si.Features(STREAM.fields(), 4, W_enc, b_enc, W_dec / 8, b_dec, *[None] * 5)


def test_several_features_are_read_once_and_changed_together(model, features):
    def without(x):
        return x - features.encode(x)[..., :8] @ torch.tensor(features.W_dec[:8])

    zeros, by_hand = (
        [si.Zero(features.site(i)) for i in range(8)],
        [si.Intervention(STREAM, without)],
    )
    for listed in (zeros, zeros[::-1], zeros + zeros[3:]):
        assert_allclose(si.run(model, TWINS, listed), si.run(model, TWINS, by_hand), atol=1e-4)
    assert model.solve(TWINS.free, interventions=zeros) == model.solve(
        TWINS.free, interventions=by_hand
    )


def test_an_autoencoder_follows_its_edited_weights_and_pickles(model, features):
    reconstruction = pickle.loads(pickle.dumps(features.reconstruct()))
    assert_allclose(*(si.run(model, TWINS, [x]) for x in (reconstruction, features.reconstruct())))
    features.W_dec[:] = 0
    constant = si.run(model, TWINS.free, [si.Replace(STREAM, features.b_dec)])
    assert_allclose(si.run(model, TWINS.free, [features.reconstruct()]), constant, atol=1e-5)


def test_a_feature_that_never_fires_has_no_top_examples(model, features, tmp_path):
    si.top_examples(model, TWINS, features.site(0)).save(tmp_path / "examples")
    result = si.Result.load(tmp_path / "examples")
    assert result.to_frame().empty
    assert "never active" in repr(result)
    assert "never active" in result.plot().axes[0].texts[0].get_text()
    for feature in range(1, 12):
        table = si.top_examples(model, TWINS, features.site(feature), 24).to_frame()
        assert (table.query("example == 'top'")["activation"] > 0).all()


def test_variance_is_explained_about_the_tests_own_mean(trained):
    pytest.importorskip("sae_lens", reason="sae-lens is not installed")
    site, test = si.Site("resid_post", 1, "readout"), FRESH.with_digit(5)
    found = si.train_features(trained, site, TWINS, test, features=16, k=4, steps=20)
    x = si.activations(trained, test, site)
    error = (found.decode(found.encode(x)) - x).square().sum() / (x - x.mean(0)).square().sum()
    assert found.variance_explained == pytest.approx(1 - float(error), abs=1e-3)


PAIRS = si.make_counterfactuals("blocked", si.hidden_singles(100), 16)


@pytest.mark.parametrize(
    "call",
    [
        lambda m: si.linear_probe(m, "blocked", TWINS, {"same": TWINS.with_digit(5)}),
        lambda m: si.trace_edges(m, TWINS, TWINS),
        lambda m: si.trace_circuit(m, TWINS, TWINS[:6]),
        lambda m: si.weigh_hypotheses(m, TWINS, TWINS, 4),
        lambda m: si.train_features(m, STREAM, TWINS, TWINS),
        lambda m: si.find_subspace(m, STREAM, PAIRS, {"same": PAIRS}),
    ],
)
def test_a_test_on_the_puzzles_of_the_fit_is_refused(trained, call):
    with pytest.raises(si.InputError, match=r"100% of the problems in .* are on puzzles that"):
        call(trained)


def test_two_trained_seeds_are_more_alike_than_the_control(trained):
    other = load("digits-unpadded", 1, recipe="fast-1")
    table = si.compare_models(trained, other, si.make_twins(100, line=None)).to_frame()
    assert (table["similarity"] > table["control"] + 0.1).any()


def test_on_minimal_pairs_every_default_metric_compares_their_own_tokens(trained):
    pairs = si.make_minimal_pairs(si.hidden_singles(8), "line3.row")
    expected = si.run(trained, pairs, metric=si.token_difference)
    assert expected.max() < -1
    lens = si.logit_lens(trained, pairs)
    assert lens.metric == "token difference"
    for found in (
        lens.values[-1],
        si.logit_attribution(trained, pairs).values.sum(axis=0),
        si.run(trained, pairs),
        si.patch(trained, pairs, STREAM).recipient[0],
    ):
        assert_allclose(found, expected, atol=1e-3)
    assert pairs.token_roles[36:] == list(si.hidden_singles(1).format.roles)


def test_token_difference_works_on_a_task_with_words_of_its_own():
    @si.register("holds")
    class Holds(si.Task):
        question = "holds"

        def line_answers(self, problems):
            return problems.cells % 2 == 0

    model, problems = tiny_model(new_words=["other", "holds"]), si.task_problems("holds", 8)
    pairs = si.Pairs(replace(problems, cells=problems.cells ^ 1), problems)
    signs = np.where(problems.line_answers[:, 0], 1, -1)
    found = si.run(model, pairs, metric=si.token_difference)
    assert_allclose(found, signs * si.run(model, pairs), atol=1e-5)


@pytest.mark.parametrize("layout", [None, "spaced"])
def test_every_role_that_attention_prints_can_be_knocked_out(model, layout):
    twins = TWINS.as_naked_singles(layout) if layout else TWINS
    table = si.attention_patterns(model, twins).to_frame()
    roles = table.query("attention > 0")["to"].unique().tolist()
    assert "other_lines" in roles
    for role in roles:
        assert si.knock_out(model, twins, role, si.Site("pattern", 0, "readout")).effect.any()


@pytest.mark.parametrize("value", [(1.0, 100.0), [1, 100], {"both": (1.0, 100.0)}])
def test_several_values_are_never_averaged_into_one(model, value):
    with pytest.raises(si.InputError, match="Return a dict"):
        si.map_models([model], lambda _: value)


def test_every_edge_of_a_circuit_lies_on_a_path(trained):
    result = si.trace_edges(
        trained, TWINS, FRESH, ranking="gradients", steps=2, sizes=[12], random=0
    )
    size = next(size for size in range(1, 99) if 0 < len(result.circuit(size)) < size)
    circuit, best = result.circuit(size), result.to_frame()["edge"][:size].tolist()
    ends = [re.fullmatch(r"(.*) -> (.*?)(?: [QKV])?", edge).groups() for edge in circuit]
    senders, receivers = map(set, zip(*ends, strict=True))
    assert senders - {"embed"} == receivers - {"logits"}
    assert si.run_edges(trained, FRESH, circuit) == pytest.approx(
        si.run_edges(trained, FRESH, best)
    )


def test_a_view_gets_a_new_id_each_time_that_it_is_shown(model):
    view = si.attention_patterns(model, TWINS).circuitsvis()
    first, second = (re.findall(r"circuits-vis-[\w-]+", view._repr_html_()) for _ in range(2))
    assert len(first) == 2
    assert len({*first}) == len({*second}) == 1
    assert first != second


def test_too_many_counterfactuals_are_refused_before_any_is_drawn():
    with pytest.raises(si.InputError, match="the limit is 50,000,000"):
        si.make_counterfactuals("candidate", TWINS.free, 50_000_001)
