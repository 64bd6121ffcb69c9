"""`localise` on one CPU core, against the same call in an earlier release."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from timing import Row, Size
from updates import RELEASE, ROOT, export_release

from sudoku_interp.storage.shipped import most_failing

TARGET = 2
#: Each side imports its own package, and is timed from the loaded model to the diagnosis.
_WORKER = """
import json, resource, sys, time
import sudoku_interp as si
model, localise = si.HookedSudokuTransformer.from_pretrained(sys.argv[1], device="cpu"), si.localise
start = time.process_time()
report = localise(model, n_twins=json.loads(sys.argv[2])).report
seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps({"seconds": seconds, "peak MB": peak // 1024, "report": report}))
"""


def _samples(record: Any, path: str = "") -> dict[str, int]:
    """Return the size of every sample in a report, by where it stands."""
    if not isinstance(record, dict | list):
        return {path: record} if path.endswith(("/n", "/n_twins")) else {}
    parts = record.items() if isinstance(record, dict) else enumerate(record)
    return {k: n for name, part in parts for k, n in _samples(part, f"{path}/{name}").items()}


def compare_diagnoses(device: torch.device, size: Size) -> Iterator[Row]:
    """This runs on the CPU whatever the device, with the default samples unless it is a check."""
    model, runs = most_failing("digits-unpadded").path, {}
    with TemporaryDirectory() as scratch:
        for name, package in {"ours": ROOT, "release": export_release(Path(scratch))}.items():
            output = subprocess.check_output(
                [sys.executable, "-c", _WORKER, model, json.dumps(2 if size == "tiny" else None)],
                cwd=package,
                env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(package)},
            )
            runs[name] = json.loads(output)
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
