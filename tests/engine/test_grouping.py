"""A result's table by group, against the same method run on each group alone."""

import numpy as np
import pandas as pd
import pytest
import torch

import sudoku_interp as si
from sudoku_interp import InputError, Site

TWINS = si.make_twins(10, line=None)
LABELS = np.array(list("babbbbabbb"))
SITE = Site("resid_pre", 1, "blocker")
HIGH = si.Role("high", lambda problems, lines: np.outer(problems.digits > 2, np.ones(36, bool)))
METHODS = {
    "patch": lambda m, t: si.patch(m, t, SITE),
    "leakage": lambda m, t: si.patch_twins(m, t.with_digit(1), t, SITE),
    "lens": si.logit_lens,
    "attention": si.attention_patterns,
    "attention from a role that some lack": lambda m, t: si.attention_patterns(m, t, HIGH),
    "rotation": lambda m, t: si.digit_rotation(m, t.blocked, []),
    "contexts": lambda m, t: si.cross_contexts(m, t, [1]),
    "paths": lambda m, t: si.patch_paths(
        m, si.Pairs(t.free, t.blocked, t.line), Site("z", 0), Site("k", 1)
    ),
}


@pytest.mark.parametrize("method", METHODS)
def test_a_group_has_the_table_of_its_own_examples(model, method, tmp_path):
    twins = si.Twins(
        *(side.rotate(np.arange(10) % 6 + 1 - side.digits) for side in (TWINS.blocked, TWINS.free)),
        TWINS.line,
    )
    labels = np.roll(LABELS, 2)
    METHODS[method](model, twins).save(tmp_path / "result")
    found = si.Result.load(tmp_path / "result").to_frame(by=labels)
    parts = [METHODS[method](model, twins[labels == x]).to_frame().assign(group=x) for x in "ab"]
    expected = pd.concat(parts, ignore_index=True)
    pd.testing.assert_frame_equal(found, expected[found.columns], atol=1e-3)
    assert list(found) == ["group", *list(expected)[:-1]]


def test_labels_of_any_kind_are_taken_in_their_order(model):
    result = si.logit_lens(model, TWINS)
    expected = result.to_frame(by=LABELS)["value"]
    is_b = LABELS == "b"
    shuffled = pd.Series(LABELS, index=range(10, 0, -1))
    for labels in (shuffled, torch.tensor(is_b), list(zip(LABELS, is_b, strict=True))):
        assert result.to_frame(by=labels)["value"].equals(expected)


def test_what_cannot_be_grouped_is_refused(model):
    lens = si.logit_lens(model, TWINS)
    for labels in (LABELS[1:], "line"):
        with pytest.raises(InputError, match="one label for each of the 10 examples"):
            lens.to_frame(by=labels)
    for labels in ([None, *LABELS[1:]], np.zeros((10, 2))):
        with pytest.raises(InputError, match="each label must be one"):
            lens.to_frame(by=labels)
    with pytest.raises(InputError, match="MatchResult cannot be grouped"):
        si.match_digits(model, TWINS).to_frame(by=LABELS)
