"""The time that a call's matrix products would take at the processor's own rate.

A product of an m x k and a k x n matrix counts 2mkn operations, forward and backward, in whichever
precision it is done. The products within a fused attention kernel, about 5% of a pass, and NumPy's
are left out. A dispatch mode would slow every small operation. This wraps the products alone, so
one run is both timed and counted.
"""

import atexit
import json
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F


def _product(found: Any, *args: Any) -> int:
    return 2 * found.numel() * args[-2].shape[-1]


def _convolution(_: Any, image: Any, kernel: Any, *args: Any) -> int:
    """The package's convolutions are products, with a kernel of one pixel."""
    return 2 * image.numel() // image.shape[1] * kernel.numel()


def _convolution_backward(found: Any, _: Any, image: Any, kernel: Any, *args: Any) -> int:
    return _convolution(found, image, kernel) * sum(args[-1][:2])


#: Each gives an operator's operations, from its output and its arguments.
_FORMULAS: dict[str, Callable[..., int]] = {
    **{name + form: _product for name in ("mm", "bmm") for form in ("", ".out")},
    **{name + form: _product for name in ("addmm", "baddbmm") for form in ("", ".out", "_")},
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
}


class Products:
    """While it is open, `flops` counts the CPU's operations by precision."""

    def __enter__(self) -> "Products":
        self.flops: Counter[str] = Counter()
        self._library = torch.library.Library("aten", "IMPL")
        for name, formula in _FORMULAS.items():
            kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
            counted = partial(_counted, self.flops, kernel, formula)
            with warnings.catch_warnings(action="ignore"):
                self._library.impl(name, counted, "CPU", with_keyset=True)
        return self

    def __exit__(self, *_: object) -> None:
        del self._library


def _counted(
    flops: Counter[str], kernel: Any, formula: Any, keys: Any, *args: Any, **options: Any
) -> Any:
    found = kernel.call_boxed(keys, *args, **options)
    precision = "bfloat16" if args[0].dtype == torch.bfloat16 else "float32"
    flops[precision] += formula(found, *args)
    return found


def count_until_exit(file: str) -> None:
    """For another process: write its count to `file` when it ends."""
    products = Products().__enter__()
    atexit.register(lambda: Path(file).write_text(json.dumps(products.flops)))


@cache
def rate(precision: str) -> float:
    """Return the operations a second in a large product, by the faster of torch's two libraries."""
    square = torch.randn(1536, 1536, dtype=getattr(torch, precision))
    image = square[None, None].permute(0, 3, 1, 2)
    products = (
        lambda: square @ square,
        lambda: F.conv_transpose2d(image, square[:, :, None, None], dilation=2),
    )
    return 2 * len(square) ** 3 / min(processor_seconds(each) for each in products * 5)


def processor_seconds(call: Callable[[], Any]) -> float:
    """Return the time of a call, with that of the processes that it starts and waits for."""

    def clock() -> float:
        used = os.times()
        return time.process_time() + used.children_user + used.children_system

    start = clock()
    call()
    return clock() - start


@dataclass(frozen=True)
class Cost:
    seconds: float
    flops: Mapping[str, int]

    @classmethod
    def of(cls, call: Callable[[], Any]) -> "Cost":
        with Products() as products:
            return cls(processor_seconds(call), products.flops)

    def details(self) -> dict[str, float]:
        found = {"seconds": round(self.seconds, 3)}
        if matrix := sum(flops / rate(precision) for precision, flops in self.flops.items()):
            found["GFLOP"] = round(sum(self.flops.values()) / 1e9, 1)
            found["matrix seconds"] = round(matrix, 3)
            found["times the matrix work"] = round(self.seconds / matrix, 1)
        return found
