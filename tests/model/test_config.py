"""The checks on a model's config."""

import pytest

import sudoku_interp as si
from sudoku_interp import InputError


@pytest.mark.parametrize(
    "setting",
    [
        {"positional_embedding_type": "rotary"},
        {"attn_only": True},
        {"normalization_type": None},
        {"gated_mlp": True},
        {"n_key_value_heads": 1},
        {"n_ctx": 128},
    ],
)
def test_a_setting_that_the_model_would_ignore_is_refused(setting):
    with pytest.raises(InputError, match=f"does not take {min(setting)}="):
        si.SudokuConfig(**setting)
