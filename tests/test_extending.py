"""The examples of docs/extending.md, saved as a plug-in and used as that page says."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import ROOT, example_plugin, tiny_model, tiny_recipe
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp import InputError
from sudoku_interp.registry import load_plugin
from sudoku_interp.training.data import training_sets

COMMAND = [sys.executable, "-m", "sudoku_interp"]
EXAMPLES = ["my-positions", "my-split", "my-task", "my-mask"]
RELOAD = """
import json, sys
import sudoku_interp as si

def refusal(load, path):
    try:
        load(path)
    except si.InputError as error:
        return str(error)

load, found = si.HookedSudokuTransformer.from_pretrained, {}
found["without"] = {name: refusal(load, name) for name in sys.argv[1:]}
found["without"]["result"] = refusal(si.Result.load, "result")
import mine

for name in sys.argv[1:]:
    si.verify(model := load(f"./{name}", device="cpu"))
    problems = si.task_problems("holds", 4) if "task" in name else si.hidden_singles(4)
    sites = si.make_sites(model, "candidate", "resid_pre")
    found[name] = si.patch(model, si.Pairs(problems.rotate(1), problems), sites).effect.tolist()
found["result"] = si.Result.load("result").effect.tolist()
print(json.dumps(found))
"""


@pytest.fixture
def plugin(tmp_path):
    load_plugin(path := example_plugin(tmp_path))
    return next(m for m in list(sys.modules.values()) if getattr(m, "__file__", "") == str(path))


def train(condition, out, **options):
    options = {"recipe": "small", "steps": 3, "progress": False, "device": "cpu", **options}
    return si.train(condition, out, **options)


@pytest.mark.slow
def test_each_example_trains_reloads_in_a_new_process_and_is_patched(plugin, tmp_path):
    models = {f"run-{name}": train(name, tmp_path / f"run-{name}") for name in EXAMPLES}
    (result := plugin.ablate_neurons(models["run-my-mask"], n=2)).save(tmp_path / "result")
    command = [sys.executable, "-c", RELOAD, *models]
    found = json.loads(subprocess.check_output(command, cwd=tmp_path))
    for name, model in models.items():
        problems = si.task_problems("holds", 4) if "task" in name else si.hidden_singles(4)
        sites = si.make_sites(model, "candidate", "resid_pre")
        effect = si.patch(model, si.Pairs(problems.rotate(1), problems), sites).effect
        np.testing.assert_allclose(found[name], effect, atol=1e-4)
        assert abs(effect).max() > 1e-4
    assert found["result"] == result.effect.tolist()
    missing = [
        error and re.search(r"plug-in registers '(.*?)'", error)[1]
        for error in found["without"].values()
    ]
    assert missing == ["learned", "boxes", "holds", None, "neuron-ablation"]


def test_a_split_keeps_its_problems_out_of_training_and_into_its_checkpoint(plugin, tmp_path):
    condition = si.CONDITIONS["my-split"]
    hidden = training_sets(condition, si.RECIPES["small"], 0)["hidden_single"]
    assert (set(hidden.houses), len(hidden), hidden.answers.mean()) == ({0, 1}, 200, 0.5)
    assert set(si.make_twins(8, condition.split.held_out).blocked.houses) == {2}
    model = train(condition, tmp_path / "run")
    assert model.provenance.condition.split == plugin.Boxes()
    assert si.localise(model, n_twins=2).report["cases"][0]["name"] == "boxes"


def test_a_new_task_is_learned_and_written_in_its_own_words(plugin, tmp_path):
    model = train("my-task", tmp_path / "run", steps=40)
    log = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert log[-1]["loss"]["holds"] < 2.5
    problem = si.task_problems("holds", 50)[7]
    words = problem.text.split()
    assert words[:4] == ["<SOS>", "digit", str(problem.digit), "holds"]
    assert (words[8] == "yes") == (problem.grid[int(words[5]), int(words[7])] == problem.digit)
    assert model.to_str_tokens(problem)[36:] == words
    assert model.solve(problem).text.split()[:8] == words[:8]
    assert si.evaluate(model, n=4).scores["holds"]["n"] == 4
    with pytest.raises(InputError, match=r"lacks the words \['holds'\]"):
        tiny_model().solve(problem)


def test_words_keep_their_meaning_whatever_the_order_of_tasks(plugin, tmp_path):
    @si.register("is_empty")
    class IsEmpty(si.Task):
        question, has_goal = "empty", True

        def line_answers(self, problems):
            return problems.empty

    usual = replace(si.CONDITIONS["digits-unpadded"], own_digits=True)
    first = train(replace(usual, extra_tasks=["is_empty", "holds"]), tmp_path / "a")
    frozen = replace(si.RECIPES["small"], adam_lr=0.0, muon_lr=0.0)
    second = train(
        replace(usual, extra_tasks=["holds", "is_empty"]),
        tmp_path / "b",
        recipe=frozen,
        start=first,
    )
    assert (first.to_single_token("holds"), second.to_single_token("holds")) == (31, 29)
    for task in ("holds", "is_empty"):
        problems = si.task_problems(task, 4)
        np.testing.assert_allclose(si.run(first, problems), si.run(second, problems), atol=1e-5)
        assert [r.text for r in first.solve(problems)] == [r.text for r in second.solve(problems)]


def test_a_run_begins_from_a_model_and_resumes_without_it(tmp_path):
    start, recipe = tiny_model(), tiny_recipe(d_model=16, d_mlp=24, adam_lr=0.0, muon_lr=0.0)
    other = tiny_model("pre").declare_training("digits-padded")
    train("digits-padded", tmp_path, recipe=recipe, start=start.declare_training("digits-padded"))
    model = train("digits-padded", tmp_path, recipe=recipe, steps=5)
    tokens = model.to_tokens(si.hidden_singles(2))
    assert_close(model(tokens), start(tokens), atol=1e-4, rtol=0)
    assert model.provenance.edits[0].startswith("trained on from the weights")
    with pytest.raises(InputError, match="holds a run whose start is"):
        train("digits-padded", tmp_path, recipe=recipe, steps=5, start=other)
    with pytest.raises(InputError, match="d_model is 256, and the recipe's is 16"):
        train("digits-padded", tmp_path / "b", recipe=recipe, start="digits-padded")


def test_a_linear_probe_takes_labels_of_its_own(plugin, trained):
    result = plugin.read_goal_row(trained, n=16)
    assert result.target == "goal_row"
    assert result.accuracy.max() > 0.7 > result.accuracy[0, 0]


def test_rotary_scores_depend_on_distance_alone():
    model = tiny_model(positions="rotary", n_layers=1)
    tokens = model.to_tokens(si.hidden_singles(2))
    near, moved, spread = (
        model.run_with_cache(tokens, position_ids=ids)[1]["attn_scores", 0][..., 36:, 36:]
        for ids in (torch.arange(40), torch.arange(40) + 7, torch.arange(40) * 2)
    )
    assert_close(moved, near, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(spread, near, atol=1e-2)


class Unnamed(si.Split):
    def holds_out(self, problems):
        return problems.houses == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda out: train(si.Condition("c", Unnamed()), out, recipe="fast-2"),
            "Unnamed is not registered",
        ),
        (
            lambda out: type("Mine", (si.Evaluation,), {})({}, "").save(out),
            "Mine is not registered",
        ),
        (lambda out: si.register("alibi")(type("Mine", (si.Positions,), {})), "built-in position"),
        (lambda out: si.register("fast")(si.RECIPES["paper"]), "built-in recipe"),
        (lambda out: si.register("mine")(si.Condition), "an instance of Condition"),
        (lambda out: si.register("mine")(si.Split()), "takes a subclass"),
        (lambda out: si.register(Unnamed), r'write register\("NAME"\)'),
        (lambda out: si.register("mine")(type("Mine", (si.Task,), {})), "must define line_answers"),
        (lambda out: si.Condition("c", si.Split(), extra_tasks=["hold"]), "--plugin FILE"),
        (lambda out: si.hidden_singles(2, si.Scope(where=lambda p: p.digits > 6)), "hardly any"),
    ],
)
def test_what_could_not_be_stored_or_used_is_refused_before_any_work(tmp_path, call, message):
    with pytest.raises(InputError, match=message):
        call(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_page_s_commands_run(tmp_path):
    example_plugin(tmp_path)
    (block,) = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/extending.md").read_text())
    for line in block.replace("500", "1").splitlines():
        done = subprocess.run(
            [*COMMAND, *line.split()[1:]], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        assert "holds" in done.stdout
    done = subprocess.run(
        [*COMMAND, "evaluate", "runs/task"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, "pass --plugin FILE" in done.stderr) == (2, True)


@pytest.mark.slow
def test_a_sweep_s_plug_ins_reach_its_workers(tmp_path):
    path = example_plugin(tmp_path)
    training = f'[[train]]\nconditions = {EXAMPLES}\nrecipe = "small"\nsteps = 2'
    (tmp_path / "a.toml").write_text(f'plugins = ["mine.py"]\n{training}')
    (tmp_path / "b.toml").write_text(
        '[[probe]]\nprobes = "mine.py:ablate_neurons"\nmodels = "a-results/runs/my-task-*"'
    )
    assert len(si.sweep(tmp_path / "a.toml", device="cpu", progress=False).ran) == 4
    assert (
        len(si.sweep(tmp_path / "b.toml", device="cpu", progress=False, plugins=[path]).table) == 16
    )
    path.write_text(path.read_text().replace("houses == 2", "houses == 1"))
    with pytest.raises(InputError, match=r"mine\.py had other content"):
        si.sweep(tmp_path / "a.toml")
