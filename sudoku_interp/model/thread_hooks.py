"""Hooks that act only in the thread that attached them, so that threads can share a model."""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn

_KINDS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class ThreadHook:
    def __init__(self, hook: Callable[..., Any]) -> None:
        self.hook, self.thread = hook, threading.get_ident()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.hook(*args, **kwargs) if self.thread == threading.get_ident() else None


def has_hooks(module: nn.Module) -> bool:
    """Return whether a hook on this one module would act in this thread."""
    return any(
        not isinstance(hook, ThreadHook) or hook.thread == threading.get_ident()
        for kind in _KINDS
        if (hooks := getattr(module, kind))
        for hook in list(hooks.values())
    )


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{kind}") for kind in _KINDS)
