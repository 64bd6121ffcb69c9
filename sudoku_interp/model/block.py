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
Step = Callable[[Stream], Stream]


def unrotated(x: Heads) -> Heads:
    return x


class Block(nn.Module):
    """`forward` passes every hook point. The fast paths call `project` and `finish` instead.

    Those two take any set of positions, so that keys and values can be reused. They pass the hook
    point of every `Site`, but not those inside the norms.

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
        self.dropout = Dropout(cfg.dropout)
        if cfg.norm == "post":
            # TransformerLens's direct paths and edges take the stream for a plain sum. These tell
            # them that a norm follows the heads, so that they refuse.
            self.submodules = dict.fromkeys(("attn", "ln1"))
            self.hook_aliases = {"hook_attn_out": "ln1.hook_out"}

    def forward(self, resid: Stream, bias: Bias | None, rotate: Rotation = unrotated) -> Stream:
        resid = self.hook_resid_pre(resid)
        if self.cfg.use_split_qkv_input:
            q, k, v = (self._project_for_each_head(resid, part) for part in PARTS)
        else:
            q, k, v = self._project(resid, PARTS, self.ln1)
        attended = self.attn(rotate(q), rotate(k), v, bias)
        return self._finish(resid, attended, self.ln1, self.mlp, self.ln2)

    def project(self, resid: Stream, parts: tuple[Part, ...] = PARTS) -> list[Heads]:
        """Return the queries, keys and values of these positions, or only some of the three."""
        return self._project(resid, parts, self.ln1.quickly)

    def finish(
        self, resid: Stream, q: Heads, k: Heads, v: Heads, bias: Bias, mlp: Step | None = None
    ) -> Stream:
        """Attend from the positions of `resid` and `q` to all of `k` and `v`, then run the MLP."""
        return self.after_attention(resid, self.attn.quickly(q, k, v, bias), mlp or self.mlp)

    def after_attention(self, resid: Stream, attended: Stream, mlp: Step) -> Stream:
        """Add what attention wrote, and then run `mlp`, which gives what the block's own does."""
        return self._finish(resid, attended, self.ln1.quickly, mlp, self.ln2.quickly)

    def attention_input(self, resid: Stream) -> Stream:
        return self._attention_input(resid, self.ln1.quickly)

    def _attention_input(self, resid: Stream, ln1: Step) -> Stream:
        return ln1(resid) if self.cfg.norm == "pre" else resid

    def _project(self, resid: Stream, parts: tuple[Part, ...], ln1: Step) -> list[Heads]:
        x = self._attention_input(resid, ln1)
        return [self.attn.project(part, x) for part in parts]

    def _project_for_each_head(self, resid: Stream, part: Part) -> Heads:
        x = repeat(resid, "batch pos d -> batch pos head d", head=self.cfg.n_heads).clone()
        for owner in (self, self.attn):
            x = getattr(owner, f"hook_{part}_input")(x)
        return self._project(x, (part,), self.ln1)[0]

    def _finish(self, resid: Stream, attended: Stream, ln1: Step, mlp: Step, ln2: Step) -> Stream:
        pre_norm = self.cfg.norm == "pre"
        resid = resid + self.hook_attn_out(self.dropout(attended))
        resid = self.hook_resid_mid(resid if pre_norm else ln1(resid))
        x = self.hook_mlp_in(resid.clone()) if self.cfg.use_hook_mlp_in else resid
        x = mlp(ln2(x) if pre_norm else x)
        resid = resid + self.hook_mlp_out(self.dropout(x))
        return self.hook_resid_post(resid if pre_norm else ln2(resid))
