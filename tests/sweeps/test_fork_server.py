"""Jobs share a fork server, and nothing else."""

import sys

import psutil
import pytest
from sweeping import is_gone, probe_file, wait_for

import sudoku_interp as si

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a fork server"),
]

UNTIDY = """
import os, random
import numpy as np, torch
import sudoku_interp as si
import helper

def measure(model, k):
    print("this is job", k)
    found = {
        "server": os.getppid(),
        "helper": helper.NAME,
        "threads": torch.get_num_threads(),
        "dtype": str(torch.get_default_dtype()),
        "variable": "LEFT_OVER" in os.environ,
        "registered": "left-over" in si.CONDITIONS,
        "output": float(si.run(model, si.hidden_singles(64)).sum()),
        "python": random.random(),
        "numpy": np.random.rand(),
        "torch": float(torch.rand(1)),
    }
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    torch.set_num_threads(3), torch.set_default_dtype(torch.float64)
    os.environ["LEFT_OVER"] = "1"
    si.register("left-over")(si.CONDITIONS["digits-padded"])
    model.unembed.W_U.data.zero_()
    type(model.blocks[0]).forward = None
    return found
"""


def test_nothing_that_a_job_changes_reaches_the_next(tmp_path):
    """Two probes and their helpers have the same file names, as an edited file would."""
    tables = []
    for name in ("first", "second"):
        (folder := tmp_path / name).mkdir()
        (folder / "helper.py").write_text(f"NAME = {name!r}")
        path = probe_file(folder, UNTIDY, f'name = "{name}"\nvary = {{k = [1, 2]}}\n')
        tables.append(path.read_text().replace("mine.py", f"{name}/mine.py"))
    (tmp_path / "s.toml").write_text("".join(tables))
    result = si.sweep(tmp_path / "s.toml", device="cpu", jobs=1, progress=False)
    table = result.table
    assert result.failed == {}
    assert table["server"].nunique() == 1
    assert list(table["helper"]) == ["first", "first", "second", "second"]
    state = table[["threads", "dtype", "variable", "registered"]].values.tolist()
    assert state == [[1, "torch.float32", False, False]] * 4
    assert list(table[["python", "numpy", "torch"]].nunique()) == [4, 4, 4]
    model = si.HookedSudokuTransformer.from_pretrained("digits-padded", device="cpu")
    expected = float(si.run(model, si.hidden_singles(64)).sum())
    assert list(table["output"]) == pytest.approx([expected] * 4, rel=1e-4)
    for job, k in table[["job", "k"]].values:
        assert (result.folder / "work" / job / "log.txt").read_text() == f"this is job {k}\n"


DYING = """
import os, signal, time
import torch

def measure(model, out, dies):
    if not (out / "left").exists():
        if dies == "job" and (child := os.fork()):
            (out / "left").write_text(str(child))
            os.kill(os.getpid(), signal.SIGKILL)
        if dies == "server":
            (out / "left").write_text(str(os.getpid()))
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)
    square = torch.ones(512, 512)
    total = (square @ square).sum()
    return {"server": os.getppid(), "threads": torch.get_num_threads(), "sum": total}
"""


@pytest.mark.skipif(psutil.cpu_count() < 2, reason="its jobs take two threads")
def test_a_killed_job_or_server_is_replaced_and_leaves_no_process(tmp_path, capsys):
    path = probe_file(tmp_path, DYING, 'cpus = 2\nvary = {dies = ["job", "server"]}')
    result = si.sweep(path, device="cpu", jobs=1, retries=1)
    assert capsys.readouterr().err.count("killed by signal 9") == 2
    assert result.table[["threads", "sum"]].values.tolist() == [[2, 512**3]] * 2
    assert result.table["server"].nunique() == 2
    left = [int(file.read_text()) for file in result.folder.glob("runs/*/left")]
    for pid in [*left, *result.table["server"]]:
        wait_for(lambda pid=pid: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)), 10)
