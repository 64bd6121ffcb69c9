"""The one transformer block behind analysis, training, generation and patching."""

from collections.abc import Callable

from einops import repeat
from torch import nn
from transformer_lens.hook_points import HookPoint

from sudoku_interp.model.attention import PARTS, Attention, Bias, Heads, Part
from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.model.dropout import Dropout
from sudoku_interp.model.layers import MLP, LayerNorm, Stream

#: Applies a position scheme's `rotate` to queries or keys. `hook_q` and `hook_k` come before it.
Rotation = Callable[[Heads], Heads]


def unrotated(x: Heads) -> Heads:
    return x


class Block(nn.Module):
    """`project` and `finish` each take any set of positions, so callers can reuse keys and values.

    Under post-norm, `hook_resid_mid` and `hook_resid_post` come after their norms.
    """

    hook_out_is_single_residual_stream = True

    def __init__(self, cfg: SudokuConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.hook_resid_pre = HookPoint()
        self.hook_q_input, self.hook_k_input, self.hook_v_input = (HookPoint() for _ in range(3))
        self.ln1 = LayerNorm(cfg)
        self.attn = Attention(cfg)
        self.hook_attn_out = HookPoint()
        self.hook_resid_mid = HookPoint()
        self.hook_mlp_in = HookPoint()
        self.ln2 = LayerNorm(cfg)
        self.mlp = MLP(cfg)
        self.hook_mlp_out = HookPoint()
        self.hook_resid_post = HookPoint()
        self.dropout = Dropout(cfg)
        if cfg.norm == "post":
            # TransformerLens's direct paths and edges take the stream for a plain sum. These tell
            # them that a norm follows the heads, so that they refuse.
            self.submodules = dict.fromkeys(("attn", "ln1"))
            self.hook_aliases = {"hook_attn_out": "ln1.hook_out"}

    def project(
        self, resid: Stream, parts: tuple[Part, ...] = PARTS, fused: bool = False
    ) -> list[Heads]:
        pre_norm = self.cfg.norm == "pre"
        if fused or not self.cfg.use_split_qkv_input:
            x = self.ln1(resid, fused) if pre_norm else resid
            return [self.attn.project(part, x) for part in parts]
        projected = []
        for part in parts:
            x = repeat(resid, "batch pos d -> batch pos head d", head=self.cfg.n_heads).clone()
            for owner in (self, self.attn):
                x = getattr(owner, f"hook_{part}_input")(x)
            projected.append(self.attn.project(part, self.ln1(x) if pre_norm else x))
        return projected

    def finish(
        self, resid: Stream, q: Heads, k: Heads, v: Heads, bias: Bias | None, fused: bool = False
    ) -> Stream:
        """Attend from the positions of `resid` and `q` to all of `k` and `v`, then run the MLP."""
        pre_norm = self.cfg.norm == "pre"
        resid = resid + self.hook_attn_out(self.dropout(self.attn(q, k, v, bias, fused)))
        resid = self.hook_resid_mid(resid if pre_norm else self.ln1(resid, fused))
        x = self.hook_mlp_in(resid.clone()) if self.cfg.use_hook_mlp_in else resid
        x = self.mlp(self.ln2(x, fused) if pre_norm else x)
        resid = resid + self.hook_mlp_out(self.dropout(x))
        return self.hook_resid_post(resid if pre_norm else self.ln2(resid, fused))

    def forward(self, resid: Stream, bias: Bias | None, rotate: Rotation = unrotated) -> Stream:
        resid = self.hook_resid_pre(resid)
        q, k, v = self.project(resid)
        return self.finish(resid, rotate(q), rotate(k), v, bias)
