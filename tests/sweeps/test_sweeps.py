import json
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
from sweeping import COMMAND, is_gone, probe_file, training_file, wait_for, workers_under

from sudoku_interp import Evaluation, HookedSudokuTransformer, InputError, evaluate, sweep
from sudoku_interp.storage.tables import write_csv
from sudoku_interp.sudoku.sampling import in_pool
from sudoku_interp.sweeps import run
from sudoku_interp.sweeps.folder import SweepFolder
from sudoku_interp.sweeps.local import Local
from sudoku_interp.sweeps.plan import SweepFile
from sudoku_interp.sweeps.probes import PROBES
from sudoku_interp.training.folder import RunFolder

RUN = "runs/digits-srl-seed0"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    path = training_file(tmp_path_factory.mktemp("sweep"))
    return path, sweep(path, device="cpu", progress=False)


def test_the_table_holds_the_scores_of_models_that_load(finished):
    path, result = finished
    assert (result.ran, result.failed) == (["digits-srl-seed0"], {})
    assert result.folder == path.parent / "grid-results"
    scores = HookedSudokuTransformer.from_pretrained(result.folder / RUN).provenance.scores
    table = pd.read_csv(result.folder / "table.csv")
    whole = table[table["part"] == "all"].set_index("set")["whole_sequence"]
    assert whole.to_dict() == pytest.approx({k: scores[k]["whole_sequence"] for k in whole.index})
    assert len(table) == len(scores) == len(result.table)
    assert set(table["updates"]) == {4}


def test_records_alone_are_enough_to_skip_a_job(finished, tmp_path):
    path, first = finished
    shutil.copytree(first.folder, tmp_path / "c", ignore=shutil.ignore_patterns("runs", "work"))
    again = sweep(path, tmp_path / "c", progress=False)
    assert (again.ran, again.skipped) == ([], first.ran)
    pd.testing.assert_frame_equal(again.table, first.table)


def test_a_finished_probe_whose_model_is_gone_is_named(finished, tmp_path, capsys):
    for name in ("kept", "gone"):
        shutil.copytree(finished[1].folder / RUN, tmp_path / "models" / name)
    (tmp_path / "mine.py").write_text("def measure(model):\n    return {'a': model.cfg.n_heads}\n")
    path = tmp_path / "probes.toml"
    path.write_text('[[probe]]\nprobes = "mine.py:measure"\nmodels = "models/*"')
    assert list(sweep(path).table["model"]) == ["gone", "kept"]
    assert "leaves out" not in capsys.readouterr().err
    shutil.rmtree(tmp_path / "models" / "gone")
    result = sweep(path)
    assert list(result.table["model"]) == ["kept"]
    assert "leaves out finished work: mine.measure-gone." in capsys.readouterr().err
    assert (result.folder / "records" / "mine.measure-gone.json").is_file()


@pytest.mark.parametrize("dropped", ["nothing", "records"])
def test_other_settings_are_refused_and_nothing_changes(finished, tmp_path, dropped):
    out = tmp_path / "out"
    shutil.copytree(finished[1].folder, out, ignore=shutil.ignore_patterns(dropped))
    before = {path: path.read_bytes() for path in out.rglob("[!.]*") if path.is_file()}
    with pytest.raises(InputError, match="digits-srl-seed0 with other settings: its steps is 4"):
        sweep(training_file(tmp_path, "seeds = [1, 0]\nsteps = 5"), out)
    assert before == {path: path.read_bytes() for path in out.rglob("[!.]*") if path.is_file()}


def test_a_second_driver_and_a_strange_folder_are_refused(finished):
    path, result = finished
    with SweepFolder(result.folder).claimed(), pytest.raises(InputError, match="another process"):
        sweep(path)
    with pytest.raises(InputError, match="is not a sweep"):
        sweep(path, path.parent)


def test_a_job_that_cannot_fit_fails_at_once(tmp_path):
    result = sweep(training_file(tmp_path, "cpus = 9999"), progress=False)
    assert "needs 9999 CPUs" in result.failed["digits-srl-seed0"]
    assert result.table.empty


FICKLE = """
import os, signal

def measure(model, out, how):
    first = not (out / "tried").exists()
    (out / "tried").touch()
    if how == "doomed" or (how == "once" and first):
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "raises":
        raise KeyError("[bold]lost")
    return {"heads": model.cfg.n_heads, "note": "=1+1", "seed": 99}
"""


@pytest.mark.slow
def test_a_killed_worker_is_retried_and_failures_leave_the_rest_going(tmp_path):
    path = probe_file(tmp_path, FICKLE, 'vary = {how = ["raises", "doomed", "once"]}')
    done = subprocess.run([*COMMAND, path, "--retries=1", "--json"], capture_output=True, text=True)
    found = json.loads(done.stdout)
    reasons = {name.rpartition("=")[2]: reason for name, reason in found["failed"].items()}
    assert done.returncode == 1
    assert set(reasons) == {"raises", "doomed"}
    assert "KeyError: '[bold]lost'" in reasons["raises"]
    assert reasons["raises"] in done.stderr
    assert "killed by signal 9, on try 2" in reasons["doomed"]
    (row,) = found["rows"]
    assert (row["how"], row["seed"], row["probe_seed"], row["note"]) == ("once", 0, 99, "=1+1")
    assert "'=1+1" in (tmp_path / "probes-results" / "table.csv").read_text()


@pytest.mark.slow
def test_a_sweep_killed_in_three_ways_ends_as_one_left_alone(tmp_path):
    path = training_file(tmp_path, "steps = 400")
    alone, out = sweep(path, tmp_path / "alone", device="cpu", progress=False), tmp_path / "killed"
    log = out / RUN / "metrics.jsonl"

    def wait_for_a_save():
        size = log.stat().st_size if log.exists() else 0
        wait_for(lambda: log.exists() and log.stat().st_size > size)

    for stop, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130), (None, 0)):
        driver = subprocess.Popen(
            [*COMMAND, path, "--out", out, "--device", "cpu"],
            # Tests run as a shell's background job would pass on an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        wait_for_a_save()
        (worker,) = workers_under(driver.pid)
        driver.send_signal(stop) if stop else worker.kill()
        assert driver.wait() == status
        wait_for(lambda worker=worker: is_gone(worker))
    assert (out / "work/digits-srl-seed0/log.txt").read_text().count("Resuming") == 3
    for name in ("table.csv", f"{RUN}/model.safetensors"):
        assert (out / name).read_bytes() == (alone.folder / name).read_bytes()
    killed, whole = (
        json.loads((folder / "records/digits-srl-seed0.json").read_text())
        for folder in (out, alone.folder)
    )
    assert [len(record.pop("stints")) for record in (killed, whole)] == [4, 1]
    assert killed == whole


@pytest.mark.slow
def test_every_named_probe_runs(tmp_path):
    names = [name for name in PROBES if name != "localise"]
    model = 'models = "digits-unpadded"\nseeds = [0]'
    (tmp_path / "s.toml").write_text(
        f"[[probe]]\nprobes = {names}\n{model}\nset = {{n = 4}}\n"
        f'[[probe]]\nprobes = "localise"\n{model}\nset = {{n_twins = 2}}'
    )
    result = sweep(tmp_path / "s.toml", device="cpu", progress=False)
    assert result.failed == {}
    assert set(result.table["probe"]) == set(PROBES)
    runs = result.folder / "runs"
    stored = Evaluation.load(runs / "evaluate-digits-unpadded-seed0" / "result.safetensors")
    direct = evaluate(HookedSudokuTransformer.from_pretrained("digits-unpadded", device="cpu"), n=4)
    assert stored.scores == direct.scores
    assert (runs / "localise-digits-unpadded-seed0" / "report.html").exists()


def test_text_that_looks_like_a_formula_stays_text(tmp_path):
    write_csv(tmp_path / "t.csv", pd.DataFrame({"@a": ["=x", " -y", "z"], "b": [-1, 2, 3]}))
    assert (tmp_path / "t.csv").read_text() == "'@a,b\n'=x,-1\n' -y,2\nz,3\n"


def test_a_runs_rows_are_those_of_evaluate_and_strict_ones_lead(finished):
    table = finished[1].table
    assert table.loc[0, ["set", "problems"]].tolist() == ["within", "strict"]
    model = HookedSudokuTransformer.from_pretrained(finished[1].folder / RUN, device="cpu")
    columns = ["set", "part", "n", "final_answer", "whole_sequence"]
    assert (
        table[columns].values.tolist() == evaluate(model, n=6).to_frame()[columns].values.tolist()
    )


@pytest.mark.slow
def test_a_trial_is_scored_on_the_validation_pool_and_on_strict_problems(tmp_path):
    path = training_file(tmp_path, 'seeds = 100\nsteps = 2\npool = "validation"')
    result = sweep(path, device="cpu", progress=False)
    assert {"within", "held_out", "usual_held_out"} <= set(result.table["set"])
    record = json.loads((result.folder / "records/digits-srl-seed100.json").read_text())
    assert record["held_out_mistakes"]["n"] == 6
    assert [stint["updates"] for stint in record["stints"]] == [2]
    settings = RunFolder(result.folder / "runs/digits-srl-seed100").read_settings()
    for problems in settings.final_sets(settings.condition.split).values():
        assert in_pool(problems.grids, "validation").all()
    with pytest.raises(InputError, match="its pool is validation, not test"):
        sweep(training_file(tmp_path, "seeds = 100\nsteps = 2"))


@pytest.mark.parametrize(
    ("lines", "at_once", "share"),
    [("", 8, "0.125"), ('recipe = "paper"', 1, "1"), ("gpus = 0.5", 2, "0.5")],
)
def test_small_trainings_share_a_gpu(tmp_path, monkeypatch, lines, at_once, share):
    started = []
    monkeypatch.setattr(subprocess, "Popen", lambda command, **o: started.append((command, o)))
    path, machine = tmp_path / "s.toml", Local(["0"])
    path.write_text(f'[[train]]\nconditions = "all-direct"\nseeds = {list(range(16))}\n{lines}')
    machine._cpus, folder = 16, SweepFolder(tmp_path / "out")
    for job in SweepFile.read(path).jobs({}):
        if machine.has_room(job):
            folder.prepare(job)
            machine.start(job, folder.paths(job))
    assert [command[-1] for command, _ in started] == [share] * at_once
    assert {options["env"]["TORCHINDUCTOR_COMPILE_THREADS"] for _, options in started} == {"1"}


@pytest.mark.slow
def test_a_worker_reads_no_input_and_a_dropped_job_is_kept_in_the_result(tmp_path):
    """On Windows, SciPy cannot be imported while a thread waits on standard input."""
    code = "import sys\ndef measure(model, k=0):\n    return {'read': len(sys.stdin.read())}"
    first = sweep(probe_file(tmp_path, code, "vary = { k = [1] }"), progress=False)
    assert (first.table["read"].tolist(), first.left_out) == ([0], [])
    second = sweep(probe_file(tmp_path, code, "vary = { k = [2] }"), progress=False)
    assert second.left_out == first.ran


def test_a_time_limit_stops_the_workers_and_keeps_finished_work(finished, tmp_path, monkeypatch):
    """The limit falls as soon as a job has started, and one more is still waiting."""
    out = shutil.copytree(finished[1].folder, tmp_path / "out")
    path = training_file(tmp_path, "seeds = [0, 1, 2]\nsteps = 4")
    clock = SimpleNamespace(monotonic=lambda: len(list(out.glob("work/*seed1/log.txt"))))
    before = set(psutil.Process().children(recursive=True))
    monkeypatch.setattr(run, "time", clock)
    monkeypatch.setattr(run, "deadline_after", lambda minutes: minutes)
    result = sweep(path, out, jobs=1, minutes=1, progress=False)
    assert (result.unfinished, result.failed) == (["digits-srl-seed1", "digits-srl-seed2"], {})
    assert set(pd.read_csv(out / "table.csv")["job"]) == {"digits-srl-seed0"}
    assert set(psutil.Process().children(recursive=True)) <= before
    assert subprocess.run([*COMMAND, path, "--out", out, "--minutes", "0"]).returncode == 75


def test_a_sweep_begun_with_the_earlier_paper_recipe_keeps_it(tmp_path):
    path = training_file(tmp_path, 'recipe = "paper"')
    index = {"format": "sudoku-interp/sweep", "format_version": 1, "recipes": {"paper": "paper"}}
    (tmp_path / "sweep.json").write_text(json.dumps(index))
    folder = SweepFolder(tmp_path)
    # It is read as version 1, and then again after being written as today's version.
    for _ in range(2):
        (job,) = SweepFile.read(path).jobs(recipes := folder.recipes())
        recipe = job.settings["recipe"]
        assert (recipe["empty_cell_odds"], recipe["equal_layers"]) == (4, False)
        folder.write_index(recipes)
    (new,) = SweepFile.read(path).jobs({})
    assert new.settings["recipe"]["equal_layers"]
