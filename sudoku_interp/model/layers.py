"""The small parts of the model, with TransformerLens's names and shapes."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from sudoku_interp.model.affine import affine
from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.model.dropout import Dropout

Stream = Float[Tensor, "batch pos d_model"]


def uniform(*shape: int, bound: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class LayerNorm(nn.Module):
    def __init__(self, cfg: SudokuConfig) -> None:
        super().__init__()
        self.eps = cfg.eps
        self.w = nn.Parameter(torch.ones(cfg.d_model))
        self.b = nn.Parameter(torch.zeros(cfg.d_model))
        self.hook_scale = HookPoint()
        self.hook_normalized = HookPoint()

    def forward(self, x: Float[Tensor, "*lead d_model"]) -> Float[Tensor, "*lead d_model"]:
        x = x - x.mean(dim=-1, keepdim=True)
        scale = self.hook_scale((x.square().mean(dim=-1, keepdim=True) + self.eps).sqrt())
        return self.hook_normalized(x / scale) * self.w + self.b

    def quickly(self, x: Float[Tensor, "*lead d_model"]) -> Float[Tensor, "*lead d_model"]:
        """Return what `forward` does, in one operation that passes no hook point."""
        return F.layer_norm(x, self.w.shape, self.w, self.b, self.eps)

    @torch.no_grad()
    def fold_into(self, *readers: tuple[Tensor, Tensor]) -> None:
        """Move this norm's scale and shift into the (weight, bias) pairs that read its output."""
        for W, b in readers:
            b += self.b @ W
            W *= self.w[:, None]
        self.w.fill_(1)
        self.b.zero_()


class NoNorm(nn.Module):
    def forward(self, x: Stream) -> Stream:
        return x

    quickly = forward


class MLP(nn.Module):
    def __init__(self, cfg: SudokuConfig) -> None:
        super().__init__()
        self.W_in = uniform(cfg.d_model, cfg.d_mlp, bound=cfg.d_model**-0.5)
        self.b_in = uniform(cfg.d_mlp, bound=cfg.d_model**-0.5)
        self.W_out = uniform(cfg.d_mlp, cfg.d_model, bound=cfg.d_mlp**-0.5)
        self.b_out = uniform(cfg.d_model, bound=cfg.d_mlp**-0.5)
        self.dropout = Dropout(cfg.dropout)
        self.hook_pre = HookPoint()
        self.hook_post = HookPoint()

    def forward(self, x: Stream) -> Stream:
        post = self.hook_post(self.hook_pre(affine(x, self.W_in, self.b_in, self.training)).relu())
        return affine(self.dropout(post), self.W_out, self.b_out, self.training)


class Embed(nn.Module):
    """`W_E` has a row for each cell content and each word. A cell also gets its row and column."""

    def __init__(self, cfg: SudokuConfig, size: int) -> None:
        super().__init__()
        self.W_E = nn.Parameter(torch.randn(cfg.d_vocab, cfg.d_model))
        self.W_row = nn.Parameter(torch.randn(size, cfg.d_model // 2))
        self.W_column = nn.Parameter(torch.randn(size, cfg.d_model // 2))
        if cfg.own_digits:
            self.W_candidate = nn.Parameter(torch.randn(size, cfg.d_model))


class Unembed(nn.Module):
    def __init__(self, cfg: SudokuConfig) -> None:
        super().__init__()
        self.W_U = uniform(cfg.d_model, cfg.d_vocab, bound=cfg.d_model**-0.5)
        self.b_U = nn.Parameter(torch.zeros(cfg.d_vocab))

    def forward(self, x: Stream) -> Float[Tensor, "batch pos d_vocab"]:
        return affine(x, self.W_U, self.b_U)
