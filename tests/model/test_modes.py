"""No result depends on another thread, on torch's global settings or on a cached tensor."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import torch
from conftest import tiny_model, tiny_recipe
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp.model.devices import resolve_device
from sudoku_interp.sweeps.local import visible_gpus

PROBLEMS, SITE = si.hidden_singles(2), si.Site("resid_pre", 1, "readout")


def test_two_threads_each_get_their_own_interventions(model):
    meeting = Barrier(2, timeout=20)

    def scaled(factor, wait=lambda: None):
        def change(x):
            # Both threads' hooks are attached, and neither pass has reached the second site.
            wait()
            return factor * x

        later = si.Intervention(si.Site("z", 2, "readout"), lambda x: factor * x)
        return si.run(model, PROBLEMS, [si.Intervention(SITE, change), later])

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(scaled, (0.5, 3), [meeting.wait] * 2))
    assert_allclose(found, [scaled(0.5), scaled(3)], atol=1e-5)
    assert not model.is_hooked()


def test_the_hooks_of_one_call_do_not_reach_another_thread(model):
    tokens, seen = model.to_tokens(PROBLEMS), []

    def zero(x, hook):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(model, tokens).result())
        return 0 * x

    changed = model.run_with_hooks(tokens, fwd_hooks=[("hook_embed", zero)])
    assert seen[0].equal(model(tokens))
    assert not changed.equal(seen[0])


def test_trainings_in_two_threads_equal_those_made_in_turn(tmp_path):
    def weights(seed, name):
        options = {"recipe": tiny_recipe(dropout=0.2), "seed": seed, "progress": False}
        return si.train("all-stepwise", tmp_path / f"{name}{seed}", **options).W_U

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(weights, (0, 1), ["together"] * 2))
    assert all(found.equal(weights(seed, "alone")) for seed, found in enumerate(together))


def settings():
    backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    precisions = [backend.fp32_precision for backend in backends]
    return torch.get_float32_matmul_precision(), precisions, torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    "call", [lambda m: si.run(m, PROBLEMS), lambda m: m.solve(PROBLEMS), si.verify]
)
def test_methods_set_tf32_and_cudnn_aside_and_put_them_back(model, call):
    seen = []
    model.unembed.register_forward_hook(lambda *_: seen.append(settings()))
    torch.set_float32_matmul_precision("high")
    try:
        before = settings()
        call(model)
        assert settings() == before
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen
    assert all(each == ("highest", ["ieee", "ieee"], False) for each in seen)


def test_training_keeps_cudnn_out_of_attention(tmp_path):
    seen = set()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.add(settings()[2])):
        si.train("all-stepwise", tmp_path, recipe=tiny_recipe(), progress=False, steps=1)
    assert seen == {False}


def test_a_gpu_whose_driver_is_too_old_counts_as_none(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert visible_gpus() == []
    assert resolve_device().type == "cpu"
    with pytest.raises(si.InputError, match="driver is too old"):
        resolve_device("cuda")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.W_O.__setitem__((1, 1), 0),
        lambda model: model.W_in[0].zero_(),
        lambda model: model.b_Q.data.add_(1),
        lambda model: model.W_pos[40].mul_(2),
        lambda model: torch.neg(model.W_K, out=model.W_V),
        lambda model: model.OV.A.unbind()[0].zero_(),
    ],
)
def test_an_edit_of_stacked_weights_raises(model, edit, mode):
    with mode(), pytest.raises(si.InputError, match="the edit would be lost"):
        edit(model)


def test_what_is_computed_from_stacked_weights_is_ones_own(model):
    own = model.W_O.detach().clone().zero_()
    assert type(own) is type(model.W_O + 1) is torch.Tensor
    with pytest.raises(ValueError, match="read-only"):
        model.W_O.detach().numpy()[0] = 0
    model.W_O.square().sum().backward()
    assert model.blocks[1].attn.W_O.grad.equal(2 * model.blocks[1].attn.W_O)


def test_problems_edited_in_place_are_labelled_afresh(model):
    problems = si.hidden_singles(6)
    pairs = si.Pairs(problems, problems)
    before = problems.text, pairs.tokens_with("blocker")
    problems.grids[:] = 0
    assert problems.line_answers.all()
    assert not np.array_equal(problems.text, before[0])
    assert before[1].any()
    assert not pairs.tokens_with("blocker").any()
    problems.answers[:] = True
    assert not problems.answers.any()


@pytest.mark.parametrize("positions", ["sinusoidal", "srl"])
def test_the_model_exports(positions):
    model = tiny_model(positions=positions)
    tokens = model.to_tokens(PROBLEMS)
    assert torch.export.export(model, (tokens,)).module()(tokens).allclose(model(tokens), atol=1e-5)


@pytest.mark.parametrize("positions", ["sinusoidal", "srl-learned"])
def test_cached_decoding_knows_that_a_numeral_follows_the_word_digit(positions):
    assert si.verify(tiny_model(positions=positions, own_digits=True)) is None
