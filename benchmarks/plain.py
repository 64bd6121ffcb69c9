"""The model as anyone would write it with `torch.nn.TransformerEncoder`."""

from copy import deepcopy
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn


def torch_encoder(model: Any) -> nn.TransformerEncoder:
    """torch's own encoder, with copies of our model's weights."""
    cfg = model.cfg
    layer = nn.TransformerEncoderLayer(
        cfg.d_model,
        cfg.n_heads,
        cfg.d_mlp,
        cfg.dropout,
        batch_first=True,
        norm_first=cfg.norm == "pre",
    )
    final = nn.LayerNorm(cfg.d_model) if cfg.final_norm else None
    encoder = nn.TransformerEncoder(layer, cfg.n_layers, final, enable_nested_tensor=False)
    state = {"norm.weight": model.ln_final.w, "norm.bias": model.ln_final.b} if final else {}
    for index, block in enumerate(model.blocks):
        attn, mlp = block.attn, block.mlp
        weights = {
            "self_attn.in_proj_weight": torch.cat([attn.W_Q, attn.W_K, attn.W_V]).mT.flatten(0, 1),
            "self_attn.in_proj_bias": torch.cat([attn.b_Q, attn.b_K, attn.b_V]).flatten(),
            "self_attn.out_proj.weight": attn.W_O.flatten(0, 1).T,
            "self_attn.out_proj.bias": attn.b_O,
            "linear1.weight": mlp.W_in.T,
            "linear1.bias": mlp.b_in,
            "linear2.weight": mlp.W_out.T,
            "linear2.bias": mlp.b_out,
            "norm1.weight": block.ln1.w,
            "norm1.bias": block.ln1.b,
            "norm2.weight": block.ln2.w,
            "norm2.bias": block.ln2.b,
        }
        state |= {f"layers.{index}.{name}": weight for name, weight in weights.items()}
    encoder.load_state_dict(state)
    return encoder


class PlainModel(nn.Module):
    """For sinusoidal positions only."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.embed, self.unembed = deepcopy(model.embed), deepcopy(model.unembed)
        self.encoder = torch_encoder(model).to(model.device)
        ids = torch.arange(40, device=model.device)[None]
        self.waves = model.positions.embed(ids)[0]
        self.mask = model.full_bias(ids)[0, 0]

    def forward(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos d_vocab"]:
        length = tokens.shape[1]
        places = [self.embed.W_row.repeat_interleave(6, dim=0), self.embed.W_column.repeat(6, 1)]
        positions = torch.cat([torch.cat(places, dim=1), self.waves[: length - 36]])
        x = nn.functional.embedding(tokens, self.embed.W_E) + positions
        return self.unembed(self.encoder(x, self.mask[:length, :length]))
