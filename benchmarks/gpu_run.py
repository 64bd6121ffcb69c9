"""Run the packed GPU job, and stop within a time limit. The same command again goes on.

In order, it runs the CUDA tests, two benchmarks, and two `paper` runs. It writes its results to
the `--out` folder after each part and once a minute. `gpu_collect.py` reads that folder.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from gpu_files import CONDITIONS, Summary, export, read_summary, write_summary

JOB = Path(__file__).resolve().parent.parent
#: The seconds kept for stopping a part and writing the results.
_MARGIN = 5
_EXPORT_SECONDS = 60
PASSED, FAILED, TOO_SLOW, UNFINISHED = "passed", "failed", "too slow", "unfinished"


class Part(NamedTuple):
    arguments: list[str]
    #: A check gets this many seconds and one try, so that it cannot use up the runs' time.
    limit: float = math.inf


def job_parts(work: Path, rehearsal: bool) -> dict[str, Part]:
    device, limit = ("cpu", 1800) if rehearsal else ("cuda", 270)
    options = ["--device", device, *["--tiny"] * rehearsal]
    benchmark = ["benchmarks/run.py", *options, "--only"]
    return {
        "tests": Part(
            ["-m", "pytest", "-v", "-p", "no:cacheprovider", "tests/test_cuda.py"], limit
        ),
        **{
            name: Part([*benchmark, name, "--out", str(work / f"{name}.json")], limit)
            for name in ("sweeps", "training")
        },
        **{
            name: Part(["benchmarks/gpu_train.py", name, str(work / "runs" / name), *options])
            for name in CONDITIONS
        },
    }


def _run_part(part: Part, log: Path, deadline: float, save: Callable[[], None]) -> str:
    """Return how the part ended. A run's saves are atomic, so it can simply be killed."""
    end = min(deadline, time.monotonic() + part.limit)
    with log.open("a") as file:
        command = [sys.executable, "-u", *part.arguments]
        process = subprocess.Popen(command, cwd=JOB, stdout=file, stderr=file, process_group=0)
    try:
        while (left := end - time.monotonic()) > 0:
            with suppress(subprocess.TimeoutExpired):
                return FAILED if process.wait(min(left, _EXPORT_SECONDS)) else PASSED
            if left > _EXPORT_SECONDS + _MARGIN:
                save()
        return UNFINISHED if end == deadline else TOO_SLOW
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_parts(
    parts: dict[str, Part], work: Path, out: Path, deadline: float, about: Summary
) -> dict[str, str]:
    """Run what is still to do, and return each part's outcome. `about` describes this job."""
    work.mkdir(parents=True, exist_ok=True)
    summary = read_summary(work) | about

    def save(entry: Summary, since: float) -> None:
        entry["seconds"] = round(time.monotonic() - since, 1)
        write_summary(work, summary)
        export(work, out)

    for name, part in parts.items():
        entry = summary["parts"].setdefault(name, {"outcome": UNFINISHED, "seconds": 0})
        if part.limit == math.inf:
            is_due, earlier = entry["outcome"] != PASSED, entry["seconds"]
        else:
            is_due, earlier = entry["outcome"] == UNFINISHED or entry["code"] != about["code"], 0
        if is_due and time.monotonic() < deadline:
            entry |= {"outcome": UNFINISHED, "code": about["code"]}
            saving = partial(save, entry, time.monotonic() - earlier)
            entry["outcome"] = _run_part(part, work / f"{name}.log", deadline, saving)
            saving()
            if entry["outcome"] in (FAILED, TOO_SLOW):
                print(*(work / f"{name}.log").read_text().splitlines()[-30:], sep="\n")
        print(f"{name}: {entry['outcome']}, {entry['seconds']:.0f} s", flush=True)
    write_summary(work, summary)
    if not (out / "summary.json").exists():
        export(work, out)
    return {name: summary["parts"][name]["outcome"] for name in parts}


def _check_machine(rehearsal: bool) -> None:
    """A part that fails is not tried again, so a machine that can run none is refused first."""
    code = "import sudoku_interp.training.run, sudoku_interp.model.devices as d; d.resolve_device"
    device = "cpu" if rehearsal else "cuda"
    found = subprocess.run(
        [sys.executable, "-c", f"{code}({device!r})"], stderr=subprocess.PIPE, text=True
    )
    if found.returncode:
        raise SystemExit(f"this machine cannot run the job: {found.stderr.splitlines()[-1]}")


def main() -> None:
    began, names = time.monotonic(), list(job_parts(JOB, False))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, required=True, help="stop within this time")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--only", action="append", choices=names, help="this part; may repeat")
    parser.add_argument("--rehearsal", action="store_true", help="on the CPU, at a tiny size")
    args = parser.parse_args()
    if not (JOB / "version.json").exists():
        parser.error("run this in the folder that `make gpu-pack` fills.")
    work, about = JOB / "work", json.loads((JOB / "version.json").read_text())
    if read_summary(work).get("rehearsal", args.rehearsal) != args.rehearsal:
        parser.error(f"{work} cannot hold both a rehearsal and a real job. Pack a new folder.")
    parts = {k: v for k, v in job_parts(work, args.rehearsal).items() if k in (args.only or names)}
    with TemporaryDirectory() as site:
        for wheel in JOB.glob("wheels/*.whl"):
            zipfile.ZipFile(wheel).extractall(site)
        os.environ["PYTHONPATH"] = os.pathsep.join([str(JOB), site])
        os.environ["SUDOKU_TEST_DEVICE"] = "cpu" if args.rehearsal else "cuda"
        if not any(e["outcome"] == PASSED for e in read_summary(work)["parts"].values()):
            _check_machine(args.rehearsal)
        deadline = began + 60 * args.minutes - _MARGIN
        about["rehearsal"] = args.rehearsal
        outcomes = run_parts(parts, work, args.out.resolve(), deadline, about)
    sys.exit(any(outcome in (FAILED, TOO_SLOW) for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
