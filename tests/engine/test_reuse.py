"""Passes that several steps of a diagnosis share."""

import numpy as np

import sudoku_interp as si
from sudoku_interp.engine.reuse import reusing_passes


def test_passes_are_reused_only_for_the_same_model_and_problems():
    faulty, sound, twins = si.planted_model(), si.planted_model(None), si.make_twins(4)
    cases = [(m, twins.with_digit(digit)) for m in (faulty, sound) for digit in (3, 4, 3)]
    wanted = [si.twin_difference(*case) for case in cases]
    with reusing_passes(faulty):
        np.testing.assert_array_equal([si.twin_difference(*case) for case in cases], wanted)
