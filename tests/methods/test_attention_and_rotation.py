import re

import numpy as np
import pytest
import torch
from conftest import GRID
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp import HiddenSingle, InputError, Problems
from sudoku_interp.methods.attention_patterns import _to_corner
from sudoku_interp.sudoku.geometry import HOUSE_OF
from sudoku_interp.tasks.vocabulary import NO, YES

# Line 5 asks about row 1, column 6, which the 2s at row 2, column 5 and row 6, column 6 block.
PROBLEM = HiddenSingle(GRID, (1, 2), 2, "row")


def test_attention_is_the_cached_pattern_grouped_by_role(model):
    result = si.attention_patterns(model, PROBLEM, line=5)
    row = model.run_with_cache(model.to_tokens(PROBLEM))[1]["pattern", 1][0, 1, 36 + 35]
    assert_allclose(result.weights[0, 1, 1], row, atol=1e-6)
    shares = result.to_frame().set_index(["layer", "head", "to"])["attention"][1, 1]
    expected = {"blocker": [10, 35], "queried_cell": [5], "goal_cell": [1], "other_copies": [21]}
    for role, keys in {**expected, "candidate": [46], "readout": [71], "row": [69]}.items():
        assert shares[role] == pytest.approx(row[keys].sum().item(), abs=1e-6)
    assert shares.sum() == pytest.approx(1)
    assert_allclose(result.on_cells(-1), result.weights[:, 2, :, :36].max(axis=1))


def test_attention_from_a_cell_role_averages_its_cells(model):
    result = si.attention_patterns(model, PROBLEM, "blocker", line=5)
    pattern = model.run_with_cache(model.to_tokens(PROBLEM))[1]["pattern", 0][0]
    assert_allclose(result.weights[0, 0], pattern[:, [10, 35]].mean(dim=1), atol=1e-6)


def test_hundreds_of_problems_equal_one_at_a_time(model):
    twins = si.make_twins(200, line=None)
    many, last = si.attention_patterns(model, twins), si.attention_patterns(model, twins[199])
    assert_allclose(many.weights[199], last.weights[0], atol=1e-5)


def test_figure_2_rotates_grid_and_prompt_together(model):
    result = si.figure_2(model, PROBLEM, line=5)
    assert result.digits.tolist() == [1, 2, 3, 4, 5, 6]
    assert (result.key_roles == result.key_roles[0]).all()
    assert_allclose(
        result.weights[3],
        si.attention_patterns(model, PROBLEM.rotate(2), line=5).weights[0],
        atol=1e-5,
    )


def test_the_corner_board_keeps_houses():
    for cell, order in enumerate(_to_corner(np.arange(36))):
        assert order[0] == cell
        for houses in HOUSE_OF:
            assert ((houses[order][:, None] == houses[order]) == (houses[:, None] == houses)).all()


@pytest.mark.parametrize("ablation", ["zero", "mean"])
@torch.no_grad()
def test_ablations_equal_plain_hooks(model, ablation):
    problems = si.hidden_singles(4)
    result = si.digit_rotation(model, problems)
    every = model.to_tokens(Problems.of([problems.with_digit(d) for d in range(1, 7)]))
    mean = model.run_with_cache(every)[1]["z", 1].mean(dim=0)

    def ablate(z, hook):
        z[:, :, 0] = mean[:, 0] * (ablation == "mean")

    rotated = problems.with_digit(5)
    logits = model.run_with_hooks(
        model.to_tokens(rotated), fwd_hooks=[("blocks.1.attn.hook_z", ablate)]
    )
    lines = (logits[:, 51:72:5, NO] - logits[:, 51:72:5, YES]).numpy() * np.where(
        rotated.line_answers, -1, 1
    )
    expected = (lines * rotated.empty).sum(axis=1) / rotated.empty.sum(axis=1)
    assert_allclose(
        result.ablated_margin[result.ablations.index(ablation), 1, 0, 4], expected, atol=1e-4
    )
    assert len(result.to_frame()) == 6 + 3 * 3 * 2 * 6


def test_ablating_a_dead_head_does_nothing_and_a_live_one_something(model):
    model.blocks[1].attn.W_O.data[1] = 0
    result = si.digit_rotation(model, si.hidden_singles(6))
    change = np.abs(result.ablated_margin - result.margin).max(axis=(3, 4))
    assert (change[:, 1, 1] < 1e-4).all()
    assert (change[:, 1, 0] > 1e-3).all()


def test_rotation_accuracy_matches_generation():
    trained = si.HookedSudokuTransformer.from_pretrained("digits-unpadded", 2, recipe="fast-1")
    problems = si.hidden_singles(20)
    result = si.digit_rotation(trained, problems, ablations=[])
    for digit in (1, 4, 5):
        replies = trained.solve(problems.with_digit(digit))
        for correct, reply in zip(result.correct[digit - 1], replies, strict=True):
            words = zip(reply.text.split(), reply.problem.text.split(), strict=False)
            missed = next((right for said, right in words if said != right), None)
            assert correct == reply.correct or missed not in (None, "yes", "no")
    assert set(result.correct[4]) == {True, False}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: si.attention_patterns(m, PROBLEM, "candidat"), "Did you mean 'candidate'"),
        (lambda m: si.attention_patterns(m, PROBLEM, line=6), "line must be"),
        (lambda m: si.attention_patterns(m, PROBLEM).plot(head=2), "head must be"),
        (lambda m: si.attention_patterns(m, PROBLEM).plot(layer=3), "layer must be"),
        (lambda m: si.figure_2(m, si.make_twins(2)), "one problem"),
        (lambda m: si.digit_rotation(m, PROBLEM), "at least two puzzles"),
        (lambda m: si.digit_rotation(m, PROBLEM, ["zeros"]), "Did you mean 'zero'"),
    ],
)
def test_bad_calls(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


TWINS, FRESH = (si.make_twins(12, line=None, seed=seed).with_digit(2) for seed in (1, 2))


def test_a_view_gets_a_new_id_each_time_that_it_is_shown(model):
    view = si.attention_patterns(model, TWINS).circuitsvis()
    first, second = (re.findall(r"circuits-vis-[\w-]+", view._repr_html_()) for _ in range(2))
    assert len(first) == 2
    assert len({*first}) == len({*second}) == 1
    assert first != second
