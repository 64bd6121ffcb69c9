"""Run the CUDA tests, the benchmarks and a `paper` run, and stop within a time limit.

    python tools/gpu.py --minutes 25 --out runs/gpu

The same command again skips the parts that passed, and resumes the run. Each part's output goes
to a log in the folder, and its outcome to `summary.json`.
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parent.parent
#: The seconds kept for stopping a part and writing the summary.
MARGIN = 3


def commands(out: Path, device: str, condition: str, seed: int) -> dict[str, list[str]]:
    on = ["--device", device]
    run = [condition, "--recipe", "paper", "--seed", str(seed), *on]
    return {
        "tests": ["-m", "pytest", "-m", "cuda"],
        "benchmarks": ["benchmarks/run.py", *on, "--out", str(out / "benchmarks.json")],
        "paper": ["-m", "sudoku_interp", "train", *run, "--out", str(out / f"{condition}-{seed}")],
    }


def run_until(arguments: list[str], log: Path, deadline: float) -> str:
    """Run Python with these arguments. A run's saves are atomic, so it can simply be killed."""
    with log.open("a") as file:
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, stdout=file, stderr=file)
        try:
            return "failed" if process.wait(deadline - time.monotonic()) else "passed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                for each in (*psutil.Process(process.pid).children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        each.kill()
                process.wait()


def run_parts(parts: dict[str, list[str]], out: Path, deadline: float) -> dict[str, Any]:
    """Each part's outcome, with its seconds summed over the calls that it took."""
    out.mkdir(parents=True, exist_ok=True)
    path = out / "summary.json"
    summary = json.loads(path.read_text()) if path.exists() else {}
    for name, arguments in parts.items():
        if summary.get(name, {}).get("arguments") != arguments:
            summary[name] = {"arguments": arguments, "outcome": "out of time", "seconds": 0}
        entry, start = summary[name], time.monotonic()
        if entry["outcome"] != "passed" and start < deadline:
            entry["outcome"] = run_until(arguments, out / f"{name}.log", deadline)
            entry["seconds"] += round(time.monotonic() - start)
        print(f"{name}: {entry['outcome']}, {entry['seconds']} s", flush=True)
        path.write_text(json.dumps(summary, indent=1) + "\n")
    return {name: summary[name] for name in parts}


if __name__ == "__main__":
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, required=True, help="stop within this time")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", action="append", choices=("tests", "benchmarks", "paper"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--condition", default="digits-unpadded")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    from sudoku_interp import InputError
    from sudoku_interp.model.devices import resolve_device

    try:
        resolve_device(args.device)
    except InputError as error:
        parser.error(str(error))
    folder = args.out.resolve()
    every = commands(folder, args.device, args.condition, args.seed)
    chosen = {name: every[name] for name in every if name in (args.only or every)}
    outcomes = run_parts(chosen, folder, began + 60 * args.minutes - MARGIN)
    sys.exit(any(entry["outcome"] == "failed" for entry in outcomes.values()))
