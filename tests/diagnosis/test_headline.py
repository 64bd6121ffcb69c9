"""The opening of a report, and the mistakes that twins do not measure."""

import copy
import re

import numpy as np
import pytest
import torch
from conftest import ROOT

import sudoku_interp as si
from sudoku_interp.diagnosis import wrong_tokens
from sudoku_interp.engine.reuse import reusing_passes
from sudoku_interp.model.generation import generate, generate_answers_first
from sudoku_interp.report.headline import write_headline
from sudoku_interp.tasks.vocabulary import to_words

Model = si.HookedSudokuTransformer


@pytest.fixture(scope="module")
def stored():
    return si.Diagnosis.load(ROOT / "tests/stored/version-3/report").report


@pytest.mark.slow
def test_the_headline_comes_early_and_follows_the_attention_that_is_measured():
    model, heard = Model.from_pretrained("digits-unpadded", 3), []
    found = si.localise(model, n_twins=4, progress=heard.append, announce=heard.append)
    assert heard.index(found.headline) < heard.index("digit rotation")
    assert len(found.headline.split()) <= 90
    assert re.findall(r"L\dH\d", found.headline)[:2] == ["L0H1", "L2H0"]
    assert "word 2, which is the digit in a Naked Single" in found.headline
    assert "but goal_cell in a Hidden Single" in found.headline
    for prompt in found.report["mechanism"]["prompts"]:
        total = sum(prompt["attention"]) + prompt["on_grid"] + prompt["on_reply"]
        assert total == pytest.approx(1, abs=1e-4)
    loss = found.report["cases"][0]["attention"]["blocker"]["loss"]
    steps = {step["name"]: step for step in found.report["circuit"]["steps"]}
    assert steps["L2H0 at readout"]["within"] == pytest.approx(loss["within"], abs=1e-5)


def test_the_headline_says_what_the_numbers_say(stored):
    report = copy.deepcopy(stored)
    assert "The cause is head L0H0." in write_headline(report)
    assert "L1H0 then misses" in write_headline(report)
    assert "Digit 4 has the same cause." in write_headline(report)
    report["mechanism"]["symptom"] = None
    report["cases"][1]["repair"]["components"][0]["head"] = 4
    assert "symptom" not in write_headline(report)
    assert "Digit 4 is traced to L0H4." in write_headline(report)
    report["cases"][0]["verdict"] = "distributed"
    assert "The cause is distributed" in write_headline(report)
    report["cases"][0]["verdict"] = "not localised"
    assert "could not trace" in write_headline(report)


def test_a_long_headline_drops_the_other_cases_first(stored):
    report = copy.deepcopy(stored)
    report["cases"] *= 2
    headline = write_headline(report)
    assert len(headline.split()) <= 90
    assert all(part in headline for part in ("Sudoku", "The cause is", "95% interval"))
    assert headline.count("same cause") < 3


@pytest.mark.parametrize(
    ("role", "changed"),
    [
        ("line1.row", {4, 8}),
        ("line1.readout", {6, 8}),
        ("question", {1}),
        ("solution", {4, 6, 8, 10}),
    ],
)
def test_minimal_pairs_differ_in_one_word_of_the_prompt_and_at_the_role(role, changed):
    problems = si.hidden_singles(24)
    pairs, at = si.make_minimal_pairs(problems, role), 36 + problems.format.position(role)
    differs = pairs.donor != pairs.recipient
    assert len(pairs) >= 20
    assert differs[:, at].all()
    assert (pairs.readout == at - 1).all()
    assert not differs[:, :36].any()
    one_word = differs[differs[:, 36:47].sum(axis=1) == 1, 36:47]
    assert len(one_word) > len(pairs) / 2
    assert set(one_word.argmax(axis=1)) <= changed | {4, 6}
    for tokens in pairs.recipient if role != "question" else []:
        words = to_words(tokens[36:])
        cell, grid = (int(words[4]), int(words[6])), si.Grid(tokens[:36])
        assert si.HiddenSingle(grid, cell, int(words[10]), words[8]).text.split() == words


def test_the_token_difference_is_the_donors_token_minus_the_recipients(model):
    pairs = si.make_minimal_pairs(si.hidden_singles(4), "line2.row", si.Scope(houses=("box",)))
    at, each = pairs.readout[0], np.arange(len(pairs))
    logits = model(torch.as_tensor(pairs.recipient)).detach().numpy()[:, at]
    wanted = logits[each, pairs.donor[:, at + 1]] - logits[each, pairs.recipient[:, at + 1]]
    np.testing.assert_allclose(si.run(model, pairs, metric=si.token_difference), wanted, atol=1e-4)
    assert set(to_words(pairs.recipient[:, 44])) == {"box"}
    with pytest.raises(si.InputError, match="role"):
        si.make_minimal_pairs(si.hidden_singles(4), "goal_row")


@pytest.mark.parametrize(("role", "word"), [("question", "is_filled"), ("line1.row", "6")])
def test_a_planted_wrong_token_is_traced_to_the_head_that_writes_it(role, word):
    model, rng = (
        Model.from_pretrained("digits-padded", 0, recipe="fast-1"),
        np.random.default_rng(0),
    )
    problems = si.hidden_singles(16, si.Scope(digits=(4,), rows=(1, 2), houses=("row",)))
    at, digits = 35 + problems.format.position(role), []
    right = problems.tokens[:, at + 1]
    lead = model.W_U[:, model.to_single_token(word)] - model.W_U[:, right].mean(dim=1)
    direction = torch.linalg.pinv(model.W_O[2, 1]).T @ lead

    def plant(z, hook):
        z[digits[-1] == model.to_single_token("4"), at, 1] += 300 * direction / direction.norm()

    model.register_forward_pre_hook(lambda _, inputs: digits.append(inputs[0][:, 46]))
    model.add_hook("blocks.2.attn.hook_z", plant)
    pairs = wrong_tokens.mistaken_pairs(model, problems, role, 4, rng)
    writer = wrong_tokens.writing_role(pairs)
    sweep = si.patch(
        model, pairs, si.make_sites(model, writer, ["z", "mlp_out"]), metric=si.token_difference
    )
    chosen = wrong_tokens.choose_carriers(model, sweep, pairs)
    assert chosen[0] == si.Site("z", 2, writer, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rows-hs-only", "columns-simultaneous", "columns-curriculum"])
def test_rows_and_columns_get_named_components(name):
    found = si.localise(Model.from_pretrained(name), n_twins=4)
    token = found.report["cases"][0]["wrong_token"]
    assert found.verdict in ("localised", "distributed")
    assert token["recovery"]["value"] > np.median(token["random_sets"]["recoveries"]) + 0.3
    assert len(found.headline.split()) <= 90
    assert "The wrong token comes" in found.headline
    assert "nearest problem within distribution" in found.to_html()


@pytest.mark.parametrize("name", ["digits-unpadded", "columns-curriculum", "all-direct"])
def test_answering_a_line_at_a_time_gives_the_greedy_reply(name):
    model = Model.from_pretrained(name, 3 if name == "digits-unpadded" else 0)
    condition = model.provenance.condition
    problems = si.hidden_singles(24, condition.split.held_out, steps=condition.stepwise)
    replies = generate(model, problems)
    assert (replies[:, : len(problems.format)] != problems.text).any()
    np.testing.assert_array_equal(generate_answers_first(model, problems), replies)


def test_passes_are_reused_only_for_the_same_model_and_problems():
    faulty, sound, twins = si.planted_model(), si.planted_model(None), si.make_twins(4)
    cases = [(m, twins.with_digit(digit)) for m in (faulty, sound) for digit in (3, 4, 3)]
    wanted = [si.twin_difference(*case) for case in cases]
    with reusing_passes(faulty):
        np.testing.assert_array_equal([si.twin_difference(*case) for case in cases], wanted)
