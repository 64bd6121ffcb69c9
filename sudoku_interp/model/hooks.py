"""Hooks that last for one block of code, and the checks with which every method starts."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from sudoku_interp.errors import InputError
from sudoku_interp.model.affine import IN_A_METHOD
from sudoku_interp.model.fast_paths import what_is_changed
from sudoku_interp.model.modes import own_modes, uncompiled
from sudoku_interp.model.network import Network
from sudoku_interp.model.thread_hooks import ThreadHook

#: torch numbers its hooks with a counter that two threads must not read at once.
_ATTACHING = threading.Lock()

Change = Callable[[Tensor], Tensor]


@contextmanager
def changing(model: Network, changes: Iterable[tuple[str, Change]]) -> Iterator[None]:
    """Pass each named activation through its function, in this thread alone."""
    unreached = set()
    with ExitStack() as stack:
        for name, change in changes:

            def hook(
                _: Any, _inputs: Any, x: Tensor, name: str = name, change: Change = change
            ) -> Tensor:
                unreached.discard(name)
                return change(x)

            unreached.add(name)
            with _ATTACHING:
                stack.enter_context(model.hook_dict[name].register_forward_hook(ThreadHook(hook)))
        yield
    if unreached:
        raise InputError(
            f"this model never passed through {min(unreached)}, so nothing was read or changed "
            "there. If you have replaced a module, call model.setup() to find its hooks."
        )


@contextmanager
def measuring(model: Network, action: str = "a method") -> Iterator[None]:
    """Check that the model can be measured, and run it in our own modes, without gradients."""
    check_model(model)
    model.require_eval(action)
    model.require_finite()
    token = IN_A_METHOD.set(what_is_changed(model) is None)
    try:
        with own_modes(model.device), uncompiled():
            yield
    finally:
        IN_A_METHOD.reset(token)


def check_model(model: Any) -> None:
    if not isinstance(getattr(model, "_orig_mod", model), Network):
        raise InputError(
            f"expected a model, not a {type(model).__name__}. "
            "HookedSudokuTransformer.from_pretrained loads one."
        )
