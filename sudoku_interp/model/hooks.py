"""Hooks that last for one block of code, and the modes in which every method runs a model."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from sudoku_interp.errors import InputError
from sudoku_interp.model.affine import IN_A_METHOD
from sudoku_interp.model.fast_paths import what_is_changed
from sudoku_interp.model.network import Network

Change = Callable[[Tensor], Tensor]


@contextmanager
def changing(model: Network, changes: Iterable[tuple[str, Change]]) -> Iterator[None]:
    """Pass each named activation through its function. The user's own hooks are left alone."""
    unreached = set()
    with ExitStack() as stack:
        for name, change in changes:

            def hook(
                _: Any, _inputs: Any, x: Tensor, name: str = name, change: Change = change
            ) -> Tensor:
                unreached.discard(name)
                return change(x)

            unreached.add(name)
            stack.enter_context(model.hook_dict[name].register_forward_hook(hook))
        yield
    if unreached:
        raise InputError(
            f"this model never passed through {min(unreached)}, so nothing was read or changed "
            "there. If you have replaced a module, call model.setup() to find its hooks."
        )


def uncompiled() -> AbstractContextManager[Any]:
    """Run compiled modules as plain Python, because a compiled graph ignores later hooks."""
    could_be_compiled = "torch._dynamo" in sys.modules and not torch.compiler.is_compiling()
    return torch.compiler.set_stance("force_eager") if could_be_compiled else nullcontext()


@contextmanager
def own_modes(device: torch.device, grad: bool = False) -> Iterator[None]:
    """Set aside the caller's inference mode and autocast, so that neither changes a result."""
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.inference_mode(False), torch.set_grad_enabled(grad), no_autocast:
        yield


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
