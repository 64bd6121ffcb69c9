"""Sweep files and processes for the sweep tests."""

import sys
import time

import psutil

TINY = """
[train.set]
d_model = 8
n_heads = 2
d_mlp = 8
batch_size = 4
hidden_singles = 20
hidden_singles_alone = 20
validation_size = 2
test_size = 6
validate_every = 20
"""
COMMAND = [sys.executable, "-m", "sudoku_interp", "sweep"]


def training_file(folder, lines="seeds = [0]\nsteps = 4", after=""):
    path = folder / "grid.toml"
    head = '[[train]]\nconditions = ["digits-srl"]\nprecision = "float32"'
    path.write_text(f"{head}\n{lines}\n{TINY}\n{after}")
    return path


def probe_file(folder, code, lines=""):
    (folder / "mine.py").write_text(code)
    path = folder / "probes.toml"
    path.write_text(
        f'[[probe]]\nprobes = "mine.py:measure"\nmodels = "digits-padded"\nseeds = 0\n{lines}'
    )
    return path


def wait_for(condition, seconds=180):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.02)
    return found


def _running(pid, module):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        try:
            if f"sudoku_interp.sweeps.{module}" in process.cmdline():
                found.append((process, process.ppid()))
        except psutil.Error:
            continue
    return found


def workers_under(pid):
    """The processes that are doing a job: new interpreters, and forks of a fork server."""
    forks = [process for process, parent in _running(pid, "fork_server") if parent != pid]
    return [process for process, _ in _running(pid, "worker")] + forks


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
