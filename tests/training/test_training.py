import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, tiny_recipe
from filelock import FileLock
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp import InputError
from sudoku_interp.sudoku.sampling import in_pool
from sudoku_interp.tasks.vocabulary import NUMERAL
from sudoku_interp.training import run
from sudoku_interp.training.data import training_sets
from sudoku_interp.training.loss import task_losses
from sudoku_interp.training.muon import Muon, orthogonalise
from sudoku_interp.training.settings import Settings
from sudoku_interp.training.trainer import Trainer


def train(out, condition="digits-unpadded", **options):
    return si.train(
        condition, out, **{"recipe": tiny_recipe(), "progress": False, "device": "cpu", **options}
    )


def make_trainer(condition, recipe):
    return Trainer(Settings(si.CONDITIONS[condition], recipe, 0, "float32"), torch.device("cpu"))


def log_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("base", ["fast-2", "paper"])
@pytest.mark.parametrize("name", si.CONDITIONS)
def test_every_condition_trains_under_both_recipes(tmp_path, name, base):
    model = train(tmp_path, name, recipe=tiny_recipe(base), seed=3, steps=4)
    record, condition = model.provenance, si.CONDITIONS[name]
    assert (record.condition, record.seed, record.updates) == (condition, 3, 4)
    assert record.precision == json.loads((tmp_path / "run.json").read_text())["precision"]
    is_whole = condition.positions == "alibi" and base == "paper"
    assert model.cfg.positions == ("alibi-whole" if is_whole else condition.positions)
    assert ("held_out" in record.scores) != name.startswith("all")
    assert len(log_of(tmp_path)[-1]["loss"]) == (3 if condition.has_subtasks else 1)


@pytest.mark.parametrize("name", si.RECIPES)
@pytest.mark.parametrize("width", [12, 64, 128])
def test_a_changed_width_suits_every_recipe(name, width):
    recipe = replace(si.RECIPES[name], d_model=width)
    config = Settings(si.CONDITIONS["all-direct"], recipe, 0, "float32").config()
    assert 0 <= config.n_heads * config.d_head - width < config.n_heads


def test_the_frozen_recipe_is_the_one_that_was_piloted():
    """The pilots had no curriculum, and a lower cap that none of them reached."""
    path = ROOT / "probes/reproduction/results/pilots/records/h-digits-unpadded-seed100.json"
    trial = Settings.from_dict(json.loads(path.read_text())["settings"])
    frozen = si.RECIPES["fast-3"]
    unpiloted = ("name", "max_updates", "curriculum_share", "curriculum_accuracy")
    piloted = replace(trial.recipe, **{name: getattr(frozen, name) for name in unpiloted})
    assert replace(piloted, question_supplied=trial.config().question_supplied) == frozen


def test_each_shipped_model_had_its_recipe_as_it_now_stands():
    for shipped in si.shipped_models():
        assert si.Recipe(**shipped.provenance.recipe) == si.RECIPES[shipped.recipe]


def test_shifted_naked_singles_move_as_one_and_no_other_task_does():
    batches = make_trainer("digits-shifted", tiny_recipe(batch_size=20)).batches()
    shifts = {task: b.ids - torch.arange(b.ids.shape[1]) for task, b in batches.items()}
    moved = shifts.pop("naked_single")
    assert not any(shift.any() for shift in (moved[:, 0], *shifts.values()))
    assert (moved[:, 1:] == moved[:, 1:2]).all()
    assert 5 < len(moved.unique()) <= 11


@pytest.mark.parametrize(
    ("layout", "digit", "readout"),
    [("unpadded", 2, 7), ("padded", 10, 15), ("digit-aligned", 10, 17), ("spaced", 7, 14)],
)
def test_where_each_layout_puts_the_digit_and_the_lines(layout, digit, readout):
    problem = si.naked_singles(1, layout=layout)[0]
    assert problem.layout == layout
    assert [problem.roles.index(r) for r in ("candidate", "line1.readout")] == [digit, readout]


def test_own_digits_replace_the_candidate_s_embedding_alone(tmp_path):
    model, problems = train(tmp_path, "digits-own-tokens"), si.hidden_singles(8)
    tokens = model.to_tokens(problems)
    embedded = model.run_with_cache(tokens)[1]["hook_embed"][:, 36:]
    expected = model.W_E[tokens[:, 36:]]
    expected[:, 10] = model.embed.W_candidate[tokens[:, 46] - NUMERAL - 1]
    assert_close(embedded, expected)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fast-2", "fast-3", "paper"])
def test_the_real_recipes_lower_the_loss(recipe):
    trainer = make_trainer("digits-unpadded", si.RECIPES[recipe])
    for _ in range(3):
        trainer.update()
    assert all(losses[-1] < losses[0] for losses in trainer._losses.values())


@pytest.mark.parametrize("base", ["fast-1", "paper"])
def test_the_loss_covers_the_right_tokens(base):
    trainer = make_trainer("digits-unpadded", tiny_recipe(base, dropout=0.0))
    answers = {"hidden_single": [16, 21, 26, 31, 36, 38], "naked_single": [8, 13, 18, 23, 28]}
    scored = {"hidden_single": list(range(11, 40)), "naked_single": [8, 13, 18, 23, 28, 29]}
    if base == "paper":
        scored = {"hidden_single": list(range(10, 40)), "naked_single": list(range(8, 30))}
    batches = trainer.batches()
    losses = dict(zip(batches, task_losses(trainer.model, list(batches.values())), strict=True))
    for task, at in scored.items():
        grid, text = trainer.data[task].batch(0)
        logits = trainer.model(torch.cat([grid, text], dim=1))[:, [35 + i for i in at]]
        weights = torch.tensor(
            [4.0 if i in answers[task] and base == "fast-1" else 1.0 for i in at]
        )
        each = F.cross_entropy(logits.mT, text[:, at], reduction="none").mean(dim=0)
        assert_close(losses[task], (each * weights).sum() / weights.sum())


def test_a_curriculum_starts_with_the_subtasks():
    trainer = make_trainer("rows-curriculum", tiny_recipe(updates=7, max_updates=7))
    seen = []
    for _ in range(4):
        seen.append("hidden_single" in trainer.batches())
        trainer.update()
    assert seen == [False, False, True, True]


@pytest.mark.parametrize(("needed", "updates"), [(0.0, 8), (0.9, 18)])
def test_the_decay_waits_for_accuracy_up_to_the_cap(tmp_path, needed, updates):
    recipe = tiny_recipe(decay_accuracy=needed, max_updates=18)
    assert train(tmp_path, recipe=recipe).provenance.updates == updates


def test_a_run_that_ends_short_decays_again_up_to_the_cap():
    recipe = tiny_recipe(decay_accuracy=0, decay_share=0.5, goal_accuracy=0.99, max_updates=19)
    trainer, rates = make_trainer("rows-hs-only", replace(recipe, warmup=0)), []
    while trainer.done < trainer.total:
        rates.append(trainer.rate())
        trainer.update()
        if trainer.validation_due:
            trainer.validate()
    assert rates == [1] * 4 + [1, 0.75, 0.5, 0.25] * 3


def test_held_out_accuracy_does_not_lengthen_a_run(tmp_path, monkeypatch):
    def right_unless_held_out(model, problems):
        is_held_out = problems.format.task == "hidden_single" and problems.digits[0] in (4, 5)
        return (np.full(len(problems), not is_held_out),) * 2

    monkeypatch.setattr("sudoku_interp.training.trainer.mark_model", right_unless_held_out)
    monkeypatch.setattr(
        "sudoku_interp.training.trainer.whole_sequence_accuracy",
        lambda model, problems: right_unless_held_out(model, problems)[1].mean(),
    )
    recipe = tiny_recipe(goal_accuracy=1, curriculum_accuracy=1, max_updates=30)
    assert train(tmp_path, "digits-curriculum", recipe=recipe).provenance.updates == 8


def test_a_curriculum_waits_for_its_subtasks_up_to_half_the_cap(tmp_path):
    recipe = tiny_recipe(curriculum_accuracy=0.9, decay_accuracy=0, max_updates=20)
    assert train(tmp_path, "rows-curriculum", recipe=recipe).provenance.updates == 16
    assert min(e["update"] for e in log_of(tmp_path) if "hidden_single" in e["loss"]) == 12
    assert max(e["update"] for e in log_of(tmp_path) if "hidden_single" not in e["loss"]) == 10


def test_the_embeddings_rate_and_weight_decay_touch_only_their_weights():
    def after_one_update(**changes):
        trainer = make_trainer("digits-padded", tiny_recipe(**changes))
        trainer.update()
        return trainer.model.state_dict()

    plain = after_one_update()
    for changes, touched in (
        ({"embedding_rate": 0.5}, lambda name: name.startswith("embed.")),
        ({"weight_decay": 1.0}, lambda name: name.startswith("blocks") and ".W_" in name),
    ):
        other = after_one_update(**changes)
        assert {n for n in plain if not plain[n].equal(other[n])} == set(filter(touched, plain))


@pytest.mark.parametrize("shared", [True, False])
def test_clumped_training_grids_are_uneven_and_keep_to_their_pool_and_split(shared):
    def sets(clumping):
        sizes = {"hidden_singles": 600, "subtask_problems": 600}
        recipe = tiny_recipe(**sizes, clumping=clumping, shared_grids=shared)
        return training_sets(si.CONDITIONS["digits-unpadded"], recipe, 0)

    def unevenness(problems):
        return (problems.grids > 0).reshape(-1, 6, 6).sum(axis=2).var(axis=1).mean()

    even, clumped = sets(0), sets(4)
    for task, problems in clumped.items():
        assert in_pool(problems.grids, "train").all()
        assert set((problems.grids > 0).sum(axis=1)) == set(range(8, 21))
        assert unevenness(problems) > 1.3 * unevenness(even[task])
        assert si.Grid(problems.grids[0]).values == tuple(problems.grids[0])
    assert set(clumped["hidden_single"].digits) == {1, 2, 3, 6}
    assert clumped["hidden_single"].answers.mean() == 0.5


def test_the_schedule():
    trainer, rates = make_trainer("all-direct", tiny_recipe(updates=2200, max_updates=2200)), []
    for trainer.done in (0, 49, 1540, 1870, 2199):
        rates.append(trainer.rate())
    assert rates == pytest.approx([1 / 50, 1, 1, 0.5, 1 / 660])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("base", "condition"), [("fast-2", "digits-srl"), ("paper", "rows-curriculum")]
)
def test_resume_is_bit_exact(tmp_path, monkeypatch, base, condition, precision):
    recipe = tiny_recipe(base, max_updates=12)
    train(tmp_path / "whole", condition, recipe=recipe, precision=precision)
    update = Trainer.update
    monkeypatch.setattr(run, "_SAVE_SECONDS", 0)
    for stop in (0, 3, 6):

        def interrupted(self, stop=stop):
            update(self)
            if self.done > stop:
                raise KeyboardInterrupt

        monkeypatch.setattr(Trainer, "update", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "parts", condition, recipe=recipe, precision=precision)
    monkeypatch.setattr(Trainer, "update", update)
    train(tmp_path / "parts", condition, recipe=recipe)
    for name in ("model.safetensors", "metrics.jsonl"):
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_snapshots_and_training_on(tmp_path):
    state = torch.get_rng_state()
    train(tmp_path, steps=5, snapshot_every=2)
    assert torch.equal(torch.get_rng_state(), state)
    first, stamp = (
        (tmp_path / "model.safetensors").read_bytes(),
        (tmp_path / "model.safetensors").stat(),
    )
    train(tmp_path, steps=5)
    assert (tmp_path / "model.safetensors").stat().st_mtime_ns == stamp.st_mtime_ns
    assert train(tmp_path, steps=9).provenance.updates == 9
    snapshots = sorted((tmp_path / "snapshots").iterdir())
    assert [
        si.HookedSudokuTransformer.from_pretrained(p).provenance.updates for p in snapshots
    ] == [2, 4, 5]
    assert snapshots[-1].read_bytes() == first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "seed is 0, not 1"),
        ({"condition": "digits-padded"}, "condition is digits-unpadded, not digits-padded"),
        ({"recipe": tiny_recipe(adam_lr=1.0)}, "adam_lr is 0.003, not 1.0"),
        ({"recipe": "paper"}, "recipe is tiny, not paper"),
        ({"steps": 2}, "steps is 4, not 2"),
        ({"condition": "digits-unpaded"}, "Did you mean 'digits-unpadded'"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_a_run_refuses_other_settings(tmp_path, options, message):
    train(tmp_path, steps=4)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=message):
        train(tmp_path, **{"steps": 4, **options})
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_run_keeps_out_of_other_folders_and_writers(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="another process"):
        train(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"notes\.txt"):
        train(tmp_path)


def test_held_out_digits_are_a_setting(tmp_path):
    condition = replace(si.CONDITIONS["digits-padded"], split=si.Split("digits", (6,)))
    record = train(tmp_path, condition, steps=1).provenance
    assert record.condition == condition
    assert [key for key in record.scores if key.startswith("held_out/digit")] == [
        "held_out/digit 6"
    ]


def test_muon_treats_all_heads_as_one_matrix():
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalise(torch.randn(3, 24, 8)))
    assert 0.6 < values.min() <= values.max() < 1.25
    heads, flat = torch.zeros(2, 8, 4), torch.zeros(8, 8)
    heads.grad = torch.randn(2, 8, 4)
    flat.grad = torch.cat(list(heads.grad), dim=1)
    Muon([("attn.W_Q", heads), ("mlp.W_in", flat)], lr=0.1, momentum=0.9).step()
    assert_close(torch.cat(list(heads), dim=1), flat)
    assert_close(flat, -0.1 * orthogonalise(flat.grad[None])[0], atol=1e-5, rtol=0)
    assert np.isfinite(orthogonalise(torch.zeros(1, 4, 4)).numpy()).all()


def test_a_run_that_a_time_limit_stops_ends_as_an_unbroken_one_does(tmp_path, monkeypatch):
    options = {"recipe": tiny_recipe("fast-3"), "progress": False, "device": "cpu"}
    whole = si.train("digits-unpadded", tmp_path / "whole", **options)
    done, update = [], Trainer.update
    monkeypatch.setattr(Trainer, "update", lambda self: done.append(update(self)))
    monkeypatch.setattr(run, "time", SimpleNamespace(monotonic=lambda: 60 * len(done)))
    stopped = si.train("digits-unpadded", tmp_path / "run", minutes=3, **options).provenance
    assert (stopped.updates, stopped.scores) == (3, {})
    resumed = si.train("digits-unpadded", tmp_path / "run", **options)
    assert resumed.provenance == whole.provenance
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    with pytest.raises(si.InputError, match="minutes"):
        si.train("digits-unpadded", tmp_path / "run", minutes=-1, **options)
