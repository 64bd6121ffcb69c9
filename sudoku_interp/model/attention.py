"""Multi-head attention in two steps: project any positions, then attend from any positions."""

from typing import Literal

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from sudoku_interp.model import cpu_attention
from sudoku_interp.model.affine import affine
from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.model.layers import Stream, uniform

Part = Literal["q", "k", "v"]
PARTS: tuple[Part, ...] = ("q", "k", "v")
Heads = Float[Tensor, "batch pos head d_head"]
Bias = Float[Tensor, "#batch #head query key"]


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
            W = rearrange(W, "head d d_head -> d (head d_head)")
            flat = affine(x, W, b.flatten(), self.training)
            out = flat.unflatten(-1, b.shape)
        return getattr(self, f"hook_{part}")(out)

    def forward(
        self, q: Heads, k: Heads, v: Heads, bias: Bias | None, fused: bool = False
    ) -> Stream:
        """`fused` skips the score, pattern and result hooks, for speed."""
        z = self.hook_z(self._attend(q, k, v, bias, fused))
        if self.cfg.use_attn_result and not fused:
            result = einsum(z, self.W_O, "batch pos head d_head, head d_head d -> batch pos head d")
            return self.hook_result(result).sum(dim=2) + self.b_O
        return affine(z.flatten(2), self.W_O.flatten(0, 1), self.b_O, self.training)

    def _attend(self, q: Heads, k: Heads, v: Heads, bias: Bias | None, fused: bool) -> Heads:
        dropout = self.cfg.dropout if self.training else 0.0
        if fused and (self.training or cpu_attention.repays(q, k)):
            given = q.new_zeros(1, 1, 1, 1) if bias is None else bias
            if cpu_attention.suits(q, k, v, given):
                return cpu_attention.attend(q, k, v, given, dropout)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        # On a CPU, torch's fused kernel is up to four times slower in bfloat16 than plain products.
        if fused and not (q.is_cpu and q.dtype == torch.bfloat16):
            mask = None if bias is None else bias.to(q.dtype)
            return F.scaled_dot_product_attention(q, k, v, mask, dropout).transpose(1, 2)
        scores = q / self.cfg.d_head**0.5 @ k.mT
        scores = self.hook_attn_scores(scores if bias is None else scores.add_(bias.to(q.dtype)))
        if self.hook_attn_scores._forward_hooks:
            # A hook may have masked all of a query's keys. That query then attends to nothing.
            blind = scores.amax(dim=-1, keepdim=True).isneginf()
            pattern = scores.masked_fill(blind, 0).softmax(dim=-1).masked_fill(blind, 0)
        else:
            pattern = scores.softmax(dim=-1)
        return (F.dropout(self.hook_pattern(pattern), dropout) @ v).transpose(1, 2)
