from dataclasses import replace

import pytest
from conftest import GRID, ROOT, tiny_model
from sweeping import probe_file, training_file

from sudoku_interp import CONDITIONS, RECIPES, InputError, sweep
from sudoku_interp.sweeps import plan
from sudoku_interp.sweeps.job import Job, JobFiles
from sudoku_interp.sweeps.local import Local
from sudoku_interp.sweeps.plan import SweepFile
from sudoku_interp.training.settings import Settings


def jobs_of(path, recipes=None):
    return SweepFile.read(path).jobs({} if recipes is None else recipes)


def test_a_grid_crosses_seeds_conditions_and_varied_settings(tmp_path):
    vary = "[train.vary]\ndropout = [0.0, 0.1]\nheld_out = [[1, 2], [6]]"
    jobs = jobs_of(training_file(tmp_path, "seeds = [3, 4]\ncpus = 2\ngpus = 0.5", vary))
    seen = {
        (s["seed"], s["recipe"]["dropout"], tuple(s["condition"]["split"]["values"]))
        for s in (job.settings for job in jobs)
    }
    assert seen == {(s, d, h) for s in (3, 4) for d in (0, 0.1) for h in ((1, 2), (6,))}
    assert len({job.name for job in jobs}) == 8
    assert {(job.cpus, job.gpus) for job in jobs} == {(2, 0.5)}


def test_a_recipe_name_keeps_the_meaning_that_it_had_in_this_sweep(tmp_path):
    path, recipes = training_file(tmp_path), {}
    jobs_of(path, recipes)
    assert recipes == {"fast": RECIPES["fast"].name}
    assert jobs_of(path, {"fast": "paper"})[0].settings["recipe"]["adam_lr"] == 1e-4


def test_models_are_names_or_patterns_beside_the_file(tmp_path):
    folder = tmp_path / "odd [name]"
    for name in "ab":
        tiny_model().save(folder / f"{name}.safetensors")
    (folder / "s.toml").write_text(
        '[[probe]]\nprobes = ["evaluate"]\nmodels = ["*.safetensors", "digits-padded"]\nseeds = [1]'
    )
    names = [job.labels["model"] for job in jobs_of(folder / "s.toml")]
    assert names == ["a", "b", "digits-padded-seed1"]


def test_a_probe_job_depends_on_its_code_and_its_puzzles(tmp_path):
    def settings(code, grid):
        (tmp_path / "grids.txt").write_text(grid)
        return jobs_of(probe_file(tmp_path, code, 'puzzles = "grids.txt"'))[0].settings

    code = "def measure(model, puzzles): return {}"
    first = settings(code, str(GRID))
    assert first == settings(code, str(GRID).replace(".", "0"))
    assert first != settings(code + " or 1", str(GRID))
    assert first != settings(code, "." + str(GRID)[1:])


TRAIN = '[[train]]\nconditions = "digits-padded"\n'
PROBE = '[[probe]]\nmodels = "digits-padded"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "nothing to run"),
        ("[[train]\n", "not TOML.*line 1"),
        ("[[trian]]", "Did you mean 'train'"),
        ("train = 3", "must be a table"),
        ("[[train]]\nseeds = [0]", "conditions is missing"),
        (TRAIN + "seed = 1", r"\[\[train\]\] 1: .*Did you mean 'seeds'"),
        (TRAIN + "seeds = []", "seeds is empty"),
        (TRAIN + 'seeds = ["0"]', "seed must be a whole number"),
        (TRAIN + 'recipe = "fats"', "Did you mean 'fast'"),
        (TRAIN + "set = {dmodel = 8}", "Did you mean 'd_model'"),
        (TRAIN + "set = {d_model = 7}", "d_model must be even"),
        (TRAIN + "set = {adam_betas = 0.9}", "adam_betas"),
        (TRAIN + 'set = {shared_grids = "no"}', "shared_grids"),
        (TRAIN + 'set = {positions = "rope"}', "position scheme"),
        (TRAIN + "set = {clip = nan}", "no dates, inf or nan"),
        (TRAIN + "set = {clip = 1}\nvary = {clip = [2]}", "both set and vary"),
        (TRAIN + "gpus = 2", "gpus"),
        (TRAIN + 'strict_scores = "no"', "leave out strict_scores"),
        (TRAIN + TRAIN + "steps = 3", "two different jobs"),
        (TRAIN + f"vary = {{clip = {list(range(101))}, warmup = {list(range(101))}}}", "at most"),
        ('[[train]]\nconditions = "digits-paded"', "Did you mean 'digits-padded'"),
        (PROBE + 'probes = "evalute"', "Did you mean 'evaluate'"),
        (PROBE + 'probes = "evaluate"\nset = {m = 1}', "unknown option of evaluate"),
        (PROBE + 'probes = "evaluate"\nseeds = [77]', "not 77"),
        (PROBE + 'probes = "no.py:f"', "no file at"),
        ('[[probe]]\nprobes = "evaluate"\nmodels = "runs/*"', "no model at"),
    ],
)
def test_a_faulty_file_is_refused_before_anything_is_made(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        sweep(tmp_path / "s.toml")
    assert [path.name for path in tmp_path.iterdir()] == ["s.toml"]


def test_jobs_share_out_the_gpus(tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr("sudoku_interp.sweeps.local.Process", lambda *args: given.append(args[2:]))
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8), raising=False)
    machine = Local(["4", "7"])
    shares = {"a": None, "b": 0.5, "c": 0.5, "d": 0.5, "e": 0}
    jobs = {name: Job(name, "train", {}, {}, gpus=share) for name, share in shares.items()}
    for job in jobs.values():
        if machine.has_room(job):
            machine.start(job, JobFiles(tmp_path, job.name))
    on = [
        (share, {"CUDA_VISIBLE_DEVICES": gpu}) for share, gpu in ((1, "4"), (0.5, "7"), (0.5, "7"))
    ]
    assert given == [*on, (0, {})]
    machine.release(jobs["b"])
    assert machine.has_room(jobs["d"])
    assert not machine.has_room(Job("whole", "train", {}, {}))


@pytest.mark.parametrize(("name", "recipe"), [("study", RECIPES["fast"].name), ("paper", "paper")])
def test_the_study_files_hold_every_run(name, recipe):
    from sudoku_interp import CONDITIONS

    jobs = jobs_of(ROOT / "probes" / "reproduction" / f"{name}.toml")
    runs = {(job.labels["condition"], job.labels["seed"]) for job in jobs}
    assert {job.labels["recipe"] for job in jobs} == {recipe}
    conditions = list(CONDITIONS)[:15]
    assert runs >= {(condition, 0) for condition in conditions}
    assert runs >= {(condition, seed) for condition in conditions[-4:] for seed in range(5)}


def test_too_many_probes_are_refused_before_any_model_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "read_checkpoint", None)
    path = tmp_path / "many.toml"
    many = f"vary = {{ n = {list(range(1, 501))} }}"
    path.write_text(f'[[probe]]\nprobes = "evaluate"\nmodels = "digits-*"\n{many}')
    with pytest.raises(InputError, match="at most 10,000 jobs"):
        plan.SweepFile.read(path).jobs({})


def test_alibi_scale_means_the_same_in_a_sweep_and_in_python(tmp_path):
    path = tmp_path / "scaled.toml"
    path.write_text('[[train]]\nconditions = "digits-alibi"\nset = { alibi_scale = 2.0 }')
    (job,) = plan.SweepFile.read(path).jobs({})
    condition = replace(CONDITIONS["digits-alibi"], alibi_scale=2.0)
    in_python = Settings(condition, RECIPES["fast"], 0, "float32")
    in_a_sweep = Settings.from_dict(job.settings | {"precision": "float32"})
    assert in_python.config().alibi_scale == in_a_sweep.config().alibi_scale == 2
