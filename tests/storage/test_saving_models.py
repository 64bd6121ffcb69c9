"""Checkpoints that could not be trusted, and the paths that a save touches."""

import numpy as np
import pytest
import safetensors.torch
import torch

import sudoku_interp as si
from sudoku_interp import InputError
from sudoku_interp.storage.checkpoints import read_checkpoint

load = si.HookedSudokuTransformer.from_pretrained
TWINS = si.make_twins(3)
PROBLEMS = TWINS.blocked


def test_weights_that_are_not_finite_are_refused_everywhere(model, tmp_path):
    model.declare_training("digits-unpadded")
    with pytest.raises(InputError, match="diverged"):
        si.fine_tune(model, PROBLEMS, steps=3, rate=1e30)
    model.save(tmp_path / "m")
    checkpoint = read_checkpoint(tmp_path / "m")
    checkpoint.weights["blocks.1.mlp.b_in"][0] = np.nan
    checkpoint.write(tmp_path / "m")
    model.blocks[1].mlp.b_in.data[0] = np.nan
    for call in (
        lambda: load(tmp_path / "m"),
        lambda: model.save(tmp_path / "n"),
        lambda: si.evaluate(model, n=2),
        lambda: si.localise(model),
    ):
        with pytest.raises(InputError, match=r"blocks\.1\.mlp\.b_in"):
            call()


def test_scores_are_dropped_only_when_the_weights_change(tmp_path):
    model = load("digits-unpadded", recipe="fast-2", device="cpu")
    model.double().save(tmp_path / "same")
    model.W_U.data[0, 0] += 1
    model.save(tmp_path / "edited")
    same, edited = (load(tmp_path / name).provenance for name in ("same", "edited"))
    assert same == model.provenance
    assert (edited.scores, edited.edits) == ({}, ["changed by hand"])


def test_a_model_that_could_not_be_loaded_is_not_saved(model, tmp_path):
    model.blocks[0].mlp.b_in = torch.nn.Parameter(torch.zeros(5))
    with pytest.raises(InputError, match=r"b_in has shape \[5\], where its config gives \[24\]"):
        model.save(tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_a_tilde_is_the_home_folder(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    model.save("~/m.safetensors")
    si.logit_lens(load("~/m.safetensors"), TWINS).save("~/r")
    si.explore(model, PROBLEMS[0]).save_html("~/e.html")
    assert len(si.LensResult.load("~/r").labels) == 7
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    with pytest.raises(InputError, match="exists already"):
        model.save("~/m.safetensors")


def test_a_bfloat16_checkpoint_is_refused(model, tmp_path):
    model.save(tmp_path / "m")
    with safetensors.safe_open(tmp_path / "m", "pt") as file:
        safetensors.torch.save_file(model.bfloat16().state_dict(), tmp_path / "n", file.metadata())
    with pytest.raises(InputError, match="holds bfloat16"):
        load(tmp_path / "n")
