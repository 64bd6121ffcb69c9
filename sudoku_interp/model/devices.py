"""Choosing a device, and sending values to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sudoku_interp.errors import InputError

Device = str | torch.device | None


def send(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return an array or a CPU tensor as a tensor on the device, without waiting for a CUDA GPU.

    CUDA has read the values by the time that it returns. Apple's MPS may not have, and they can
    be freed first, so every other device gets a blocking copy.
    """
    if not isinstance(values, Tensor):
        values = torch.as_tensor(np.ascontiguousarray(values), device="cpu")
    return values.to(device, non_blocking=device.type == "cuda")


def send_together(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Return arrays of indices or flags as integer tensors on the device, from one copy."""
    if not arrays:
        return []
    joined = send(np.concatenate([each.ravel() for each in arrays], dtype=np.int64), device)
    parts = joined.split([each.size for each in arrays])
    return [part.view(each.shape) for part, each in zip(parts, arrays, strict=True)]


def runs_eagerly_on_cpu(x: Tensor) -> bool:
    """Return whether `x` is a plain CPU tensor, outside `torch.compile`."""
    return not torch.compiler.is_compiling() and x.is_cpu and type(x) is Tensor


def resolve_device(device: Device = None) -> torch.device:
    """The device named, checked to exist. By default CUDA where there is one."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise InputError(f"unknown device {device!r}. Use cpu, cuda or cuda:N.") from None
    if chosen.type == "cpu":
        return chosen
    module: Any = getattr(torch, chosen.type, None)
    count = module.device_count() if module and hasattr(module, "device_count") else 0
    if count and hasattr(module, "is_available") and not module.is_available():
        raise InputError(
            f"device {str(chosen)!r} is not available: torch {torch.__version__} finds it but "
            "cannot start it, most often because its driver is too old. Update that, or use cpu."
        )
    if (chosen.index or 0) >= count:
        raise InputError(
            f"device {str(chosen)!r} is not available: torch {torch.__version__} finds {count} "
            f"{chosen.type.upper()} devices here. Use cpu."
        )
    return chosen


def device_name(device: torch.device) -> str:
    """Return a GPU's model, or else the kind of device."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
