from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import tiny_model

import sudoku_interp as si
from sudoku_interp.circuits.interchange import _random_like

RULES = si.CausalModel.built_in()
PROBLEMS = si.hidden_singles(300, seed=1)
DIGIT_HEAD, ROW_HEAD = (si.Site("z", 0, "readout", head) for head in (0, 1))
FINDER = si.Site("z", 1, "readout", 0)
LAST_STREAM = si.Site("resid_post", 1, "readout")


@pytest.fixture(scope="module")
def planted():
    return si.planted_model(None, device="cpu")


def table(model, alignment, rules=RULES, problems=PROBLEMS, n=32, **options):
    found = si.interchange(model, rules, alignment, problems, n, **options)
    return found.to_frame().set_index("variable")


def test_the_true_alignment_is_always_right_and_a_wrong_one_is_at_chance(planted):
    true = table(planted, {"candidate": DIGIT_HEAD, "row": [ROW_HEAD], "blocked": FINDER})
    assert (true[["accuracy", "low", "agreement"]].round(9) == 1).all(axis=None)
    assert (true["no_patch"] == 0.5).all()
    assert true["donor_answer"].tolist() == [0.5, 0.5, 1]
    assert true["decisive"].fillna(-1).tolist() == [1, 1, -1]
    assert (true[["other_donor", "random_sites"]] < 0.8).all(axis=None)
    wrong = table(planted, {"row": DIGIT_HEAD, "candidate": FINDER})
    assert ((wrong["low"] < 0.5) & (wrong["high"] > 0.5) & (wrong["high"] < 0.85)).all()


def test_a_site_that_copies_the_donor_s_answer_fails_every_decisive_pair(planted):
    """A blocker in the donor's column decides the donor's answer, so copying beats chance."""

    def blocked_in(houses):
        def blocked(problems, candidate, row, column):
            rows, columns = np.divmod(np.arange(36), 6)
            same = {"row": rows == row[:, None] - 1, "column": columns == column[:, None] - 1}
            same["box"] = (rows // 2 == (row[:, None] - 1) // 2) & (
                columns // 3 == (column[:, None] - 1) // 3
            )
            peers = np.any([same[house] for house in houses], axis=0)
            return (peers & (problems.grids == candidate[:, None])).any(axis=1)

        return blocked

    rules = si.CausalModel(
        **{name: RULES.variables[name] for name in ("candidate", "row", "column")},
        above=blocked_in(["column"]),
        beside=blocked_in(["row", "box"]),
        answer=lambda above, beside: ~(above | beside),
    ).where(lambda problems: problems.empty[:, 0])
    found = table(planted, {"above": LAST_STREAM}, rules).loc["above"]
    assert found["accuracy"] == found["donor_answer"] == 0.625
    assert found[["decisive", "no_patch", "agreement"]].tolist() == [0, 0.5, 1]
    assert np.isnan(found["random_sites"])


def test_on_decisive_pairs_the_variable_s_head_has_an_effect_and_the_answer_s_has_none(planted):
    some = si.make_counterfactuals("candidate", PROBLEMS, 32).decisive(RULES)
    assert len(some) == 8
    effect = si.patch(planted, some.pairs, [DIGIT_HEAD, FINDER]).effect[0]
    assert (effect[0] * np.where(some.answers, -1, 1) > 5).all()
    assert np.abs(effect[1]).max() < 0.5
    with pytest.raises(si.InputError, match="no pair is decisive"):
        si.make_counterfactuals("blocked", PROBLEMS, 32).decisive(RULES)


def test_each_output_is_that_of_patching_its_own_pair():
    model, site = tiny_model(), si.Site("resid_pre", 1, "text")
    naked = si.hidden_singles(200, seed=2).as_naked_singles()
    lines = np.arange(300) % 3 + 1
    options = {"donors": naked, "line": lines, "donor_line": 2}
    plain = si.run(model, PROBLEMS, line=lines)
    model.unembed.b_U.data[model.to_single_token("yes")] += float(np.median(plain))
    found = si.interchange(model, RULES, {"row": site}, PROBLEMS, 30, **options)
    own, theirs = found.recipients[0], found.donors[0]
    assert len(own) == 32
    for donors, outputs in (
        (theirs, found.patched),
        (theirs[np.arange(32) ^ 1], found.with_other_donor),
    ):
        patched = si.patch(model, si.Pairs(naked[donors], PROBLEMS[own], lines[own], 2), site)
        assert (outputs[0] == (patched.recipient[0] + patched.effect[0, 0] < 0)).all()
    assert (found.in_recipient[0] == (si.run(model, PROBLEMS[own], line=lines[own]) < 0)).all()
    assert (found.in_donor[0] == (si.run(model, naked[theirs], line=2) < 0)).all()
    assert 0 < found.in_recipient.mean() < 1


def test_an_output_may_be_the_next_cell_s_row(planted):
    def next_row(goal_row, goal_column, house, lines):
        goals = 6 * goal_row + goal_column
        some = si.Problems.about_goals(PROBLEMS.format, None, None, goals, house)
        return some.cells[np.arange(len(lines)), lines - 1] // 6 + 1

    rules = si.CausalModel(
        goal_row=lambda problems: problems.goals // 6,
        goal_column=lambda problems: problems.goals % 6,
        house=lambda problems: problems.houses,
        next_row=next_row,
    )
    heads = {"goal_row": 2, "house": 4}
    alignment = {name: si.Site("z", 0, "row_word", head) for name, head in heads.items()}
    found = table(planted, alignment, rules, n=16, line=3, role="row_word")
    assert (found[["accuracy", "decisive", "agreement"]] == 1).all(axis=None)
    assert (found[["no_patch", "donor_answer"]] == 0.5).all(axis=None)
    for options, message in (
        ({}, "say which token it follows"),
        ({"role": "row"}, "the word after 'row' is not"),
    ):
        with pytest.raises(si.InputError, match=message):
            table(planted, alignment, rules, **options)
    with pytest.raises(si.InputError, match="comes after the token"):
        table(planted, {"house": ROW_HEAD}, rules, role="row_word")


def test_a_subspace_is_a_site_and_its_control_is_a_random_one(planted):
    stream = si.Site("resid_pre", 1, "readout")
    written = np.linalg.svd(planted.W_O[0, 0].detach().numpy())[2][:6]
    found = table(planted, {"candidate": replace(stream, subspace=written)}).loc["candidate"]
    assert found["accuracy"] == 1
    assert found["random_sites"] < 0.65


def test_random_sites_are_like_the_aligned_ones_but_others():
    model = tiny_model(n_heads=4)
    halves = [si.Site("resid_pre", 1, subspace=rows) for rows in np.split(np.eye(16)[:6], 2)]
    heads = [si.Site(kind, 1, "readout", head) for kind in "qz" for head in (0, 3)]
    neuron = si.Site("post", 0, neuron=5)
    given = (*halves, *heads, neuron, LAST_STREAM)
    first, second, *others, other_neuron, stream = _random_like(
        model, given, np.random.default_rng(0)
    )
    rows = np.vstack([first.subspace, second.subspace])
    np.testing.assert_allclose(rows @ rows.T, np.eye(6), atol=1e-5)
    assert np.square(rows[:, :6]).sum() < 4
    assert [site.head for site in others] in ([1, 2, 1, 2], [2, 1, 2, 1])
    assert other_neuron.neuron != 5
    assert stream == LAST_STREAM


def test_a_result_groups_saves_and_loads(tmp_path):
    model = si.planted_model("transport", device="cpu")
    naked = si.hidden_singles(200, seed=2).as_naked_singles()
    found = si.interchange(model, RULES, {"row": ROW_HEAD}, PROBLEMS, 64, donors=naked)
    found.save(tmp_path / "found")
    pd.testing.assert_frame_equal(si.Result.load(tmp_path / "found").to_frame(), found.to_frame())
    is_held_out = np.isin(PROBLEMS.digits, model.provenance.condition.split.held_out_digits)
    groups = found.to_frame(by=np.where(is_held_out, "held out", "trained")).set_index("group")
    assert groups.loc["trained", ["accuracy", "agreement"]].tolist() == [1, 1]
    assert groups.loc["held out", ["accuracy", "agreement"]].max() < 0.9
    assert groups["n"].sum() == 64
    with pytest.raises(si.InputError, match="each of the 300 problems"):
        found.to_frame(by=[1, 2])


def test_the_interval_widens_if_the_pairs_share_a_few_donors(planted):
    found = si.interchange(planted, RULES, {"row": ROW_HEAD}, PROBLEMS, 64)
    half_right = replace(found, patched=found.expected ^ (np.arange(64) < 32))
    shared = replace(
        half_right, donors=np.arange(64)[None] // 8, donor_puzzles=np.arange(len(PROBLEMS))
    )
    assert shared.to_frame()["low"][0] < half_right.to_frame()["low"][0] - 0.1


@pytest.mark.parametrize(
    ("alignment", "message"),
    [
        ({}, "at least one variable"),
        ([ROW_HEAD], "at least one variable"),
        ({"rows": ROW_HEAD}, "Did you mean 'row'"),
        ({"row": []}, "at least one site"),
        ({"row": si.Zero(ROW_HEAD)}, "must be Site"),
        ({"row": si.Site("z", 7)}, "layer"),
        ({"row": si.Site("z", 0, "line2.row")}, "comes after"),
    ],
)
def test_a_bad_alignment_is_refused(model, alignment, message):
    with pytest.raises(si.InputError, match=message):
        si.interchange(model, RULES, alignment, PROBLEMS, 8)
