"""Fake tensors refuse operands from another device, so these catch one made on the wrong device.

They hold no values either, so code that runs on them never waits for its device. That device is
"meta": a CPU build of torch cannot index even a fake CUDA tensor.
"""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from conftest import ARCHITECTURES, tiny_model, tiny_recipe
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp.interp.edits import Edit, position_first
from sudoku_interp.interp.engine import Baseline
from sudoku_interp.interp.sites import HEAD_KINDS, STREAM_KINDS
from sudoku_interp.model.prefix import Prefix
from sudoku_interp.training import loss
from sudoku_interp.training.data import TaskData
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
        assert model(tokens).is_meta
        grid, ids = Prefix.of_grid(model, tokens[:, :36]), model.position_ids(tokens)
        assert grid.extend(tokens[:, 36:], ids)[0].is_meta


@pytest.mark.parametrize(("norm", "positions"), [("pre", "alibi"), ("post", "srl")])
def test_a_sweep_stays_on_the_device_and_never_waits_for_it(norm, positions):
    model, tokens = tiny_model(norm, positions, n_layers=2), si.hidden_singles(3).tokens
    sites = si.make_sites(model, "all", STREAM_KINDS + HEAD_KINDS)
    where = np.zeros((3, 57), dtype=bool)
    where[[0, 2], [40, 51]] = True
    with faked(model):
        baseline = Baseline(model, tokens, np.array([[51], [56], [51]]), [s.hook for s in sites])
        values = {s.hook: position_first(s.kind, baseline.cache[s.hook]) for s in sites}
        logits = torch.cat(list(baseline.rerun([[Edit(s, where, values[s.hook])] for s in sites])))
        assert logits.is_meta
        assert logits.shape[:3] == (len(sites), 3, 1)


@pytest.mark.parametrize(("condition", "base"), [("digits-srl", "paper"), ("digits-alibi", "fast")])
def test_a_training_loss_stays_on_the_device(condition, base):
    trainer, problems = make_trainer(condition, base), si.hidden_singles(8)
    with faked(trainer.model):
        data = TaskData(problems, trainer.settings, META)
        trainer.data = dict.fromkeys(trainer.data, data)
        losses = loss.task_losses(trainer.model, list(trainer.batches().values()))
        assert losses.is_meta
        assert losses.shape == (3,)


@pytest.mark.slow
@pytest.mark.parametrize(("condition", "base"), [("digits-srl", "paper"), ("digits-alibi", "fast")])
def test_the_loss_compiles_to_one_graph_that_serves_every_update(condition, base):
    graphs = []
    torch.compiler.reset()
    plain, traced = make_trainer(condition, base), make_trainer(condition, base)
    traced._loss = torch.compile(
        loss.task_losses,
        fullgraph=True,
        dynamic=False,
        backend=lambda graph, inputs: graphs.append(graph) or graph,
    )
    for _ in range(3):
        for trainer in (plain, traced):
            trainer.update()
            trainer.validate()
    assert len(graphs) == 1
    assert_close(traced.model.state_dict(), plain.model.state_dict())


def test_training_goes_on_where_compiling_fails(monkeypatch):
    def broken(*args):
        raise torch._dynamo.exc.TorchDynamoException("no compiler")

    monkeypatch.setattr(torch, "compile", lambda function, **options: broken)
    plain, trainer = make_trainer("all-direct", "fast"), make_trainer("all-direct", "fast", True)
    with pytest.warns(UserWarning, match="uncompiled.*no compiler"):
        trainer.update()
    plain.update()
    assert_close(trainer.model.state_dict(), plain.model.state_dict())
