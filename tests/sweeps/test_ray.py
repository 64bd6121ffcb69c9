"""Sweeps on a real Ray cluster of two nodes, on loopback."""

import os
import socket
import subprocess
import sys

import pandas as pd
import pytest
from conftest import example_plugin
from sweeping import COMMAND, probe_file, training_file, wait_for, workers_under

from sudoku_interp import InputError, sweep

CLUSTER = """
import sys
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "object_store_memory": 100_000_000}
cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
cluster.add_node(**node, num_gpus=0)
cluster.wait_for_nodes()
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
WHERE = """
import psutil
from beside import ANSWER

def measure(model, out, copy):
    (out / "made.txt").write_text(ANSWER)
    raylet = next(p for p in psutil.Process().parents() if p.name() == "raylet")
    return {"node": raylet.pid, "folder": str(out)}
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    pytest.importorskip("ray", reason="the ray extra is not installed")
    home = tmp_path_factory.mktemp("home")
    # Without this file, Ray's head asks the clouds' metadata addresses where it is.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    switches = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    env = {**os.environ, **switches, "HOME": str(home)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], env=env, **pipes) as process:
        address = next(line for line in process.stdout if line.startswith("address")).split()[1]
        assert address.startswith("127.0.0.1:")
        yield process.pid, ["--address", address], env


@pytest.mark.slow
def test_both_nodes_work_in_their_own_folders_and_results_come_back(cluster, tmp_path):
    _, address, env = cluster
    (tmp_path / "beside.py").write_text("ANSWER = 'here'")
    too_large = '[[probe]]\nprobes = "evaluate"\nmodels = "digits-padded"\nseeds = 0\ngpus = 1'
    path = probe_file(tmp_path, WHERE, f"vary = {{copy = [1, 2]}}\n{too_large}")
    done = subprocess.run([*COMMAND, path, *address], env=env, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert "needs 1 CPUs and 1 GPUs, which no node has" in done.stdout
    out = tmp_path / "probes-results"
    table = pd.read_csv(out / "table.csv")
    assert table["node"].nunique() == 2
    assert not any(folder.startswith(str(tmp_path)) for folder in table["folder"])
    assert [made.read_text() for made in out.glob("runs/*/made.txt")] == ["here"] * 2


@pytest.mark.slow
def test_a_training_whose_ray_worker_dies_resumes_to_the_local_result(cluster, tmp_path):
    pid, address, env = cluster
    path, out, run = training_file(tmp_path, "steps = 500"), tmp_path / "ray", "digits-srl-seed0"
    here = sweep(path, device="cpu", progress=False).folder
    driver = subprocess.Popen([*COMMAND, path, "--out", out, *address], env=env)
    wait_for((out / "runs" / run / "state.safetensors").exists)
    (worker,) = workers_under(pid)
    worker.parent().kill()
    assert driver.wait() == 0
    assert "Resuming" in (out / "work" / run / "log.txt").read_text()
    for name in ("table.csv", f"runs/{run}/model.safetensors"):
        assert (out / name).read_bytes() == (here / name).read_bytes()


def test_an_address_with_no_cluster_is_refused(tmp_path):
    pytest.importorskip("ray", reason="the ray extra is not installed")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="no Ray cluster answers"):
            sweep(training_file(tmp_path), address=f"127.0.0.1:{unused.getsockname()[1]}")


def test_without_ray_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"\[ray\]"):
        sweep(training_file(tmp_path), address="auto")


@pytest.mark.slow
def test_plug_ins_reach_ray_workers(cluster, tmp_path):
    _, address, env = cluster
    example_plugin(tmp_path)
    names = ["my-positions", "my-split", "my-task", "my-mask"]
    (path := tmp_path / "s.toml").write_text(
        f'plugins = ["mine.py"]\n[[train]]\nconditions = {names}\nrecipe = "small"\nsteps = 2'
    )
    done = subprocess.run([*COMMAND, path, *address], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    table = pd.read_csv(tmp_path / "s-results/table.csv")
    assert set(table["condition"]) == set(names)
    assert set(table[table["set"] == "holds"]["condition"]) == {"my-task"}
