"""A tensor that refuses edits, for copies of weights in which an edit would be lost."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sudoku_interp.errors import InputError
from sudoku_interp.model.internals import edit_count


class ReadOnly(Tensor):
    """Its views are read-only too. Whatever is computed from it is a plain tensor."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        guarded: list[Tensor] = []

        def unwrapped(value: Any) -> Any:
            if not isinstance(value, cls):
                return value
            guarded.append(value.as_subclass(Tensor))
            return guarded[-1]

        def wrapped(value: Any) -> Any:
            if isinstance(value, np.ndarray) and not value.flags.owndata:
                value.flags.writeable = False
            is_view = isinstance(value, Tensor) and _memory(value) in map(_memory, guarded)
            return value.as_subclass(cls) if is_view else value

        args, kwargs = _mapped(unwrapped, (args, kwargs or {}))
        versions = list(map(edit_count, guarded))
        result = func(*args, **kwargs)
        if func.__name__ == "__set__" or versions != list(map(edit_count, guarded)):
            raise InputError(
                "this is a copy of the model's weights, so the edit would be lost. Edit a block's "
                "own, as in model.blocks[1].attn.W_O[3] = 0, or take .clone() for one of your own."
            )
        return _mapped(wrapped, result)


def read_only(make: Callable[[], Tensor]) -> Tensor:
    wants_gradients = torch.is_grad_enabled()
    # Inference mode does not count a tensor's edits.
    with torch.inference_mode(False), torch.set_grad_enabled(wants_gradients):
        return make().as_subclass(ReadOnly)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, item) for item in value)
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)
