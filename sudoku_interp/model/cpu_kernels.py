"""Build and load `cpu_kernels.c`, which has attention and dropout for a CPU.

torch's CPU attention is made for long sequences and wide heads: it computes masked scores too,
has no dropout, and is slow in bfloat16. Its dropout spends most of its time drawing the mask.
Ours are built on first use, in about a second, with the C compiler that `CC` names.
"""

import ctypes
import os
import shlex
import subprocess
import warnings
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fno-strict-aliasing", "-shared", "-fPIC")


class Mask(ctypes.Structure):
    """A dropout mask, which the kernels compute from its seeds wherever they need it."""

    _fields_ = (
        ("seed", ctypes.c_uint32),
        ("second_seed", ctypes.c_uint32),
        ("drop_below", ctypes.c_uint32),
        ("kept_scale", ctypes.c_float),
    )


def draw_mask(rate: float) -> Mask:
    """Return a new mask, seeded from torch's generator."""
    if not rate:
        return Mask()
    seeds = torch.randint(2**32, (2,), device="cpu").tolist()
    return Mask(*seeds, min(round(rate * 2**32), 2**32 - 1), 1 / (1 - rate) if rate < 1 else 0)


def runs_eagerly_on_cpu(x: Tensor) -> bool:
    """Return whether `x` is a plain CPU tensor, outside `torch.compile`."""
    return not torch.compiler.is_compiling() and x.is_cpu and type(x) is Tensor


def kernels_for(x: Tensor, d_head: int) -> ctypes.CDLL | None:
    """Return the kernels for tensors like `x`, or None where torch's own must serve."""
    if runs_eagerly_on_cpu(x) and x.dtype in (torch.float32, torch.bfloat16):
        return _build(d_head, x.dtype)
    return None


@cache
def _build(d_head: int, dtype: torch.dtype) -> ctypes.CDLL | None:
    sizes = f"-DD_HEAD={d_head}", f"-DBFLOAT16={int(dtype == torch.bfloat16)}"
    compiler, source = shlex.split(os.environ.get("CC", "cc")), Path(__file__).with_suffix(".c")
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = str(Path(folder) / "cpu_kernels.so")
        try:
            command = [*compiler, *_FLAGS, *sizes, str(source), "-o", built]
            subprocess.run(command, check=True, capture_output=True)
            return ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError) as error:
            warnings.warn(
                "the work goes on with torch's own kernels, which are slower on a CPU, because "
                f"ours could not be built. Set CC to gcc or clang to build them. {error}",
                stacklevel=1,
            )
            return None
