"""The puzzles, rules and controls on which a verdict rests."""

import numpy as np
import pytest

import sudoku_interp as si
from sudoku_interp import Site
from sudoku_interp.diagnosis.cases import Case
from sudoku_interp.diagnosis.components import random_sets
from sudoku_interp.diagnosis.mistakes import first_mistakes
from sudoku_interp.diagnosis.sources import make_sources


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
