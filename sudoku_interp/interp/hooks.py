"""Hooks that last for one block of code."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor

from sudoku_interp.model.network import Network

Change = Callable[[Tensor], Tensor]


@contextmanager
def changing(model: Network, changes: Iterable[tuple[str, Change]]) -> Iterator[None]:
    """Pass each named activation through its function. The user's own hooks are left alone."""
    with ExitStack() as stack:
        for name, change in changes:

            def hook(_point: object, _inputs: object, x: Tensor, change: Change = change) -> Tensor:
                return change(x)

            stack.enter_context(model.hook_dict[name].register_forward_hook(hook))
        yield
