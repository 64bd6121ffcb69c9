"""Time and peak memory of one call, and the row that a comparison prints."""

import ctypes
import gc
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import psutil
import torch

Size = Literal["full", "quick", "tiny"]


@dataclass
class Timed:
    value: Any
    seconds: float
    megabytes: float


@dataclass
class Row:
    name: str
    #: The peer's time over ours.
    ratio: float | None = None
    target: float | None = None
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def missed(self) -> bool:
        return self.ratio is not None and self.target is not None and self.ratio < self.target


def timed(call: Callable[[], Any], device: torch.device, repeats: int = 1) -> Timed:
    """The fastest of some runs. Memory is the peak above the starting level, on the device used."""
    gc.collect()
    if sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", lambda pad: None)(0)
    process, stop, on_gpu = psutil.Process(), threading.Event(), device.type == "cuda"
    levels = [torch.cuda.memory_allocated(device) if on_gpu else process.memory_info().rss]

    def watch() -> None:
        while not on_gpu and not stop.wait(0.1):
            levels.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    # Processor time leaves out the waits that other jobs cause.
    clock, times = time.perf_counter if on_gpu else time.process_time, []
    for _ in range(repeats):
        start = clock()
        value = call()
        if on_gpu:
            torch.cuda.synchronize(device)
        times.append(clock() - start)
    stop.set()
    watcher.join()
    peak = torch.cuda.max_memory_allocated(device) if on_gpu else max(levels)
    return Timed(value, min(times), round((peak - levels[0]) / 1e6))


def require_close(name: str, ours: Any, theirs: Any, tolerance: float) -> float:
    error = float((torch.as_tensor(ours).cpu() - torch.as_tensor(theirs).cpu()).abs().max())
    if not error <= tolerance:
        raise SystemExit(f"{name}: the answers differ by {error:g}, over {tolerance:g}.")
    return float(f"{error:.1g}")
