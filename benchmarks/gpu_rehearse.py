"""Pack, run and collect the GPU job on the CPU at a tiny size, and check the machine's limits.

Each command runs in a fresh copy of the packed folder, as it would on a new machine. Afterwards
the quick tests and the one-graph test run under the same Python.
"""

import argparse
import json
import os
import shutil
import subprocess
import time
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import gpu_files
from gpu_collect import collect
from gpu_pack import ROOT, pack

_MOST_COMMANDS = 20


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise SystemExit(f"The rehearsal failed: {fault}.")


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def _check_python(python: Path, folder: Path) -> None:
    code = (
        "import sys, torch, importlib.util as u; print(*sys.version_info[:2], torch.__version__, "
        "u.find_spec('sudoku_interp'), u.find_spec('transformer_lens'))"
    )
    found = subprocess.check_output([python, "-c", code], cwd=folder, env=_environment(), text=True)
    _require(found.startswith("3 12 2.11."), f"{python} is not Python 3.12 with torch 2.11")
    _require(found.endswith("None None\n"), f"{python} has packages that the job must bring")


def _one_command(python: Path, folder: Path, minutes: float, *options: str) -> None:
    job, machine, out = folder / "job", folder / "machine", folder / "out"
    _require(gpu_files.size_of(job) <= gpu_files.MOST_BYTES, "the packed job is too large")
    shutil.copytree(job, machine)
    command = [
        str(python),
        "benchmarks/gpu_run.py",
        "--rehearsal",
        "--minutes",
        str(minutes),
        *options,
    ]
    start = time.monotonic()
    done = subprocess.run([*command, "--out", out], cwd=machine, env=_environment())
    _require(done.returncode == 0, "a part of the job did not pass")
    _require(time.monotonic() - start < 60 * minutes, "a command outran its time")
    sizes = [path.stat().st_size for path in out.iterdir()]
    print(
        f"{gpu_files.size_of(job) / gpu_files.MIB:.1f} MiB went in, and "
        f"{sum(sizes) / gpu_files.MIB:.1f} MiB came back in {len(sizes)} files."
    )
    _require(len(sizes) <= gpu_files.MOST_FILES_BACK, "too many files came back")
    _require(max(sizes) <= gpu_files.MOST_BYTES_A_FILE, "a file that came back is too large")
    _require(sum(sizes) <= gpu_files.MOST_BYTES, "too much came back")
    collect(out, job / "work", folder / "results")
    for used in (machine, out):
        shutil.rmtree(used)


def rehearse(python: Path, folder: Path) -> None:
    _check_python(python, folder)
    pack(folder / "job")
    _one_command(python, folder, 60, "--only=tests", "--only=sweeps", "--only=training")
    records = [folder / "results" / f"{name}.json" for name in gpu_files.CONDITIONS]
    for _ in range(_MOST_COMMANDS):
        if not all(record.exists() for record in records):
            _one_command(python, folder, 0.6)
    _require(all(record.exists() for record in records), "the runs did not finish")
    runs = [json.loads(record.read_text()) for record in records]
    _require(any(len(run["stints"]) > 1 for run in runs), "no run had to resume")
    for run in runs:
        updates = sum(stint["updates"] for stint in run["stints"])
        _require(updates == run["recipe"]["updates"], f"a run had {updates} updates")
    for name in ("sweeps", "training"):
        rows = json.loads((folder / "results" / f"{name}.json").read_text())["rows"]
        _require(bool(rows), f"the {name} benchmark has no figures")

    for wheel in folder.glob("job/wheels/*.whl"):
        zipfile.ZipFile(wheel).extractall(folder / "site")
    env = {**_environment(), "PYTHONPATH": os.pathsep.join([str(ROOT), str(folder / "site")])}
    tests = subprocess.run(
        [python, "-m", "pytest", "-q", "-m", "not slow or one_graph"], cwd=ROOT, env=env
    )
    _require(tests.returncode == 0, "the tests fail under Python 3.12 and torch 2.11")
    print("The rehearsal passed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="a Python that has gpu-host.txt installed")
    with TemporaryDirectory() as scratch:
        rehearse(parser.parse_args().python.absolute(), Path(scratch))
