"""One `fast-2` update on one CPU core, against the same update in an earlier release."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file
from timing import Row, Size, require_close

from sudoku_interp.sweeps.local import ALLOCATOR
from sudoku_interp.training.settings import best_precision

ROOT = Path(__file__).resolve().parent.parent
RELEASE = "b4661e9"
#: For each rate of dropout, the least ratio of the release's time to ours.
TARGETS = {0.0: 1.3, 0.1: 1.7}
_WARM_UP, _TURNS = 3, {"full": 100, "quick": 30, "tiny": 1}


def export_release(folder: Path) -> Path:
    archive = folder / "release.zip"
    code = ["sudoku_interp", ":!*.safetensors"]
    if subprocess.run(["git", "archive", "-o", archive, RELEASE, *code], cwd=ROOT).returncode:
        raise SystemExit(f"this benchmark needs a git clone that has commit {RELEASE}.")
    shutil.unpack_archive(archive, folder / RELEASE)
    return folder / RELEASE


def _take_turns(
    packages: dict[str, Path], arguments: list[str], folder: Path, turns: int
) -> dict[str, list[list[float]]]:
    """Return the seconds and megabytes of each update. Taking turns shares out any slow spell."""
    found: dict[str, list[list[float]]] = {name: [] for name in packages}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(
                subprocess.Popen(
                    [
                        sys.executable,
                        ROOT / "benchmarks/update_worker.py",
                        *arguments,
                        folder / name,
                    ],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                    env={
                        **os.environ,
                        **ALLOCATOR,
                        "OMP_NUM_THREADS": "1",
                        "PYTHONPATH": str(path),
                    },
                )
            )
            for name, path in packages.items()
        }
        for _ in range(_WARM_UP + turns):
            for name, worker in workers.items():
                assert worker.stdout is not None
                print(file=worker.stdin, flush=True)
                found[name].append(json.loads(worker.stdout.readline()))
    return {name: updates[_WARM_UP:] for name, updates in found.items()}


def _differences(folder: Path) -> dict[str, float]:
    ours, theirs = (load_file(folder / name) for name in ("ours", "release"))
    loss = require_close("the loss", ours.pop("loss"), theirs.pop("loss"), 1e-4)
    gradients = max(require_close(name, ours[name], theirs[name], 1e-4) for name in theirs)
    return {"difference in loss": loss, "difference in gradients": gradients}


def compare_updates(device: torch.device, size: Size) -> Iterator[Row]:
    """These run on the CPU whatever the device, in float32 and in bfloat16 where it has that."""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        packages = {"ours": ROOT, "release": export_release(folder)}
        for precision in dict.fromkeys(["float32", best_precision(torch.device("cpu"))]):
            for dropout, target in TARGETS.items():
                runs = _take_turns(packages, [precision, str(dropout)], folder, _TURNS[size])
                seconds = {name: [update[0] for update in run] for name, run in runs.items()}
                ratios = [b / a for a, b in zip(seconds["ours"], seconds["release"], strict=True)]
                megabytes = {name: round(run[-1][1]) for name, run in runs.items()}
                if megabytes["ours"] > megabytes["release"]:
                    raise SystemExit(f"an update needs more memory than it did: {megabytes} MB.")
                details = {
                    "seconds": {k: round(statistics.median(v), 3) for k, v in seconds.items()},
                    "peak MB": megabytes,
                    # Rounding to bfloat16 alone moves a loss by more than the tolerance.
                    **(_differences(folder) if (precision, dropout) == ("float32", 0) else {}),
                }
                name = f"fast-2 update against {RELEASE}, {precision}, dropout {dropout}"
                yield Row(name, statistics.median(ratios), target, details)
