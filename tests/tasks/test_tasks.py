import csv
import hashlib
from dataclasses import replace

import numpy as np
import pytest
from conftest import GRID, outside_data, tiny_recipe
from hypothesis import given
from hypothesis import strategies as st

import sudoku_interp as si
from sudoku_interp import FullHouse, Grid, HiddenSingle, InputError, NakedSingle, Problems, Scope
from sudoku_interp.sudoku.geometry import HOUSE_OF, HOUSES, cell_at
from sudoku_interp.sudoku.sampling import random_grids
from sudoku_interp.sudoku.symmetry import random_cell_order, random_names, relabel
from sudoku_interp.tasks.generate import every_hidden_single, full_houses_on
from sudoku_interp.tasks.scored_sets import generated_sets
from sudoku_interp.training.data import training_sets

CELLS = [(row, column) for row in range(1, 7) for column in range(1, 7)]


def grid_with(**cells):
    return Grid([cells.get(f"r{row}c{column}", 0) for row, column in CELLS])


def test_the_texts_of_table_1():
    hidden = HiddenSingle(grid_with(r1c2=1, r2c5=3, r3c1=3, r5c2=2), (6, 2), 3, "column")
    assert hidden.text == (
        "<SOS> hidden_single goal_cell row 6 column 2 house_type column digit 3 can_contain "
        "row 1 column 2 no row 2 column 2 no row 3 column 2 no row 4 column 2 no "
        "row 5 column 2 no solution yes <EOS>"
    )
    assert replace(hidden, steps=False).text == (
        "<SOS> hidden_single goal_cell row 6 column 2 house_type column digit 3 solution yes <EOS>"
    )
    assert FullHouse(grid_with(r1c2=1, r2c1=2, r2c3=5), (2, 2), 4, "box").text == (
        "<SOS> full_house goal_cell row 2 column 2 house_type box digit 4 is_filled "
        "row 1 column 1 no row 1 column 2 yes row 1 column 3 no row 2 column 1 yes "
        "row 2 column 3 yes solution no <EOS>"
    )
    assert NakedSingle(grid_with(r4c6=6), 6, [(4, 3)]).text == (
        "<SOS> digit 6 can_contain row 4 column 3 no <EOS>"
    )


def test_the_texts_of_table_2():
    cells = [(4, 3), (2, 2), (5, 3), (4, 5), (4, 2)]
    lines = (
        "digit 6 can_contain row 4 column 3 no row 2 column 2 no row 5 column 3 yes "
        "row 4 column 5 no row 4 column 2 yes <EOS>"
    )
    grid = grid_with(r4c3=1, r2c5=6)
    assert NakedSingle(grid, 6, cells).text == f"<SOS> {lines}"
    assert NakedSingle(grid, 6, cells, "padded").text == f"<SOS> {'<PAD> ' * 8}{lines}"


@pytest.mark.parametrize(
    ("problem", "digit_at"),
    [
        (HiddenSingle(GRID, (1, 2), 3, "row"), 10),
        (FullHouse(GRID, (1, 2), 3, "row"), 10),
        (NakedSingle(GRID, 3, CELLS[:5], "padded"), 10),
        (NakedSingle(GRID, 3, CELLS[:5]), 2),
    ],
)
def test_every_token_has_its_own_role(problem, digit_at):
    roles = problem.roles
    assert len(set(roles)) == len(roles) == len(problem.text.split())
    assert roles.index("candidate") == digit_at
    assert [roles.index(f"line{i}.readout") for i in range(1, 6)] == [
        digit_at + 5 * i for i in range(1, 6)
    ]


def house_of(cell, house):
    return {"row": cell[0], "column": cell[1], "box": ((cell[0] - 1) // 2, (cell[1] - 1) // 3)}[
        house
    ]


def can_contain(grid, cell, digit):
    peers = [c for c in CELLS if any(house_of(c, h) == house_of(cell, h) for h in HOUSES)]
    return not grid[cell] and all(grid[peer] != digit for peer in peers)


def plain_answers(problem):
    """The yes and no tokens, by a solver that shares no code with the package."""
    grid, digit = problem.grid, problem.digit
    if isinstance(problem, NakedSingle):
        return [can_contain(grid, cell, digit) for cell in problem.cells]
    home = house_of(problem.cell, problem.house)
    others = [c for c in CELLS if c != problem.cell and house_of(c, problem.house) == home]
    if isinstance(problem, FullHouse):
        return [
            *(grid[c] > 0 for c in others),
            {digit, *(grid[c] for c in others)} == set(range(1, 7)),
        ]
    lines = [can_contain(grid, cell, digit) for cell in others]
    return [*lines, not any(lines)]


def all_tasks(n, seed):
    full = si.full_houses(n, seed=seed, wrong_digit_share=0.5)
    return [si.hidden_singles(n, seed=seed), full, si.naked_singles(n, seed=seed)]


def test_labels_agree_with_a_plain_solver():
    for problems in all_tasks(60, 0):
        for problem, text in zip(problems, problems.text, strict=True):
            said = [word == "yes" for word in problem.text.split() if word in ("yes", "no")]
            assert said == plain_answers(problem)
            assert problem.answer is said[-1]
            assert (problem.batch.text[0] == text).all()


def test_labels_agree_with_every_row_of_the_solo_data():
    folder = outside_data("solo")

    def rows(name):
        return list(csv.reader((folder / name).read_text().splitlines(), delimiter="\t"))[1:]

    for text, listed in rows("candidates.tsv"):
        grid = Grid.parse(text)
        ours = ["-" if grid[c] else "".join(map(str, grid.candidates(c))) for c in CELLS]
        assert ours == listed.split(",")
    puzzles = si.read_grids(folder / "puzzles.tsv")
    assert [str(grid) for grid in puzzles] == [row[1] for row in rows("puzzles.tsv")]
    assert [Grid.parse(row[0]) for row in rows("puzzles.tsv")] == puzzles
    every = every_hidden_single(np.array([grid.values for grid in puzzles]))
    found = {(str(p.grid), *map(str, (*p.cell, p.digit)), p.house) for p in every[every.answers]}
    assert found == set(map(tuple, rows("hidden_singles.tsv")))


@given(st.integers(0, 2**32))
def test_labels_survive_the_symmetries_of_the_grid(seed):
    rng = np.random.default_rng(seed)
    for old in all_tasks(8, seed):
        order, names = random_cell_order(rng), random_names(len(old), rng)
        moved_to = np.argsort(order)
        grids = relabel(old.grids[:, order], names)
        digits = names[np.arange(len(old)), old.digits - 1]
        if old.format.task == "naked_single":
            new = replace(old, grids=grids, digits=digits, cells=moved_to[old.cells])
        else:
            new = Problems.about_goals(old.format, grids, digits, moved_to[old.goals], old.houses)
        assert (new.answers == old.answers).all()
        for i in range(len(old)):
            expected = dict(zip(moved_to[old.cells[i]], old.line_answers[i], strict=True))
            assert dict(zip(new.cells[i], new.line_answers[i], strict=True)) == expected
        assert (old.rotate(seed % 6).line_answers == old.line_answers).all()


def test_hidden_singles_are_paired_and_varied():
    problems = si.hidden_singles(3000, seed=1)
    assert (problems.answers == np.tile([True, False], 1500)).all()
    for field in (problems.grids, problems.goals, problems.houses):
        assert (field[::2] == field[1::2]).all()
    assert problems.empty.sum(axis=1).min() == 3
    assert set(problems.line_answers[1::2].sum(axis=1)) == {1, 2, 3, 4, 5}
    assert all(can_contain(p.grid, p.cell, p.digit) for p in problems[:100])
    assert np.bincount(problems.houses).tolist() == [1000] * 3


@pytest.mark.parametrize("generate", [si.hidden_singles, si.full_houses, si.naked_singles])
def test_generators_follow_their_seed(generate):
    assert len(generate(7)) == 7
    assert (generate(20, seed=3).tokens == generate(20, seed=3).tokens).all()
    assert (generate(20, seed=3).tokens != generate(20, seed=4).tokens).any()


def test_full_houses_ask_about_wrong_digits_only_on_request():
    for share in (0, 0.5):
        problems = si.full_houses(400, wrong_digit_share=share)
        assert problems.answers.mean() == 0.5
        assert problems.line_answers[~problems.answers].all(axis=1).mean() == share
    shared = full_houses_on(si.hidden_singles(2000).grids, np.random.default_rng(0))
    assert 0.35 < shared.answers.mean() <= 0.5


def test_naked_singles_mostly_ask_about_empty_cells():
    problems = si.naked_singles(1000)
    assert 0.75 < problems.empty.mean() < 0.95
    assert set(problems.digits) == set(range(1, 7))


@pytest.mark.parametrize("base", ["fast-2", "paper"])
@pytest.mark.parametrize("name", si.CONDITIONS)
def test_nothing_leaks_from_training_to_test(name, base):
    condition = si.CONDITIONS[name]
    sizes = {"hidden_singles": 600, "hidden_singles_alone": 600, "subtask_problems": 300}
    training = training_sets(condition, tiny_recipe(base, **sizes), seed=0)
    tests = generated_sets(condition, 200)

    def shapes(sets):
        return {(grid > 0).tobytes() for problems in sets.values() for grid in problems.grids}

    def asked(problems):
        return {
            "digits": set(problems.digits.tolist()),
            "rows": {cell_at(goal)[0] for goal in problems.goals},
            "columns": {HOUSES[house] for house in problems.houses},
        }

    assert not shapes(training) & shapes(tests)
    assert asked(training["hidden_single"]) == asked(tests["within"])
    if (kind := condition.split.kind) != "all":
        held_out = {"digits": {4, 5}, "rows": {2, 5}, "columns": {"column"}}[kind]
        assert asked(tests["held_out"])[kind] == held_out
        assert not asked(training["hidden_single"])[kind] & held_out
        if condition.has_subtasks:
            assert held_out < asked(training["full_house"])[kind]
            assert len(set(training["naked_single"].digits)) == 6


def test_a_scope_of_one_digit():
    problems = si.hidden_singles(40, Scope(digits=(4,)))
    assert set(problems.digits) == {4}
    assert problems.answers.mean() == 0.5


def test_the_audit_clears_paired_problems_and_catches_unpaired_ones():
    paired = si.hidden_singles(2000)
    assert si.audit_shortcuts(paired)["digit_blind"] == 0.5
    every = every_hidden_single(paired.grids[::10])
    yes, no = np.flatnonzero(every.answers), np.flatnonzero(~every.answers)
    rng = np.random.default_rng(0)
    unpaired = every[rng.permutation([*yes, *rng.choice(no, len(yes), replace=False)])]
    audit = si.audit_shortcuts(unpaired)
    assert audit["majority"] == 0.5
    assert audit["digit_blind"] > 0.85
    assert audit["counts"] > 0.7


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: HiddenSingle(GRID, (1, 1), 3, "row"), "row 1, column 1 holds 1"),
        (
            lambda: HiddenSingle(GRID, (1, 2), 4, "row"),
            "its row already has one at row 1, column 4",
        ),
        (lambda: HiddenSingle(GRID, (1, 2), 5, "row"), "sees the one at row 2, column 2.*2, 3, 6"),
        (lambda: HiddenSingle(GRID, (7, 2), 3, "row"), "row must be .* 1 to 6, not 7"),
        (lambda: HiddenSingle(GRID, (1, 2), 0, "row"), "digit must be"),
        (lambda: FullHouse(GRID, (1, 2), 3, "colum"), "Did you mean 'column'"),
        (lambda: NakedSingle(GRID, 3, []), "from 1 to 5, not 0"),
        (lambda: NakedSingle(GRID, 3, (1, 2)), "pair, not 1"),
        (lambda: NakedSingle(GRID, 3, [(1, 2)], "pad"), "Did you mean 'padded'"),
        (lambda: si.Split("digits", (1, 2, 3, 4, 5)), "from 1 to 4, not 5"),
        (lambda: Problems.of([si.full_houses(2), si.hidden_singles(2)]), "share one format"),
    ],
)
def test_impossible_questions(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize(
    ("make", "digest"),
    [
        (si.hidden_singles, "20ec9c931da4"),
        (si.full_houses, "599c6563da34"),
        (si.naked_singles, "c16a3f9e5e45"),
    ],
)
def test_a_seed_gives_the_problems_that_it_always_has(make, digest):
    assert hashlib.sha256(make(3000, seed=5).tokens.tobytes()).hexdigest().startswith(digest)


@pytest.mark.parametrize("clues", [(8, 20), (28, 30)])
def test_full_houses_take_every_drawn_grid_that_has_one(clues):
    grids = random_grids(4 * 200 + 64, np.random.default_rng(3), "test", clues)
    filled = [(grids[:, house == i] > 0).sum(axis=1) for house in HOUSE_OF for i in range(6)]
    expected = grids[(np.array(filled) == 5).any(axis=0)][:200]
    assert np.array_equal(si.full_houses(200, seed=3, clues=clues).grids, expected)
