"""Our attention for a CPU, against plain products."""

import pytest
import torch
from conftest import tiny_model
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp.model import cpu_attention


def heads(d_head, dtype=torch.float32, n_queries=53, n_keys=37):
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
    bias = (size * torch.randn(*lead, 53, 37)).masked_fill(
        torch.rand(*lead, 53, 37) < 0.5, -torch.inf
    )
    bias[..., 5:12] = bias[..., :28, 20:25] = -torch.inf
    ours = cpu_attention.attend(q, k, v, bias, 0.0)
    assert_same_with_gradients(ours, plain_attention(q, k, v, bias), inputs, tolerance)


def test_threads_do_not_change_attention():
    inputs, found = heads(8), []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        torch.manual_seed(1)
        z = cpu_attention.attend(*inputs, torch.zeros(1, 1, 53, 37), 0.3)
        found.append((z, *torch.autograd.grad(z.square().sum(), inputs)))
    assert_close(*found, atol=0, rtol=0)


def test_a_masked_query_attends_to_nothing_and_nan_is_not_hidden():
    (q, k, v), bias = (x.detach() for x in heads(8)), torch.zeros(1, 1, 53, 37)
    bias[..., 4, :], q[1, 7, 0, 0] = -torch.inf, torch.nan
    z = cpu_attention.attend(q, k, v, bias, 0.0)
    assert not z[:, 4].any()
    assert z.isnan().any(dim=-1).nonzero().tolist() == [[1, 7, 0]]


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


def test_a_dropout_rate_of_one_drops_everything():
    assert not cpu_attention.attend(*heads(8), torch.zeros(1, 1, 53, 37), 1.0).any()


def test_a_learned_bias_is_left_to_torch():
    inputs = heads(8, n_queries=200, n_keys=200)
    assert cpu_attention.suits(*inputs, torch.zeros(1, 1, 200, 200))
    assert not cpu_attention.suits(*inputs, torch.zeros(1, 1, 200, 200, requires_grad=True))


@pytest.mark.parametrize(("norm", "positions"), [("pre", "alibi-whole"), ("post", "rotary")])
def test_every_fast_path_equals_a_plain_pass_with_our_attention(monkeypatch, norm, positions):
    monkeypatch.setattr(cpu_attention, "_FEWEST_SCORES", 1)
    monkeypatch.setattr(cpu_attention, "_FEWEST_QUERIES", 1)
    si.verify(tiny_model(norm, positions))
