"""torch's global modes and random numbers, set aside so that a caller's cannot change a result."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from sudoku_interp.model.internals import is_compiler_loaded

_GENERATOR_LOCK = threading.RLock()


class _ProcessWide:
    """A setting that all threads share. The first one in makes it, and the last out undoes it."""

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._make())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@contextmanager
def _exact_kernels() -> Iterator[None]:
    """Multiply float32 as float32, and keep attention from cuDNN, which rounds its dropout rate."""
    onednn: Any = torch.backends.mkldnn
    backends = [torch.backends.cuda.matmul, onednn.matmul, onednn.conv]
    precisions = [backend.fp32_precision for backend in backends]
    # torch has a setting for each backend and one for all, and reads that only if they agree.
    for backend in backends:
        backend.fp32_precision = "ieee"
    overall = torch.get_float32_matmul_precision()
    cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision


_EXACT = _ProcessWide(_exact_kernels)
_EAGER = _ProcessWide(lambda: torch.compiler.set_stance("force_eager"))


def uncompiled() -> AbstractContextManager[Any]:
    """Run compiled modules as plain Python, because a compiled graph ignores later hooks."""
    could_be_compiled = is_compiler_loaded() and not torch.compiler.is_compiling()
    return _EAGER if could_be_compiled else nullcontext()


@contextmanager
def own_modes(device: torch.device, grad: bool = False) -> Iterator[None]:
    """Set aside the caller's inference mode, autocast and TF32."""
    no_autocast = torch.autocast(device.type, enabled=False)
    with _EXACT, torch.inference_mode(False), torch.set_grad_enabled(grad), no_autocast:
        yield


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Draw torch's random numbers from this seed, and then give the caller's generator back.

    All threads share that generator, so they take turns.
    """
    gpus = [device] if device is not None and device.type == "cuda" else []
    with _GENERATOR_LOCK, torch.random.fork_rng(gpus):
        if device is None or device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)
        yield
