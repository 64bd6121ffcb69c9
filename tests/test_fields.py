"""Checked dataclasses: a bad field is named plainly, and NumPy's values are accepted."""

import json
import pickle
import re
from dataclasses import asdict, fields, replace

import numpy as np
import pytest

import sudoku_interp as si
from sudoku_interp.registry import MissingPluginError
from sudoku_interp.tasks import model_settings

RECIPE = si.RECIPES["fast-2"]
CONDITION = si.CONDITIONS["digits-unpadded"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: si.Scope(digits=7), "each of digits must be less than or equal to 6, not 7."),
        (lambda: si.Scope((1, "2")), "each of digits must be a whole number, not '2'."),
        (lambda: si.Scope(rows=[]), "rows must have at least 1 item, not ()."),
        (lambda: si.Scope(houses="rows"), "must be 'row', 'column' or 'box', not 'rows'."),
        (lambda: si.Condition("c", "digits"), "split must be an instance of Split, not 'digits'."),
        (lambda: replace(CONDITION, strict="no"), "strict must be True or False, not 'no'."),
        (lambda: replace(CONDITION, naked_lines=True), "naked_lines must be a whole number"),
        (lambda: replace(CONDITION, alibi_scale=np.nan), "alibi_scale must be a finite number"),
        (lambda: si.SudokuConfig(alibi_scale=-1), "alibi_scale must be greater than or equal to 0"),
        (lambda: replace(RECIPE, adam_betas=0.9), "adam_betas has too few values: (0.9,)."),
        (lambda: replace(RECIPE, adam_betas=[0.9, 1]), "each of adam_betas must be less than 1"),
        (lambda: replace(RECIPE, max_updates=5), "max_updates must be a whole number of 800 or"),
        (lambda: si.train(CONDITION, "unused", recipe=RECIPE, seed=-1), "seed must be greater"),
        (lambda: si.SudokuConfig(d_model=7), "d_model must be even"),
    ],
)
def test_a_bad_field_is_named_with_its_value(make, message):
    with pytest.raises(si.InputError, match=re.escape(message)):
        make()


def test_a_class_s_own_error_keeps_its_kind():
    with pytest.raises(MissingPluginError):
        replace(CONDITION, extra_tasks="absent")


def test_a_misspelt_or_missing_argument_is_a_wrong_call():
    with pytest.raises(TypeError, match="dropuot"):
        si.SudokuConfig(dropuot=0.1)
    with pytest.raises(TypeError, match="split"):
        si.Condition("c")


def test_numpy_s_values_become_python_s():
    found = replace(CONDITION, strict=np.True_, naked_lines=np.int8(2), alibi_scale=np.float32(2))
    assert json.loads(json.dumps(asdict(found)))["naked_lines"] == 2
    assert pickle.loads(pickle.dumps(found)) == found
    assert si.Scope(np.array([5, 4, 5]), houses=np.str_("row")) == si.Scope((5, 4), houses=("row",))


def test_the_list_of_shared_settings_is_whole():
    ours = {each.name for each in fields(si.Condition)}
    theirs = {each.name for each in fields(si.SudokuConfig)}
    assert ours & theirs == set(model_settings.NAMES)
