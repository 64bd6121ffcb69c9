"""The C kernels, and the training pass that uses them, against torch's own operations."""

import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from conftest import ARCHITECTURES, tiny_model, tiny_recipe
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp.model import cpu_attention, cpu_kernels
from sudoku_interp.model.affine import affine
from sudoku_interp.model.dropout import Dropout
from sudoku_interp.training import loss
from sudoku_interp.training.settings import Settings
from sudoku_interp.training.trainer import Trainer

needs_compiler = pytest.mark.skipif(
    not shutil.which(os.environ.get("CC", "cc").split()[0]), reason="there is no C compiler"
)


def heads(d_head, dtype=torch.float32, n_queries=19, n_keys=37):
    torch.manual_seed(0)
    lengths = n_queries, n_keys, n_keys
    return [torch.randn(3, n, 2, d_head).to(dtype).requires_grad_() for n in lengths]


def plain_attention(q, k, v, bias, factors=1):
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    pattern = (q @ k.mT / q.shape[-1] ** 0.5 + bias).softmax(dim=-1)
    return (pattern * factors @ v).transpose(1, 2)


def assert_same_with_gradients(ours, plain, inputs, tolerance):
    upstream = torch.randn(ours.shape)
    found = [(z, *torch.autograd.grad((z * upstream).sum(), inputs)) for z in (ours, plain)]
    assert_close(*found, atol=tolerance, rtol=tolerance, check_dtype=False)


@needs_compiler
@pytest.mark.parametrize(
    ("d_head", "dtype", "size", "tolerance"),
    [
        (8, torch.float32, 1, 1e-5),
        (8, torch.float32, 300, 1e-3),
        (16, torch.float32, 1, 1e-5),
        (37, torch.float32, 1, 1e-5),
        (16, torch.bfloat16, 1, 2e-2),
    ],
)
@pytest.mark.parametrize("lead", [(1, 1), (1, 2), (3, 1), (3, 2)])
def test_attention_and_its_gradients_equal_plain_products(d_head, dtype, size, tolerance, lead):
    q, k, v = inputs = heads(d_head, dtype)
    bias = (size * torch.randn(*lead, 19, 37)).masked_fill(
        torch.rand(*lead, 19, 37) < 0.5, -torch.inf
    )
    bias[..., 5:12] = -torch.inf
    assert cpu_attention.suits(q, k, v, bias)
    ours = cpu_attention.attend(q, k, v, bias, 0.0)
    assert_same_with_gradients(ours, plain_attention(q, k, v, bias), inputs, tolerance)


@needs_compiler
def test_threads_do_not_change_attention():
    inputs, found = heads(8), []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        torch.manual_seed(1)
        z = cpu_attention.attend(*inputs, torch.zeros(1, 1, 19, 37), 0.3)
        found.append((z, *torch.autograd.grad(z.square().sum(), inputs)))
    assert_close(*found, atol=0, rtol=0)


@needs_compiler
def test_a_masked_query_attends_to_nothing_and_nan_is_not_hidden():
    (q, k, v), bias = (x.detach() for x in heads(8)), torch.zeros(1, 1, 19, 37)
    bias[..., 4, :], q[1, 7, 0, 0] = -torch.inf, torch.nan
    z = cpu_attention.attend(q, k, v, bias, 0.0)
    assert not z[:, 4].any()
    assert z.isnan().any(dim=-1).nonzero().tolist() == [[1, 7, 0]]


@needs_compiler
def test_attention_s_dropout_uses_one_mask_in_both_directions():
    (q, k, v), bias = heads(16, n_queries=150, n_keys=16), torch.zeros(1, 1, 150, 16)
    torch.manual_seed(1)
    # With one-hot values, the output is the attention pattern after dropout.
    shown = cpu_attention.attend(q, k, torch.eye(16)[:, None].expand_as(v), bias, 0.25)
    kept = shown.transpose(1, 2) > 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.015)
    for axis in range(4):
        first, second = kept.select(axis, 0), kept.select(axis, 1)
        assert (first == second).float().mean() == pytest.approx(0.625, abs=0.12)
    torch.manual_seed(1)
    ours = cpu_attention.attend(q, k, v, bias, 0.25)
    assert_same_with_gradients(ours, plain_attention(q, k, v, bias, kept / 0.75), (q, k, v), 1e-5)


@needs_compiler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_has_the_right_rate_and_mean_and_independent_masks(dtype):
    torch.manual_seed(0)
    dropout = Dropout(si.SudokuConfig(d_head=16, dropout=0.1))
    x = torch.ones(1001, 399, dtype=dtype, requires_grad=True)
    first, second = dropout(x), dropout(x)
    assert_close(first.unique(), torch.tensor([0, 1 / 0.9], dtype=dtype))
    assert torch.autograd.grad(first.sum(), x)[0].equal(first)
    dropped = (first == 0).flatten().float()
    assert dropped.mean() == pytest.approx(0.1, abs=0.002)
    for other in ((second == 0).flatten(), *(dropped.roll(lag) for lag in (1, 2, 16, 160, 256))):
        assert (dropped * other).mean() == pytest.approx(0.01, abs=0.001)
    assert dropout.eval()(x) is x


def test_a_learned_bias_is_left_to_torch():
    assert not cpu_attention.suits(*heads(8), torch.zeros(1, 1, 19, 37, requires_grad=True))


def test_without_a_compiler_training_warns_and_gives_the_same_gradients(monkeypatch):
    def gradients():
        settings = Settings(si.CONDITIONS["digits-alibi"], tiny_recipe(), 0, "float32")
        trainer = Trainer(settings, torch.device("cpu"))
        trainer.update()
        return [weight.grad for weight in trainer.model.parameters()]

    expected = gradients()
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(cpu_kernels, "_build", cpu_kernels._build.__wrapped__)
    with pytest.warns(UserWarning, match="torch's own kernels.*no-such-compiler"):
        assert_close(gradients(), expected)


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
