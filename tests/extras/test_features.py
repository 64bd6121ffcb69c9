import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import sudoku_interp as si

PROBLEMS = si.hidden_singles(6)
SITES = [
    si.Site("resid_pre", 1, "readout"),
    si.Site("z", 1, "text", 1),
    si.Site("post", 0, "cells"),
]


def random_features(model, site):
    rng, width = np.random.default_rng(0), site.shape(model, 0)[-1]
    shapes = (width, 12), (12,), (12, width), (width,)
    weights = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    return si.Features(
        site.fields(), 6, *weights, np.ones(12), np.ones(12), 0.5, np.ones((4, 2)), np.arange(2)
    )


@pytest.mark.parametrize("site", SITES, ids=str)
def test_each_intervention_changes_one_feature_and_keeps_the_error(model, site, tmp_path):
    random_features(model, site).save(tmp_path / "features")
    features, donors = si.Result.load(tmp_path / "features"), PROBLEMS.rotate(1)
    own, theirs = (
        features.encode(si.activations(model, each, site)) for each in (PROBLEMS, donors)
    )
    index = int(own.flatten(0, -2).std(dim=0).argmax())
    one, own, theirs = features.site(index), own[..., index], theirs[..., index]
    assert_allclose(si.activations(model, PROBLEMS, one), own, atol=1e-5)

    def with_value(value):
        change = (value - own)[..., None] * torch.tensor(features.W_dec[index])
        return si.run(model, PROBLEMS, [si.Add(site, change)]) - si.run(model, PROBLEMS)

    cases = [
        (one, theirs),
        (si.Zero(one), 0),
        (si.Mean(one), own.mean(dim=0)),
        (si.Replace(one, 2.0), 2),
        (si.Add(one, 1.5), own + 1.5),
        (si.Intervention(one, lambda x: 3 * x), 3 * own),
        (si.Resample(one, donors[:1]), theirs[:1]),
    ]
    for item, value in cases:
        at = slice(2 if isinstance(item, si.Resample) else 0, None)
        # All together too, since a sweep shares one donor's activations among its sites.
        result = si.patch(model, si.Pairs(donors, PROBLEMS)[at], [item, site, features.site(0)])
        assert_allclose(result.effect[0, 0], with_value(value)[at], atol=2e-4)
    assert abs(with_value(0)).max() > 1e-3
    result.save(tmp_path / "patched")
    assert f"F{index} " in si.Result.load(tmp_path / "patched").to_frame()["site"][0]


def test_a_feature_of_another_model_is_refused(model):
    features = replace(random_features(model, SITES[0]), b_dec=np.zeros(5))
    for site in (features.site(0), si.Site("resid_pre", 1, feature=3)):
        with pytest.raises(si.InputError, match="needs an autoencoder"):
            si.run(model, PROBLEMS, [si.Zero(site)])


def test_training_without_saelens_says_what_to_install(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "sae_lens", None)
    with pytest.raises(si.InputError, match="needs SAELens"):
        si.train_features(model, SITES[0], PROBLEMS, si.hidden_singles(2, seed=99))


@pytest.mark.slow
def test_a_trained_autoencoder_keeps_the_logit_difference(trained):
    pytest.importorskip("sae_lens")
    site, test = si.Site("resid_mid", 2, "readout"), si.make_twins(24).with_digit(1)
    features = si.train_features(trained, site, si.make_twins(300, seed=1), test, steps=400)
    lost = features.lost.set_index("version")["lost"]
    assert (
        abs(lost["reconstructed"]) < 0.15 * lost[["untrained autoencoder", "mean ablation"]].min()
    )
    assert features.variance_explained > 0.8
    spliced = si.run(trained, test, [features.reconstruct()]).mean() / 2
    assert spliced == pytest.approx(features.lost["logit_difference"][1], abs=1e-3)
    assert (features.encode(si.activations(trained, test, site)) > 0).sum(dim=1).max() <= 16


@pytest.mark.parametrize("role", ["readout", "cells", "other_copies"])
def test_top_examples_are_the_most_active_problems(model, role):
    problems, site = si.hidden_singles(20), si.Site("pre", 1, role, neuron=3)
    frame = si.top_examples(model, problems, site, 4).to_frame()
    values = si.activations(model, problems, site).reshape(20, -1).nan_to_num(-np.inf).amax(dim=1)
    assert_allclose(frame["activation"][:4], values.topk(4).values, atol=1e-6)
    assert_allclose(frame["activation"], values[frame["problem"].tolist()], atol=1e-6)
    cells = problems.cells[frame["problem"], 0]
    assert ((frame["row"] - 1) * 6 + frame["column"] - 1 == cells).all()


def test_top_examples_of_the_planted_decider_are_blocked():
    site = si.Site("post", 1, "readout", neuron=1)
    frame = si.top_examples(si.planted_model(None), si.make_twins(12), site, 12).to_frame()
    assert frame.groupby("example")["answer"].agg(set).to_dict() == {
        "top": {"no"},
        "random": {"yes", "no"},
    }
    with pytest.raises(si.InputError, match="one neuron, feature or direction"):
        si.top_examples(si.planted_model(None), PROBLEMS, si.Site("post", 1, "readout"))


TWINS, FRESH = (si.make_twins(12, line=None, seed=seed).with_digit(2) for seed in (1, 2))


STREAM = si.Site("resid_post", 1, "readout")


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
