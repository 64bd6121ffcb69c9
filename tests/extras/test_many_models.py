"""Snapshots, a method over several models, and the comparison of two."""

import numpy as np
import pytest
import torch
from conftest import tiny_model, tiny_recipe
from torch.testing import assert_close

import sudoku_interp as si

Model = si.HookedSudokuTransformer
TWINS = si.make_twins(12)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    si.train("digits-unpadded", folder, recipe=tiny_recipe(), snapshot_every=4, progress=False)
    return folder


def test_a_method_maps_over_a_run_s_snapshots(run, tmp_path):
    result = si.map_models(run, lambda model: si.logit_lens(model, TWINS), control=True)
    result.save(tmp_path / "table")
    frame = si.Result.load(tmp_path / "table").to_frame()
    assert frame.equals(result.to_frame())
    assert list(frame.groupby(["model", "update"], sort=False).groups) == [
        *(("digits-unpadded seed 0", update) for update in (4, 8)),
        ("random weights", 0),
    ]
    early = si.logit_lens(Model.from_pretrained(run, update=4), TWINS).to_frame()
    assert frame.query("update == 4")["value"].tolist() == early["value"].tolist()
    line = result.plot().axes[0].lines[-2]
    assert line.get_xdata().tolist() == [4, 8]


@pytest.mark.parametrize(
    ("found", "columns"),
    [
        (2.5, {"value": 2.5}),
        (torch.tensor([1.0, 4.0]), {"value": 2.5}),
        ({"a": np.array([1, 4]), "model": "text"}, {"a": 2.5, "own model": "text"}),
    ],
)
def test_whatever_a_method_returns_becomes_rows(model, found, columns):
    result = si.map_models({"$first": model, "second": model}, lambda _: found)
    rows = [{"model": name, "update": 0, **columns} for name in ("$first", "second")]
    assert result.to_frame().to_dict("records") == rows
    assert "img" in result._repr_html_()


def test_models_with_one_name_stay_apart(model):
    assert si.map_models([model, model], lambda _: 1).to_frame()["model"].nunique() == 2


def test_bad_arguments_are_refused(run, model, tmp_path):
    for call, message in (
        (lambda: si.map_models(tmp_path, len), "holds no snapshots"),
        (lambda: si.map_models([], len), "no models"),
        (lambda: si.map_models([model], lambda _: np.ones((2, 2))), "must return"),
        (lambda: Model.from_pretrained(run, update=5), r"at updates \[4, 8\], not at 5"),
        (lambda: Model.from_pretrained("digits-alibi", update=900), "no snapshots of digits-alibi"),
        (lambda: si.compare_models(model, model, TWINS[:5]), "six or more"),
    ):
        with pytest.raises(si.InputError, match=message):
            call()


def test_the_shipped_snapshots_show_a_run_that_fails_and_one_that_does_not():
    table = si.shipped_snapshots()
    assert table.groupby("seed").size().min() >= 8
    assert sum(path.stat().st_size for path in table["path"]) < 20e6
    scores = []
    for row in table.groupby("seed").tail(1).itertuples():
        model = Model.from_pretrained(row.condition, row.seed, recipe=row.recipe, update=row.update)
        assert model.provenance.updates == row.update
        scores.append(si.evaluate(model, n=96).scores["held_out"]["whole_sequence"])
    assert min(scores) < 0.4 < 0.7 < max(scores)


def test_first_weights_and_data_have_separate_seeds(tmp_path):
    def trained(name, rate, **seeds):
        recipe = tiny_recipe(adam_lr=rate, muon_lr=0)
        si.train("all-direct", tmp_path / name, recipe=recipe, steps=2, progress=False, **seeds)
        return Model.from_pretrained(tmp_path / name)

    usual, same, other = (trained(f"a{d}", 0.01, seed=1, data_seed=d) for d in (None, 1, 2))
    assert_close(usual.state_dict(), same.state_dict())
    assert not usual.W_U.equal(other.W_U)
    assert other.provenance.data_seed == 2
    # With no learning to speak of, the weights are the first ones.
    still = [
        trained(f"b{s}{d}", 1e-12, seed=s, data_seed=d).W_U for s, d in ((1, 1), (1, 2), (2, 1))
    ]
    assert torch.allclose(still[0], still[1], atol=1e-6)
    assert not torch.allclose(still[0], still[2], atol=1e-2)


def test_heads_are_matched_whatever_their_order_and_axes():
    first, second = tiny_model(n_heads=4), tiny_model(n_heads=4)
    order, turn = [2, 0, 3, 1], torch.linalg.qr(torch.randn(4, 4))[0]
    with torch.no_grad():
        for block in second.blocks:
            for name, weight in block.attn.named_parameters():
                weight.copy_(weight if name == "b_O" else weight[order])
            attn = block.attn
            attn.W_V.copy_(attn.W_V @ turn), attn.b_V.copy_(attn.b_V @ turn)
            attn.W_O.copy_(turn.T @ attn.W_O)
    frame = si.compare_models(first, second, TWINS).to_frame()
    assert dict(zip(frame["second"], frame["first"], strict=True)) == {
        f"L{layer}H{new}": f"L{layer}H{old}" for layer in range(3) for new, old in enumerate(order)
    }
    assert frame["similarity"].min() > 0.999 > frame["control"].max()
    assert_close(
        *(torch.tensor(frame[f"{side}_effect"].to_numpy()) for side in ("first", "second"))
    )


def test_a_faulty_model_differs_from_a_sound_one_in_the_planted_heads():
    frame = si.compare_models(si.planted_model(), si.planted_model(None), TWINS).to_frame()
    differing = frame[(frame["first_attention"] - frame["second_attention"]).abs() > 0.5]
    assert set(differing["first"]) == set(differing["second"]) == {"L0H0", "L1H0"}
    assert set(differing["differs_in"]) <= {"Hidden Single, digit 4", "Hidden Single, digit 5"}


load = si.HookedSudokuTransformer.from_pretrained


@pytest.mark.slow
def test_two_trained_seeds_are_more_alike_than_the_control(trained):
    other = load("digits-unpadded", 1, recipe="fast-1")
    table = si.compare_models(trained, other, si.make_twins(100, line=None)).to_frame()
    assert (table["similarity"] > table["control"] + 0.1).any()


@pytest.mark.parametrize("value", [(1.0, 100.0), [1, 100], {"both": (1.0, 100.0)}])
def test_several_values_are_never_averaged_into_one(model, value):
    with pytest.raises(si.InputError, match="Return a dict"):
        si.map_models([model], lambda _: value)
