"""Dropout, products and the shared pass of training, against torch's own operations."""

import pytest
import torch
import torch.nn.functional as F
from conftest import ARCHITECTURES, tiny_model, tiny_recipe
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp.model.affine import affine
from sudoku_interp.model.dropout import Dropout
from sudoku_interp.model.modes import seeded
from sudoku_interp.training import loss
from sudoku_interp.training.settings import Settings
from sudoku_interp.training.trainer import Trainer


def assert_same_with_gradients(ours, plain, inputs, tolerance):
    upstream = torch.randn(ours.shape)
    found = [(z, *torch.autograd.grad((z * upstream).sum(), inputs)) for z in (ours, plain)]
    assert_close(*found, atol=tolerance, rtol=tolerance, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_has_the_right_rate_and_mean_and_independent_masks(dtype):
    torch.manual_seed(0)
    dropout = Dropout(0.1)
    x = torch.ones(1001, 399, dtype=dtype, requires_grad=True)
    first, second = dropout(x), dropout(x)
    assert_close(first.unique(), torch.tensor([0, 1 / 0.9], dtype=dtype))
    assert torch.autograd.grad(first.sum(), x)[0].equal(first)
    dropped = (first == 0).flatten().float()
    assert dropped.mean() == pytest.approx(0.1, abs=0.002)
    for other in ((second == 0).flatten(), *(dropped.roll(lag) for lag in (1, 2, 16, 160, 256))):
        assert (dropped * other).mean() == pytest.approx(0.01, abs=0.001)
    assert dropout.eval()(x) is x


def test_dropout_does_not_round_its_scale_to_bfloat16():
    x = 1 + torch.rand(100_000).bfloat16()
    dropped = Dropout(0.1)(x).double()
    assert (dropped / x.double())[dropped > 0].mean() == pytest.approx(1 / 0.9, rel=3e-4)


def test_torch_s_seed_decides_the_dropout_mask():
    def dropped(seed):
        with seeded(seed):
            return Dropout(0.5)(torch.ones(7, 101))

    assert dropped(1).equal(dropped(1))
    assert not dropped(1).equal(dropped(2))


@pytest.mark.parametrize("shared_grids", [True, False])
@pytest.mark.parametrize(
    ("norm", "positions", "options"),
    [
        *((norm, positions, {}) for norm, positions in ARCHITECTURES),
        ("post", "sinusoidal", {"own_digits": True}),
        ("post", "alibi", {"grid_sees_prompt": True}),
        ("post", "sinusoidal", {"n_layers": 1}),
    ],
)
def test_training_s_loss_and_gradients_equal_those_of_plain_passes(
    monkeypatch, norm, positions, options, shared_grids
):
    recipe = tiny_recipe(batch_size=5, shared_grids=shared_grids)
    condition = "digits-unpadded" if positions == "srl-learned" else "digits-shifted"
    trainer = Trainer(Settings(si.CONDITIONS[condition], recipe, 0, "float32"), torch.device("cpu"))
    trainer.model = model = tiny_model(norm, positions, **options).train()
    batches, plain = list(trainer.batches().values()), []
    for grid, text, ids, read, weights in batches:
        tokens = torch.cat([batches[0].grid if grid is None else grid, text[:, :-1]], dim=1)
        each = F.cross_entropy(
            model(tokens, ids)[:, 36 + read].mT, text[:, read + 1], reduction="none"
        )
        plain.append(each.mean(dim=0) @ weights)
    expected = torch.autograd.grad(sum(plain), list(model.parameters()))
    # Small enough to cut the batch into unequal parts.
    monkeypatch.setattr(loss, "_CPU_STREAM_BYTES", 20_000)
    assert_close(loss.backpropagate(model, batches, half=False), torch.stack(plain))
    assert_close([w.grad for w in model.parameters()], list(expected), atol=1e-5, rtol=1e-4)


def test_training_s_products_have_the_usual_first_and_second_derivatives():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 200, 10), (10, 7), (7,))]
    x, W, b = inputs
    assert_same_with_gradients(affine(x, W, b, training=True), x @ W + b, inputs, 1e-3)
    found = []
    for y in (affine(x, W, b, training=True), x @ W + b):
        (first,) = torch.autograd.grad(y.square().mean(), x, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), inputs))
    assert_close(*found)
    # The gradient of a plain sum arrives with strides of zero.
    assert_close(torch.autograd.grad(affine(x, W, b, True).sum(), x)[0][0, 0], W.sum(dim=1))
