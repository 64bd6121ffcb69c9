"""A run keeps its own files, whatever else is in its folder or its caller's state."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import ROOT, tiny_recipe
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp import InputError

load = si.HookedSudokuTransformer.from_pretrained
TWINS = si.make_twins(3)
PROBLEMS = TWINS.blocked


def train(out, condition="digits-unpadded", **options):
    options = {"recipe": tiny_recipe(), "steps": 2, "progress": False, "device": "cpu", **options}
    return si.train(condition, out, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("steps", [2, 4])
@pytest.mark.parametrize("name", ["model", "state", "edited"])
def test_a_run_refuses_another_s_files_and_keeps_them(tmp_path, name, steps):
    own, _ = train(tmp_path / "a"), train(tmp_path / "b", seed=1)
    if name == "edited":
        own.W_U.data *= 2
        own.save(tmp_path / "a/model.safetensors", overwrite=True)
    else:
        shutil.copy(tmp_path / f"b/{name}.safetensors", tmp_path / "a")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"not this run's own model|belongs to another run"):
        train(tmp_path / "a", steps=steps)
    assert contents(tmp_path) == before


def test_a_version_1_state_from_another_run_is_refused(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/version-3/run", tmp_path / "run")
    shutil.copy(ROOT / "tests/stored/version-2/run/state.safetensors", folder)
    with pytest.raises(InputError, match="belongs to another run"):
        si.train("digits-own-tokens", folder, recipe="tiny", steps=6)


def test_what_a_kill_left_half_written_is_removed(model, tmp_path):
    train(tmp_path)
    (left := tmp_path / ".state.safetensors.0123abcd.partial").touch()
    train(tmp_path)
    assert not left.exists()
    (left := tmp_path / ".m.0123abcd.partial").touch()
    os.utime(left, (0, 0))
    model.save(tmp_path / "m")
    assert not left.exists()


@pytest.mark.slow
def test_numpy_s_numbers_work_in_every_setting(tmp_path):
    recipe = tiny_recipe(d_mlp=np.int32(8), adam_lr=np.float32(0.01), shared_grids=np.True_)
    condition = si.Condition("c", si.Split("digits", np.array([4, 5])), naked_lines=np.int64(2))
    for _ in range(2):
        model = train(
            tmp_path / "run", condition, recipe=recipe, seed=np.int64(1), steps=np.int64(2)
        )
    si.HookedSudokuTransformer(si.SudokuConfig(d_model=np.int64(8), dropout=np.float32(0))).save(
        tmp_path / "m"
    )
    si.fine_tune(model, PROBLEMS, steps=np.int64(1), seed=np.int64(1), rate=np.float32(0.01)).save(
        tmp_path / "n"
    )
    si.localise(model, n_twins=np.int64(2), sample_seed=np.int64(1)).save(tmp_path / "report")
    assert load(tmp_path / "n").provenance.seed == 1


def test_training_ignores_the_caller_s_modes_and_shows_any_name_as_typed(tmp_path, capsys):
    condition = replace(si.CONDITIONS["all-direct"], name="lr[/3] a:cat:b")
    plain = train(tmp_path / "a", condition, precision="float32")
    with torch.inference_mode(), torch.autocast("cpu"):
        found = train(tmp_path / "b", condition, precision="float32", progress=True)
    assert_close(found.state_dict(), plain.state_dict())
    train(tmp_path / "b", condition, steps=3, progress=True)
    assert capsys.readouterr().err.count("lr[/3] a:cat:b") == 3
