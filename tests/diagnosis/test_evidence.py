"""The puzzles, rules and controls on which a verdict rests."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp import Site
from sudoku_interp.diagnosis.cases import Case
from sudoku_interp.diagnosis.components import random_sets
from sudoku_interp.diagnosis.mistakes import first_mistakes
from sudoku_interp.diagnosis.patching_steps import patch_from_naked_singles
from sudoku_interp.diagnosis.shortlist import NOTE, shortlist
from sudoku_interp.diagnosis.sources import make_sources
from sudoku_interp.diagnosis.study import Study
from sudoku_interp.methods.activation_patching import twin_effects
from sudoku_interp.methods.cross_task_patching import naked_twins
from sudoku_interp.methods.patch_result import less_leakage


def test_choosing_and_confirming_share_no_puzzle():
    grids = [problem.grid for problem in si.hidden_singles(100)]
    for puzzles in (None, [*grids, *(grid.rotate() for grid in grids)]):
        sources = make_sources(puzzles, 0)
        first, second = (
            s.twins(200, None, 1).blocked.grids > 0 for s in (sources.choose, sources.confirm)
        )
        assert not {row.tobytes() for row in first} & {row.tobytes() for row in second}


@pytest.mark.parametrize(
    ("held_out", "n", "naked", "falls", "fails"),
    [(0.85, 1000, 0.99, True, True), (0.86, 1000, 1, False, False), (0.5, 1000, 0.9, True, False)],
)
@pytest.mark.parametrize("falling", ["held_out", "usual_held_out"])
def test_the_rule_for_failing(held_out, n, naked, falls, fails, falling):
    def score(value):
        return {"n": n, "whole_sequence": value, "final_answer": value}

    scores = {
        **dict.fromkeys(
            ["within", "held_out/digit 4", "usual_within", "usual_held_out/digit 4"], score(1.0)
        ),
        f"{falling}/digit 4": score(held_out),
        "naked_single/digit 4": score(naked),
    }
    entry = Case(si.Split("digits", (4,)), 4).accuracy(scores)
    assert (entry["falls"], entry["fails"]) == (falls, fails)


@pytest.mark.parametrize(
    ("role", "word", "kind"),
    [
        ("line2.row_word", "box", "a fixed word"),
        ("solution", "3", "the final answer"),
        ("question", "is_filled", "the question word"),
        ("line3.readout", "no", "a line's row or column number"),
    ],
)
def test_a_planted_mistake_is_found_where_it_was_planted(role, word, kind):
    model, problems = (
        si.HookedSudokuTransformer.from_pretrained("digits-unpadded", recipe="fast-2"),
        si.hidden_singles(6, si.Scope(digits=(1,))),
    )

    def plant(module, inputs, logits):
        logits[:, 35 + problems.format.position(role), model.to_single_token(word)] += 1000

    model.unembed.register_forward_hook(plant)
    found = first_mistakes(model, problems)
    assert (found["by_role"], found["by_kind"], found["mostly_elsewhere"]) == (
        {role: 6},
        {kind: 6},
        True,
    )


def test_random_sets_match_size_and_layers(model):
    chosen = (Site("z", 0, "row", 1), Site("mlp_out", 2, "row"))
    pool = si.make_sites(model, "row", ["z", "mlp_out"])
    for group in random_sets(chosen, pool, np.random.default_rng(0)):
        assert [site.layer for site in group] == [0, 2]
        assert group != chosen


@pytest.mark.parametrize("fault", ["addressing", "transport", "matching", "context"])
def test_the_shortlist_keeps_every_site_that_mends_a_planted_fault(fault):
    model, twins = si.planted_model(fault, device="cpu"), si.make_twins(2).with_digit(4)
    naked = naked_twins(model, twins)
    sweep = si.patch_twins(model, naked, twins)
    shares = less_leakage(sweep).mean(axis=1) / sweep.gap.mean()
    mending = {group[0] for group, share in zip(sweep.groups, shares, strict=True) if share > 0.1}
    kept = shortlist(model, naked, twins)
    assert any(site.head is not None for site in mending)
    assert mending <= set(kept)
    assert len(kept) < len(sweep.groups) / 2


def test_effects_alone_are_those_of_the_whole_crossing(model):
    twins = si.make_twins(3, line=None)
    sites = [Site("v", 1, "blocker"), Site("z", 0, "readout", 1), si.Zero(Site("mlp_out", 0))]
    effects = twin_effects(model, twins.with_digit(1), twins, sites)
    assert np.abs(effects).max(axis=1).min() > 1e-2
    assert_allclose(
        effects, si.patch_twins(model, twins.with_digit(1), twins, sites).effect[0], atol=1e-4
    )


@pytest.mark.slow
def test_a_thorough_search_patches_every_site_and_chooses_the_same():
    model, studies = si.planted_model("addressing", device="cpu"), []
    for thorough in (False, True):
        study = Study(model, None, 4, 0, thorough, lambda step: None)
        case = Case(study.condition.split, 4)
        study.cases, study.falling = {case: {}}, [case]
        patch_from_naked_singles(study)
        studies.append(study)
    short, whole = (study.results[case.sweep] for study in studies)
    assert whole.sites == si.patch_naked_into_hidden(model, si.make_twins(2)).sites
    assert short.notes == [*whole.notes, NOTE]
    assert studies[0].chosen == studies[1].chosen
    assert [(site.layer, site.head) for site in studies[0].chosen[case]] == [(0, 0)]
