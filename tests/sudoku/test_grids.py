import numpy as np
import pytest
import torch
from conftest import GRID

from sudoku_interp import Grid, InputError
from sudoku_interp.sudoku.sampling import POOLS, in_pool, random_grids, solutions
from sudoku_interp.sudoku.symmetry import rotate_digits


def test_solutions_are_all_of_the_known_number():
    solved = solutions()
    assert len(np.unique(solved, axis=0)) * 720 == 28_200_960
    board = solved.reshape(-1, 6, 6)
    boxes = board.reshape(-1, 3, 2, 2, 3).transpose(0, 1, 3, 2, 4).reshape(-1, 6, 6)
    for houses in (board, board.transpose(0, 2, 1), boxes):
        assert (np.sort(houses, axis=2) == np.arange(1, 7)).all()


@pytest.mark.parametrize("pool", POOLS)
def test_a_grid_and_its_rotations_lie_in_one_pool(pool):
    grids = random_grids(3000, np.random.default_rng(0), pool)
    assert set((grids > 0).sum(axis=1)) == set(range(8, 21))
    for other in POOLS:
        assert (in_pool(rotate_digits(grids, 2), other) == (other == pool)).all()


def test_grids_come_from_lists_arrays_and_tensors():
    flat = list(GRID.values)
    forms = [
        flat,
        [v or None for v in flat],
        np.reshape(flat, (6, 6)),
        torch.tensor(flat),
        str(GRID),
    ]
    forms.append(np.array([v or np.nan for v in flat]))
    assert {Grid(form) for form in forms} == {GRID}


def test_cells_count_from_one():
    assert (GRID[1, 1], GRID[1, 4], GRID[2, 2], GRID[6, 6], GRID[1, 2]) == (1, 4, 5, 2, 0)
    assert GRID.candidates((1, 2)) == (2, 3, 6)
    assert GRID.candidates((1, 1)) == ()
    assert str(GRID.rotate(1)) == "2..5...6..3...2..56..3...2....1..4.3"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0] * 35, "found 35 cells"),
        ([[0] * 9] * 9, "9x9"),
        ([[0] * 6] * 5 + [[0] * 5], "rows differ"),
        ([0] * 7 + [7] + [0] * 28, "row 2, column 2 holds 7"),
        ([1.5] + [0] * 35, "holds 1.5"),
        ([True] + [0] * 35, "holds True"),
        (
            [3] + [0] * 29 + [3] + [0] * 5,
            "row 1, column 1 and row 6, column 1, which share column 1",
        ),
        (None, "found None"),
    ],
)
def test_bad_grids_are_refused_with_the_cause(values, message):
    with pytest.raises(InputError, match=message):
        Grid(values)
