"""`localise` on one CPU core, against the same call in an earlier release."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from timing import Row, Size
from updates import RELEASE, ROOT, export_release

from sudoku_interp.storage.shipped import most_failing

TARGET = 2
#: Each side imports its own package, and is timed from the loaded model to the saved report.
_WORKER = """
import json, os, resource, sys, time
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
import sudoku_interp as si
model, localise = si.HookedSudokuTransformer.from_pretrained(sys.argv[1], device="cpu"), si.localise
start = time.process_time()
diagnosis = localise(model, n_twins=json.loads(sys.argv[2]))
diagnosis.save(sys.argv[3], overwrite=True)
seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps({"seconds": seconds, "peak MB": peak // 1024, "report": diagnosis.report}))
"""


def _samples(record: Any, path: str = "") -> dict[str, int]:
    """Return the size of every sample in a report, by where it stands."""
    if not isinstance(record, dict | list):
        return {path: record} if path.endswith(("/n", "/n_twins")) else {}
    parts = record.items() if isinstance(record, dict) else enumerate(record)
    return {k: n for name, part in parts for k, n in _samples(part, f"{path}/{name}").items()}


def compare_diagnoses(device: torch.device, size: Size) -> Iterator[Row]:
    """This runs on the CPU whatever the device, with the default samples unless it is a check.

    A shared machine's speed drifts, so both sides share one core at the same time. Ours runs twice
    in a row, which takes about as long as the release does once, and its time is the mean.
    """
    model, twins = most_failing("digits-unpadded").path, json.dumps(2 if size == "tiny" else None)
    with TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as beside:

        def diagnose(package: Path, name: str) -> Any:
            command = [sys.executable, "-c", _WORKER, str(model), twins, f"{scratch}/{name}"]
            variables = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(package)}
            return json.loads(subprocess.check_output(command, cwd=package, env=variables))

        release = beside.submit(diagnose, export_release(Path(scratch)), "theirs")
        turns = [diagnose(ROOT, "ours") for _ in range(1 if size == "tiny" else 2)]
        seconds, peak = mean(t["seconds"] for t in turns), max(t["peak MB"] for t in turns)
        runs = {
            "ours": turns[0] | {"seconds": seconds, "peak MB": peak},
            "release": release.result(),
        }
    ours, theirs = (runs[name].pop("report") for name in ("ours", "release"))
    own, old = _samples(ours), _samples(theirs)
    if smaller := [path for path, n in old.items() if own.get(path, 0) < n]:
        raise SystemExit(f"these samples are smaller than they were: {smaller}.")
    if ours["verdict"] != theirs["verdict"]:
        raise SystemExit(f"the verdict was {theirs['verdict']}, and is now {ours['verdict']}.")
    if size != "tiny" and runs["ours"]["peak MB"] > runs["release"]["peak MB"]:
        raise SystemExit(f"localise needs more memory than it did: {runs}.")
    details = {key: {name: round(run[key]) for name, run in runs.items()} for key in runs["ours"]}
    ratio = runs["release"]["seconds"] / runs["ours"]["seconds"]
    yield Row(f"localise against {RELEASE}", ratio, TARGET, details)
