from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import ARCHITECTURES, tiny_model
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp.engine.resuming import Resumable

HIDDEN, FRESH = si.hidden_singles(300, seed=1), si.hidden_singles(300, seed=2)
NAKED = HIDDEN.as_naked_singles()


def can_contain(grid, row, column, digit):
    """The rule of Sudoku, written out again."""
    board = grid.reshape(6, 6)
    box = board[row // 2 * 2 :, column // 3 * 3 :][:2, :3]
    return not board[row, column] and digit not in [*board[row], *board[:, column], *box.flat]


@pytest.mark.parametrize("variable", ["candidate", "row", "column", "blocked"])
def test_counterfactuals_have_the_solver_s_labels_and_no_shortcut(variable):
    found = si.make_counterfactuals(variable, FRESH, 64, donors=NAKED, line=2)
    own, donor = found.pairs.recipient, found.pairs.donor
    for index in range(len(found)):
        facts = [
            dict(
                zip(
                    ("row", "column", "candidate"),
                    (*divmod(side.cells[index, 1], 6), side.digits[index]),
                    strict=True,
                )
            )
            for side in (own, donor)
        ]
        if variable == "blocked":
            expected = can_contain(donor.grids[index], *facts[1].values())
        else:
            expected = can_contain(
                own.grids[index], *(facts[0] | {variable: facts[1][variable]}).values()
            )
            assert found.values[index] == facts[1][variable] + (variable != "candidate")
        assert found.answers[index] == expected
    assert (found.answers == own.line_answers[:, 1]).mean() == found.answers.mean() == 0.5
    assert (found.answers == donor.line_answers[:, 1]).mean() == (
        1 if variable == "blocked" else 0.5
    )


@pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)
@torch.no_grad()
def test_resuming_with_the_donor_s_values_is_patching(norm, positions):
    model, pairs = tiny_model(norm, positions), si.Pairs(NAKED[:3], FRESH[:3], 2)
    for site in (
        si.Site("resid_pre", 1, "text"),
        si.Site("resid_post", 0, "candidate"),
        si.Site("resid_post", 2, "readout"),
        si.Site("z", 1, "readout", 1),
        si.Site("post", 0, "queried_cell"),
    ):
        stored, patched = Resumable(model, pairs, site), si.patch(model, pairs, site)
        logits = stored.logits(np.array([2, 0]), stored.values(np.array([2, 0]))[1])
        no, yes = map(model.to_single_token, ("no", "yes"))
        expected = (patched.recipient[0] + patched.effect[0, 0])[[2, 0]]
        assert_allclose(logits[:, no] - logits[:, yes], expected, atol=1e-4)


@pytest.mark.slow
def test_the_digit_s_subspace_transfers_and_steers():
    """Seed 0 shares the subspace between its tasks, and seed 3 lacks the held-out digits there."""
    sharing, model = (
        si.HookedSudokuTransformer.from_pretrained(
            "digits-unpadded", seed, recipe="fast-2", device="cpu"
        )
        for seed in (0, 3)
    )
    trained = si.hidden_singles(400, model.provenance.condition.split.trained, seed=3)
    train = si.make_counterfactuals("candidate", si.hidden_singles(2000).as_naked_singles(), 384)
    tests = {"hidden": si.make_counterfactuals("candidate", trained, 96)}
    site = si.Site("resid_pre", 1, "text")
    table = si.find_subspace(sharing, site, train, tests, epochs=12).to_frame()
    accuracy = table.set_index("patch")["accuracy"]
    assert accuracy["learned subspace"] > 0.75
    assert accuracy[["random subspace", "no patch", "random weights"]].max() < 0.62
    result = si.find_subspace(model, site, train, tests, epochs=12, random_weights=False)
    twins = si.make_twins(16).with_digit(4)
    plain, steered, wrong = (
        si.run(model, twins, [result.steer(d)] if d else []).mean() for d in (0, 4, 5)
    )
    assert steered > max(plain, wrong) + 4


def test_a_result_saves_and_leaves_the_model_alone(model, tmp_path):
    pairs, new = (si.make_counterfactuals("row", some, 16) for some in (HIDDEN, FRESH))
    site, state = si.Site("z", 1, "readout", 0), torch.get_rng_state()
    result = si.find_subspace(model, site, pairs, {"new": new}, rank=2, epochs=3)
    assert torch.get_rng_state().equal(state)
    assert all(w.grad is None and w.requires_grad for w in model.parameters())
    assert model.hook_embed.name == "hook_embed"
    result.save(tmp_path / "subspace")
    loaded = si.Result.load(tmp_path / "subspace")
    assert loaded.overlap(result) == pytest.approx({"overlap": 1, "chance": 2 / 8}, abs=1e-5)
    inside = replace(loaded, basis=loaded.basis[:1])
    outside = replace(loaded, basis=np.linalg.svd(loaded.basis)[2][2:5])
    assert [each.overlap(result)["overlap"] for each in (inside, outside)] == pytest.approx(
        [1, 0], abs=1e-5
    )
    patched = si.patch(model, new.pairs, loaded.site)
    says_yes = patched.recipient[0] + patched.effect[0, 0] < 0
    assert (loaded.correct[0] == (says_yes == new.answers)).all()
    coordinates = si.activations(model, pairs.pairs.donor, loaded.site)[pairs.values == 2]
    assert_allclose(loaded.steer(2).values, coordinates.mean(dim=0), atol=1e-5)


def test_bad_arguments_are_refused(model):
    pairs = si.make_counterfactuals("row", HIDDEN, 16)
    new, other = (si.make_counterfactuals(v, FRESH, 16) for v in ("row", "column"))
    with pytest.raises(si.InputError, match="too few or too alike"):
        si.make_counterfactuals("candidate", HIDDEN.with_digit(1))
    with pytest.raises(si.InputError, match="Hidden or Naked Singles"):
        si.make_counterfactuals("row", si.full_houses(8))
    for site, test, message in (
        (si.Site("z", 0, "readout"), new, "single head"),
        (si.Site("resid_pre", 1, "blocker"), new, "same number of tokens"),
        (si.Site("resid_pre", 1, "readout"), other, "but a test 'column'"),
    ):
        with pytest.raises(si.InputError, match=message):
            si.find_subspace(model, site, pairs, {"test": test})


def test_too_many_counterfactuals_are_refused_before_any_is_drawn():
    with pytest.raises(si.InputError, match="the limit is 50,000,000"):
        si.make_counterfactuals("candidate", HIDDEN, 50_000_001)


def test_a_search_finds_a_variable_of_one_s_own_where_it_is_planted(tmp_path):
    built_in = si.CausalModel.built_in().variables
    rules = si.CausalModel(
        wanted=lambda problems: np.eye(6, dtype=bool)[problems.digits - 1],
        **built_in | {"candidate": lambda wanted: wanted.argmax(axis=1) + 1},
    ).where(lambda problems: problems.empty[:, 0])
    train, test = (si.make_counterfactuals("wanted", p, 64, rules=rules) for p in (HIDDEN, FRESH))
    model, site = si.planted_model(None, device="cpu"), si.Site("z", 0, "readout", 0)
    options = {"rank": model.cfg.d_head, "epochs": 1, "random_weights": False}
    si.find_subspace(model, site, train, {"new": test}, **options).save(tmp_path / "found")
    found = si.Result.load(tmp_path / "found")
    assert found.correct[0].all()
    some = FRESH[FRESH.empty[:, 0]][:16]
    says_yes = si.run(model, some, [found.steer(np.arange(1, 7) == 4)]) < 0
    assert (says_yes == replace(some, digits=np.full(16, 4)).line_answers[:, 0]).all()


def test_a_test_may_not_have_the_donors_that_were_fitted(model):
    train, test = (si.make_counterfactuals("row", p, 16, donors=NAKED) for p in (HIDDEN, FRESH))
    with pytest.raises(si.InputError, match="would flatter the result"):
        si.find_subspace(model, si.Site("resid_pre", 1, "readout"), train, {"new": test})
