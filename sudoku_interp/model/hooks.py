"""Hooks that act only in the thread that attached them, so that threads can share a model."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformer_lens import HookedRootModule

from sudoku_interp.errors import InputError
from sudoku_interp.model.internals import hooks_on

Change = Callable[[Tensor], Tensor]
#: What to do at which hooks, in order.
Changes = Sequence[tuple[str, Change]]

#: torch numbers its hooks with a counter that two threads must not read at once.
_ATTACHING = threading.Lock()


class ThreadHook:
    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook = hook
        self.thread = threading.get_ident()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.hook(*args, **kwargs) if self.thread == threading.get_ident() else None


@contextmanager
def changing(model: HookedRootModule, changes: Iterable[tuple[str, Change]]) -> Iterator[None]:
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


def has_hooks(module: nn.Module) -> bool:
    """Return whether a hook on this one module would act in this thread."""
    return any(
        not isinstance(hook, ThreadHook) or hook.thread == threading.get_ident()
        for hook in hooks_on(module)
    )
