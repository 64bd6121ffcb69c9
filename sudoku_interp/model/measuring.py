"""The checks and the modes with which every method starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sudoku_interp.errors import InputError
from sudoku_interp.model.affine import IN_A_METHOD
from sudoku_interp.model.fast_paths import what_is_changed
from sudoku_interp.model.internals import unwrapped
from sudoku_interp.model.modes import own_modes, uncompiled
from sudoku_interp.model.network import Network


@contextmanager
def measuring(model: Network, action: str = "a method") -> Iterator[bool]:
    """Check that the model can be measured, and run it in our own modes, without gradients.

    This yields whether the model is unchanged, so that the call may take the fast paths.
    """
    check_model(model)
    model.require_eval(action)
    model.require_finite()
    is_unchanged = what_is_changed(model) is None
    token = IN_A_METHOD.set(is_unchanged)
    try:
        with own_modes(model.device), uncompiled():
            yield is_unchanged
    finally:
        IN_A_METHOD.reset(token)


def check_model(model: Any) -> None:
    if not isinstance(unwrapped(model), Network):
        raise InputError(
            f"expected a model, not a {type(model).__name__}. "
            "HookedSudokuTransformer.from_pretrained loads one."
        )
