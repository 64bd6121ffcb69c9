"""Operations, uploads and waits, which bound a GPU. They are counted on a CPU that acts as one.

The weights count as being on the device, and so does whatever is computed from them or sent to
them. Those tensors deny that they are on a CPU, and batches take the sizes for a GPU of 80 GB.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from timing import Row, Size
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sudoku_interp as si
from sudoku_interp.model import memory

#: The host needs the result of these before it can go on.
WAITS = {
    *("cpu", "item", "tolist", "__bool__", "__int__", "__float__", "__index__"),
    *("equal", "allclose", "nonzero", "unique", "unique_consecutive"),
}


def on_device(value: Any) -> bool:
    return getattr(value, "counts_as_on_device", False)


def put_on_device(value: Any) -> None:
    value.counts_as_on_device = True


class Transfers(TorchFunctionMode):
    """An upload copies host data to the device. A wait reads a value back, or needs a size."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        given = tree_leaves([args, kwargs])
        uses_device = any(map(on_device, given))
        if name == "is_cpu":
            return not uses_device
        found = func(*args, **(kwargs or {}))
        # The package names the host as "cpu", and the model's device by a `torch.device`.
        names_device = any(isinstance(each, torch.device) for each in given)
        if name in ("to", "as_tensor", "tensor") and not on_device(args[0]):
            if uses_device or names_device:
                self.counts["uploads"] += 1
                found = found.view_as(found)
        elif name in ("__getitem__", "__setitem__") and on_device(args[0]):
            for index in args[1] if isinstance(args[1], tuple) else args[1:2]:
                is_array = isinstance(index, list | np.ndarray | Tensor)
                self.counts["uploads"] += is_array and not on_device(index)
                self.counts["waits"] += on_device(index) and index.dtype == torch.bool
        elif name in WAITS and uses_device:
            self.counts["waits"] += 1
            if name == "cpu":
                return found.view_as(found)
        for each in tree_leaves(found) if uses_device or names_device else ():
            if isinstance(each, Tensor):
                put_on_device(each)
        return found


class Operations(TorchDispatchMode):
    """Counts torch's operations, other than views."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts["operations"] += not func.is_view
        return func(*args, **(kwargs or {}))


def count(model: si.HookedSudokuTransformer, call: Callable[[], Any]) -> dict[str, int]:
    counts = Counter(operations=0, uploads=0, waits=0)
    for weight in model.parameters():
        put_on_device(weight)
    as_on_a_gpu = patch.object(memory, "_on_cpu", lambda model: False)
    with as_on_a_gpu, si.memory_budget(20), Transfers(counts), Operations(counts):
        call()
    return dict(counts)


def count_transfers(device: torch.device, size: Size) -> Iterator[Row]:
    """More pairs or twins change no count, as long as they fit in one batch and one pass."""
    model = si.HookedSudokuTransformer.from_pretrained("digits-unpadded", device="cpu")
    twins, fresh = (si.make_twins(4, seed=seed).with_digit(1) for seed in (0, 1))
    problems = si.hidden_singles(32)
    pairs = si.Pairs(problems[:16:2], problems[17::2])
    for name, call in (
        ("default patch", lambda: si.patch(model, pairs)),
        ("trace_circuit with one step", lambda: si.trace_circuit(model, twins, fresh, steps=1)),
    ):
        yield Row(f"device operations, {name}", details=count(model, call))
