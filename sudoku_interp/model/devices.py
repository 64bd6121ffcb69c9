"""Choosing a device."""

import torch

from sudoku_interp.errors import InputError

Device = str | torch.device | None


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
