"""Reusing the plain passes that several steps of one study would otherwise repeat."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from sudoku_interp.tasks.pairs import Pairs

T = TypeVar("T")
_KEPT: ContextVar[tuple[Any, dict[Hashable, Any]] | None] = ContextVar("kept", default=None)


@contextmanager
def reusing_passes(model: Any) -> Iterator[None]:
    """Let `once` remember what it finds about this model, which must not change meanwhile."""
    token = _KEPT.set((model, {}))
    try:
        yield
    finally:
        _KEPT.reset(token)


def once(model: Any, pairs: Pairs, question: Hashable, work: Callable[[], T]) -> T:
    """Return `work()`, or its earlier answer to this question about the same recipients."""
    owner, kept = _KEPT.get() or (None, {})
    if owner is not model:
        return work()
    key = question, pairs.recipient.format, pairs.recipient.tokens.tobytes(), pairs.line.tobytes()
    if key not in kept:
        kept[key] = work()
    found: T = kept[key]
    return found
