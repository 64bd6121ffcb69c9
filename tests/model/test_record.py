"""A model's record of what it has seen, and the checks that read it."""

from dataclasses import replace

import pytest
import torch
from conftest import tiny_model, tiny_recipe

import sudoku_interp as si

load = si.HookedSudokuTransformer.from_pretrained
TWINS, FRESH = (si.make_twins(4, seed=seed) for seed in (0, 1))
NEED_A_RECORD = {
    "evaluate": lambda model: si.evaluate(model, n=4),
    "localise": si.localise,
    "repair": si.repair,
    "patch_naked_into_hidden": lambda model: si.patch_naked_into_hidden(model, TWINS),
    "patch_layouts": lambda model: si.patch_layouts(model, TWINS),
    "force_attention": lambda model: si.force_attention(model, TWINS, "candidate"),
    "weigh_hypotheses": lambda model: si.weigh_hypotheses(model, TWINS, FRESH, 4),
    "trace_edges": lambda model: si.trace_edges(model, TWINS, FRESH, contrast="layout"),
    "fine_tune": lambda model: si.fine_tune(model, TWINS.free),
    "train": lambda model: si.train("digits-unpadded", "never-made", start=model),
}


def with_weights_of(model):
    fresh = si.HookedSudokuTransformer(model.cfg).eval()
    fresh.load_state_dict(model.state_dict())
    return fresh


@pytest.mark.parametrize("name", NEED_A_RECORD)
def test_without_a_record_a_method_refuses_and_says_how_to_declare_one(trained, name):
    with pytest.raises(si.InputError, match=r"no record.*declare_training"):
        NEED_A_RECORD[name](with_weights_of(trained))


def test_a_declared_record_gives_the_originals_scores_and_is_saved(trained, tmp_path):
    declared = with_weights_of(trained).declare_training("digits-unpadded")
    assert si.evaluate(declared, n=20).scores == si.evaluate(trained, n=20).scores
    declared.save(tmp_path / "model")
    assert str(load(tmp_path / "model").provenance) == "digits-unpadded, as declared"


def test_what_needs_no_record_runs_without_one(trained):
    bare = with_weights_of(trained)
    assert si.twin_difference(bare, TWINS) == pytest.approx(si.twin_difference(trained, TWINS))
    assert si.attention_patterns(bare, TWINS).held_out_digits == []


def test_first_random_weights_have_seen_nothing_even_in_half_precision():
    model = si.HookedSudokuTransformer(tiny_model().cfg).eval()
    assert si.evaluate(model.bfloat16().float(), n=4).held_out == "nothing"


def test_anothers_weights_drop_the_record_and_an_edit_keeps_it():
    model = load("digits-padded", recipe="fast-1")
    state = {name: weight.clone() for name, weight in model.state_dict().items()}
    model.load_state_dict(state | {"unembed.W_U": 2 * state["unembed.W_U"]})
    assert si.evaluate(model, n=4).held_out == "digits 4 and 5"
    model.load_state_dict(load("digits-unpadded", 1, recipe="fast-1").state_dict())
    assert model.provenance is None


@pytest.mark.parametrize(
    ("first", "held_out"),
    [
        (si.Split(), "nothing"),
        (si.Split("rows", (2, 5)), "nothing"),
        (si.Split("digits", (1, 5)), "digit 5"),
        (si.Split("digits", (4, 5)), "digits 4 and 5"),
    ],
)
def test_what_a_starting_model_saw_is_not_held_out(tmp_path, first, held_out):
    options = {"recipe": tiny_recipe(), "progress": False}
    earlier = si.train(si.Condition("first", first, "hs-only", False), tmp_path / "a", **options)
    si.train("digits-hs-only", tmp_path / "b", start=earlier, steps=4, **options)
    # The run goes on without being given its start again.
    model = si.train("digits-hs-only", tmp_path / "b", steps=6, **options)
    assert si.evaluate(model, n=4).held_out == held_out
    for text in (str(model.provenance.scores), (tmp_path / "b/metrics.jsonl").read_text()):
        assert ("held_out" in text) == (held_out != "nothing")
    assert len(model.solve(si.hidden_singles(2, steps=False))) == 2


def test_fine_tuning_adds_to_the_record(trained, tmp_path):
    lessons = [si.hidden_singles(4).with_digit(4), si.naked_singles(4, layout="padded")]
    si.fine_tune(trained, lessons, steps=1, batch_size=2).save(tmp_path / "tuned")
    tuned = load(tmp_path / "tuned")
    assert si.evaluate(tuned, n=4).held_out == "digit 5"
    assert len(tuned.solve(lessons[1])) == 4
    again = si.fine_tune(tuned, si.hidden_singles(4).with_digit(5), steps=1, batch_size=2)
    assert "held_out" not in si.evaluate(again, n=4).scores


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("digits-padded", lambda model: model.solve(si.naked_singles(2))),
        ("digits-padded", lambda model: si.logit_lens(model, si.naked_singles(2))),
        ("digits-padded", lambda m: si.patch_twins(m, TWINS.as_naked_singles(), TWINS)),
        ("digits-unpadded", lambda model: model.solve(si.naked_singles(2, lines=2))),
        ("digits-simultaneous", lambda model: si.run(model, si.naked_singles(2))),
        ("digits-hs-only", lambda model: si.run(model, si.full_houses(2))),
        ("all-stepwise", lambda model: model.solve(si.hidden_singles(2, steps=False))),
        ("all-direct", lambda model: model.solve(si.hidden_singles(2))),
        ("all-direct", lambda model: si.twin_difference(model, TWINS)),
        ("all-direct", lambda model: si.cross_contexts(model, TWINS, [1])),
        ("all-direct", lambda model: si.explore(model, TWINS.free[0])),
        ("all-direct", lambda m: si.run(m, si.make_minimal_pairs(TWINS.free, "line1.row"))),
    ],
)
def test_an_unseen_format_is_refused_unless_the_call_asks_for_it(name, call):
    model = tiny_model().declare_training(name)
    with pytest.raises(si.InputError, match=r"never trained on.*only on.*allow_unseen_formats"):
        call(model)
    with si.allow_unseen_formats():
        assert call(model) is not None


def test_fewer_lines_are_the_start_of_a_seen_text(trained):
    five = si.naked_singles(4)
    one = replace(five, cells=five.cells[:, :1]).as_naked_singles()
    assert torch.allclose(*(torch.tensor(si.run(trained, each)) for each in (one, five)), atol=1e-4)
