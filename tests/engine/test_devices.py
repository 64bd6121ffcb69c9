"""Fake tensors refuse operands from another device, so these catch one made on the wrong device.

They hold no values either, so code that runs on them never waits for its device. That device is
"meta": a CPU build of torch cannot index even a fake CUDA tensor.
"""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import ARCHITECTURES, tiny_model, tiny_recipe
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp.circuits.edge_graph import EdgeGraph
from sudoku_interp.circuits.edge_runner import EdgeRun
from sudoku_interp.engine.edits import Edit, position_first
from sudoku_interp.engine.runner import Run
from sudoku_interp.engine.sites import HEAD_KINDS, STREAM_KINDS
from sudoku_interp.model import memory
from sudoku_interp.model.devices import send
from sudoku_interp.model.kv_cache import KeyValueCache
from sudoku_interp.model.positions import SCHEMES
from sudoku_interp.training import loss, run
from sudoku_interp.training.data import TaskData
from sudoku_interp.training.folder import RunFolder
from sudoku_interp.training.settings import Settings
from sudoku_interp.training.trainer import Trainer

META = torch.device("meta")


@contextmanager
def faked(model):
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for name, weight in module._parameters.items():
                module._parameters[name] = torch.empty(weight.shape, device=META)
        yield


def make_trainer(condition, base, compiled=False):
    settings = Settings(si.CONDITIONS[condition], tiny_recipe(base, n_layers=2), 0, "float32")
    return Trainer(settings, torch.device("cpu"), compiled)


@pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)
@torch.no_grad()
def test_tensors_follow_the_model(norm, positions):
    model = tiny_model(norm, positions)
    with faked(model):
        with pytest.raises(RuntimeError, match="device"):
            model.W_E + torch.zeros(model.W_E.shape)
        with pytest.raises(RuntimeError, match="device"):
            model.W_U @ torch.zeros(model.W_E.shape)
        tokens = torch.zeros(2, 76, dtype=torch.long, device=META)
        # Without the texts' length, learned labels would have to read the tokens.
        ids = model.position_ids(tokens, model.drawn_ids(tokens, 40))
        assert model(tokens, ids).is_meta
        assert KeyValueCache(model, tokens[:, :36]).extend(tokens[:, 36:], ids).is_meta


@pytest.mark.parametrize(("norm", "positions"), [("pre", "alibi"), ("post", "srl")])
def test_a_sweep_stays_on_the_device_and_never_waits_for_it(norm, positions):
    model, problems = tiny_model(norm, positions, n_layers=2), si.hidden_singles(3)
    sites = si.make_sites(model, "all", STREAM_KINDS + HEAD_KINDS)
    where = np.zeros((3, 57), dtype=bool)
    where[[0, 2], [40, 51]] = True
    with faked(model):
        baseline = Run(model, si.Pairs(problems, problems, [1, 2, 1]), [s.hook for s in sites])
        values = {s.hook: position_first(s.kind, baseline.cache[s.hook]) for s in sites}
        logits = torch.cat(list(baseline.rerun([[Edit(s, where, values[s.hook])] for s in sites])))
        assert logits.is_meta
        assert logits.shape[:3] == (len(sites), 3, 1)


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_edge_circuits_stay_on_the_device(norm):
    model, twins = tiny_model(norm, "alibi", n_layers=2), si.make_twins(2)
    pairs = si.Pairs(twins.free, twins.as_naked_singles().blocked)
    graph = EdgeGraph(2, 2, tuple(pairs.separate_roles))
    with faked(model):
        run = EdgeRun(Run(model, pairs), graph)
        assert run.logits(graph.mask(np.arange(0, len(graph.ends), 2))).is_meta
        assert run.attribution(lambda x: x[..., 0], torch.ones(1, 2, device=META)).is_meta


@pytest.mark.parametrize(
    ("condition", "base"), [("digits-srl", "paper"), ("digits-alibi", "fast-2")]
)
def test_a_training_loss_stays_on_the_device(condition, base):
    trainer, problems = make_trainer(condition, base), si.hidden_singles(8)
    with faked(trainer.model):
        data = TaskData(problems, trainer.settings, META)
        trainer.data = dict.fromkeys(trainer.data, data)
        losses = loss.task_losses(trainer.model, list(trainer.batches().values()))
        assert losses.is_meta
        assert losses.shape == (3,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "readings"), [("paper", False), ("fast-2", False), ("fast-2", True)]
)
@pytest.mark.parametrize("positions", SCHEMES)
def test_the_loss_with_dropout_is_one_graph_that_serves_every_update(
    monkeypatch, positions, base, readings
):
    graphs = []
    torch.compiler.reset()
    changes = dict.fromkeys(["own_digits", "question_supplied", "grid_sees_prompt"], readings)
    condition = replace(si.CONDITIONS["digits-unpadded"], positions=positions, **changes)
    settings = Settings(condition, tiny_recipe(base, n_layers=2, dropout=0.1), 0, "bfloat16")
    compiled_with(monkeypatch, lambda graph, inputs: graphs.append(graph) or graph)
    trainer = Trainer(settings, torch.device("cpu"), compiled=True)
    for _ in range(3):
        trainer.update()
        trainer.validate()
    assert trainer.stints()[-1]["compiled"]
    (graph,) = graphs
    assert "dropout" in graph.code


def compiled_with(monkeypatch, backend):
    compile = partial(torch.compile, fullgraph=True, dynamic=False, backend=backend)
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function))


@pytest.mark.slow
def test_the_traced_loss_trains_as_the_eager_one_does(monkeypatch):
    torch.compiler.reset()
    compiled_with(monkeypatch, "aot_eager")
    plain, traced = (make_trainer("digits-srl", "fast-2", compiled) for compiled in (False, True))
    for trainer in (plain, traced):
        trainer.update()
    assert traced.stints()[-1]["compiled"]
    assert_close(*([w.grad for w in t.model.parameters()] for t in (traced, plain)))


@pytest.mark.parametrize("fails_in", ["forward", "backward"])
def test_training_goes_on_where_compiling_fails(monkeypatch, fails_in):
    def fail(*args):
        raise RuntimeError("no compiler")

    def broken(model, batches):
        if fails_in == "forward":
            fail()
        # The last layer's gradients arrive before the failure, and must not be counted twice.
        with model.hook_grid_embed.register_forward_hook(
            lambda m, i, x: x.register_hook(fail) and None
        ):
            return loss.task_losses(model, batches)

    monkeypatch.setattr(torch, "compile", lambda function, **options: broken)
    plain, trainer = (
        make_trainer("all-direct", "fast-2"),
        make_trainer("all-direct", "fast-2", True),
    )
    with pytest.warns(UserWarning, match="uncompiled.*no compiler"):
        trainer.update()
    plain.update()
    assert_close(trainer.model.state_dict(), plain.model.state_dict())
    assert not trainer.stints()[-1]["compiled"]


@pytest.mark.parametrize(("device", "waits"), [("cuda", False), ("mps", True), ("cpu", True)])
def test_only_cuda_gets_a_copy_that_does_not_block(monkeypatch, device, waits):
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device, non_blocking: non_blocking)
    assert send(np.zeros(2), torch.device(device)) is not waits


def test_batches_on_a_gpu_follow_its_memory_and_the_worker_s_share(monkeypatch):
    config = Settings(si.CONDITIONS["digits-unpadded"], si.RECIPES["fast-2"], 0, "float32").config()
    model = SimpleNamespace(cfg=config, device=torch.device("cuda"))

    def sizes(gigabytes):
        card = SimpleNamespace(total_memory=gigabytes * 1e9)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        return memory.pair_batches(model, 10**5)[0].stop, memory.reply_batches(model, 10**5, 256)[
            0
        ].stop

    pairs, replies = sizes(80)
    assert pairs > 4 * memory.CPU_CHUNK
    assert replies > 10 * pairs
    with memory.gpu_share(0.1):
        assert sizes(80) == (pairs // 10, replies // 10)
    assert sizes(8) == (pairs // 10, replies // 10)
    with si.memory_budget(2):
        assert sizes(80) == sizes(8)


@pytest.mark.parametrize(
    ("recipe", "steps", "compiles"),
    [("fast-2", None, False), ("paper", None, True), ("paper", 100, False)],
)
def test_only_a_long_run_on_a_gpu_compiles_by_default(tmp_path, recipe, steps, compiles):
    settings = Settings(si.CONDITIONS["all-direct"], si.RECIPES[recipe], 0, "bfloat16", steps)
    assert run._compiles(settings, torch.device("cuda"), RunFolder(tmp_path)) == compiles
    assert not run._compiles(settings, torch.device("cpu"), RunFolder(tmp_path))


def test_a_resumed_run_stays_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    options = {"recipe": tiny_recipe(), "device": "cpu", "progress": False}
    for steps, compiled in ((2, True), (3, None), (5, False), (6, None)):
        si.train("all-direct", tmp_path, steps=steps, compiled=compiled, **options)
    found = [(stint["updates"], stint["compiled"]) for stint in RunFolder(tmp_path).stints()]
    assert found == [(2, True), (1, True), (2, False), (1, False)]
