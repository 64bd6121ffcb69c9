"""Choosing a device."""

import numpy as np
import torch
from torch import Tensor

from sudoku_interp.errors import InputError

Device = str | torch.device | None


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """An array as a tensor on the device. Unlike a plain copy, this does not wait for a GPU."""
    return torch.as_tensor(np.ascontiguousarray(array), device="cpu").to(device, non_blocking=True)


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
    module = getattr(torch, chosen.type, None)
    count = module.device_count() if module and hasattr(module, "device_count") else 0
    if (chosen.index or 0) >= count:
        raise InputError(
            f"device {str(chosen)!r} is not available: torch {torch.__version__} finds {count} "
            f"{chosen.type.upper()} devices here. Use cpu."
        )
    return chosen
