"""SUDOKU_TEST_DEVICE=cpu runs these without a GPU, to check the tests themselves."""

import os
import warnings

import numpy as np
import pytest
import torch
from conftest import tiny_recipe
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp.engine.runner import Run
from sudoku_interp.training.folder import RunFolder
from sudoku_interp.training.loss import backpropagate
from sudoku_interp.training.settings import Settings
from sudoku_interp.training.trainer import Trainer

DEVICE = torch.device(os.environ.get("SUDOKU_TEST_DEVICE", "cuda"))
pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(
        "SUDOKU_TEST_DEVICE" not in os.environ and not torch.cuda.is_available(),
        reason="needs a CUDA device",
    ),
]
TWINS = si.make_twins(4)
PAIRS = si.Pairs(TWINS.blocked.rotate(1), TWINS.free)


@pytest.fixture(scope="module")
def on_gpu():
    return si.HookedSudokuTransformer.from_pretrained("digits-unpadded", recipe="fast-1")


def test_cuda_is_the_default_and_writes_what_the_cpu_does(trained, on_gpu):
    assert on_gpu.device.type == DEVICE.type
    assert on_gpu.solve(TWINS.free[0]).text == trained.solve(TWINS.free[0]).text
    scores = [si.evaluate(m, n=100).scores["within"]["whole_sequence"] for m in (trained, on_gpu)]
    assert scores[0] == pytest.approx(scores[1], abs=0.011)


@pytest.mark.parametrize(
    "probe",
    [
        lambda model: si.patch_naked_into_hidden(model, TWINS).effect,
        lambda model: si.patch_paths(model, PAIRS).effect,
        lambda model: si.attribute_paths(model, PAIRS).effect,
        lambda model: si.digit_rotation(model, TWINS.blocked).ablated_margin,
        lambda model: si.force_attention(model, TWINS.with_digit(5), "candidate").effect,
        lambda model: si.split_attention(model, TWINS).attention,
        lambda model: si.match_digits(model, TWINS).preference,
        lambda model: si.cross_contexts(model, TWINS, [1]).to_frame()["twin_difference"],
        lambda model: si.trace_circuit(model, TWINS, si.make_twins(4, seed=1), steps=2).whole,
    ],
)
def test_probes_agree_with_the_cpu(trained, on_gpu, probe):
    assert_allclose(probe(on_gpu), probe(trained), atol=1e-2)


def test_a_repair_stays_on_the_device():
    model = si.HookedSudokuTransformer.from_pretrained("digits-unpadded", seed=3, recipe="fast-2")
    repaired = si.repair(model, n=128)
    assert repaired.device.type == DEVICE.type
    assert si.evaluate(repaired, n=200).scores["held_out"]["whole_sequence"] > 0.7


@pytest.mark.skipif(DEVICE.type != "cuda", reason="only a GPU can be waited for")
@torch.no_grad()
def test_a_sweep_never_synchronises(on_gpu):
    sites = si.make_sites(on_gpu, ["blocker", *PAIRS.shared_roles])
    run = Run(on_gpu, PAIRS, {site.hook for site in sites})
    edits = run.patches(sites)[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = list(run.rerun([[edits[site]] for site in sites]))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(map(len, logits)) == len(sites)


def losses_of(trainer, updates):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "training goes on uncompiled")
        for _ in range(updates):
            trainer.update()
    return np.concatenate([torch.stack(each)[-updates:].cpu() for each in trainer._losses.values()])


def test_compiled_updates_follow_plain_ones():
    recipe = tiny_recipe("fast-2", d_model=32, n_layers=2)
    settings = Settings(si.CONDITIONS["digits-srl"], recipe, 0, "float32")
    plain, compiled = (losses_of(Trainer(settings, DEVICE, each), 6) for each in (False, True))
    assert_allclose(compiled, plain, atol=0.02)


@pytest.mark.parametrize("condition", ["digits-srl", "digits-alibi", "rows-curriculum"])
def test_captured_updates_follow_plain_ones(condition):
    """A curriculum's batches change after two updates, so its graph is captured twice."""
    recipe = tiny_recipe("paper", d_model=32, n_layers=2, adam_lr=0.003)
    settings = Settings(si.CONDITIONS[condition], recipe, 0, "float32")
    captured, plain = Trainer(settings, DEVICE), Trainer(settings, DEVICE)
    plain._backpropagate = backpropagate
    assert_allclose(losses_of(captured, 6), losses_of(plain, 6), atol=1e-3)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_captured_graph_draws_its_dropout_from_the_update_s_number(compiled):
    """The weights and the batch stay the same, so only dropout can move the loss."""
    recipe = tiny_recipe("paper", d_model=32, n_layers=1, adam_lr=0.0, dropout=0.5)
    settings = Settings(si.CONDITIONS["all-stepwise"], recipe, 0, "bfloat16")
    trainer = Trainer(settings, DEVICE, compiled)
    batches = trainer.batches()
    trainer.batches = lambda: batches
    replayed = losses_of(trainer, 8)[4:]
    trainer.done = 4
    assert len(set(replayed)) == 4
    assert_allclose(losses_of(trainer, 4), replayed, rtol=1e-6)


def test_a_run_moves_between_devices(tmp_path):
    options = {"recipe": tiny_recipe("paper", d_model=32), "progress": False}
    first = si.train("digits-unpadded", tmp_path, steps=4, **options)
    assert first.device.type == DEVICE.type
    si.train("digits-unpadded", tmp_path, steps=6, device="cpu", **options)
    later = si.train("digits-unpadded", tmp_path, steps=8, **options)
    assert [stint["updates"] for stint in RunFolder(tmp_path).stints()] == [4, 2, 2]
    assert later.W_U.isfinite().all()
