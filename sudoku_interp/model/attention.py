"""Multi-head attention in two steps: project any positions, then attend from any positions."""

from typing import Literal

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from sudoku_interp.model import cpu_attention
from sudoku_interp.model.affine import affine
from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.model.cpu_attention import Bias, Heads
from sudoku_interp.model.dropout import dropout
from sudoku_interp.model.hooks import has_hooks
from sudoku_interp.model.layers import Stream, uniform

Part = Literal["q", "k", "v"]
PARTS: tuple[Part, ...] = ("q", "k", "v")


class Attention(nn.Module):
    def __init__(self, cfg: SudokuConfig) -> None:
        super().__init__()
        self.cfg = cfg
        width = cfg.n_heads * cfg.d_head
        # The bounds are those of torch.nn.MultiheadAttention, which packs Q, K and V together.
        bound = (6 / (cfg.d_model + 3 * width)) ** 0.5
        self.W_Q, self.W_K, self.W_V = (
            uniform(cfg.n_heads, cfg.d_model, cfg.d_head, bound=bound) for _ in range(3)
        )
        self.b_Q, self.b_K, self.b_V = (
            nn.Parameter(torch.zeros(cfg.n_heads, cfg.d_head)) for _ in range(3)
        )
        self.W_O = uniform(cfg.n_heads, cfg.d_head, cfg.d_model, bound=width**-0.5)
        self.b_O = nn.Parameter(torch.zeros(cfg.d_model))
        # TransformerLens's direct-path functions look for these here, and its others on the block.
        self.hook_q_input, self.hook_k_input, self.hook_v_input = (HookPoint() for _ in range(3))
        self.hook_q, self.hook_k, self.hook_v = (HookPoint() for _ in range(3))
        self.hook_attn_scores = HookPoint()
        self.hook_pattern = HookPoint()
        self.hook_z = HookPoint()
        self.hook_result = HookPoint()

    def weights(self, part: Part) -> tuple[Tensor, Tensor]:
        return getattr(self, f"W_{part.upper()}"), getattr(self, f"b_{part.upper()}")

    def project(self, part: Part, x: Float[Tensor, "batch pos *head d_model"]) -> Heads:
        W, b = self.weights(part)
        if x.ndim == 4:
            out = einsum(x, W, "batch pos head d, head d d_head -> batch pos head d_head") + b
        else:
            W = W.transpose(0, 1).flatten(1)
            flat = affine(x, W, b.flatten(), self.training)
            out = flat.unflatten(-1, b.shape)
        return getattr(self, f"hook_{part}")(out)

    def forward(self, q: Heads, k: Heads, v: Heads, bias: Bias | None) -> Stream:
        z = self.hook_z(self._attend_by_products(q, k, v, bias))
        if self.cfg.use_attn_result:
            result = einsum(z, self.W_O, "batch pos head d_head, head d_head d -> batch pos head d")
            return self.hook_result(result).sum(dim=2) + self.b_O
        return self.write(z)

    def quickly(self, q: Heads, k: Heads, v: Heads, bias: Bias) -> Stream:
        """Return what `forward` does, without passing `hook_result`."""
        return self.write(self.hook_z(self.attend(q, k, v, bias)))

    def attend(self, q: Heads, k: Heads, v: Heads, bias: Bias) -> Heads:
        """Return each head's output, by the fastest way that shows any hooks what they expect."""
        if has_hooks(self.hook_attn_scores) or has_hooks(self.hook_pattern):
            return self._attend_by_products(q, k, v, bias)
        if cpu_attention.suits(q, k, v, bias):
            return cpu_attention.attend(q, k, v, bias, self._dropout_rate)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        mask = bias.to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, mask, self._dropout_rate).transpose(1, 2)

    @property
    def _dropout_rate(self) -> float:
        return self.cfg.dropout if self.training else 0.0

    def _attend_by_products(self, q: Heads, k: Heads, v: Heads, bias: Bias | None) -> Heads:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        scores = q / self.cfg.d_head**0.5 @ k.mT
        scores = self.hook_attn_scores(scores if bias is None else scores.add_(bias.to(q.dtype)))
        if has_hooks(self.hook_attn_scores):
            # A hook may have masked all of a query's keys. That query then attends to nothing.
            blind = scores.amax(dim=-1, keepdim=True).isneginf()
            pattern = scores.masked_fill(blind, 0).softmax(dim=-1).masked_fill(blind, 0)
        else:
            pattern = scores.softmax(dim=-1)
        return (dropout(self.hook_pattern(pattern), self._dropout_rate) @ v).transpose(1, 2)

    def write(self, z: Heads) -> Stream:
        return affine(z.flatten(2), self.W_O.flatten(0, 1), self.b_O, self.training)
