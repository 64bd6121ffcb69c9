"""Run a grid once, then any texts after it, reusing keys and values.

This path fuses attention and shows hook points only part of a sequence, so it refuses a hooked
model.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from sudoku_interp.errors import InputError
from sudoku_interp.model.attention import Heads
from sudoku_interp.model.network import Logits, Network, PositionIds


@dataclass(frozen=True)
class Prefix:
    """Each layer's keys and values for a grid and the text so far."""

    model: Network
    keys: list[Heads]
    values: list[Heads]

    @classmethod
    def of_grid(cls, model: Network, grid: Int[Tensor, "batch 36"]) -> "Prefix":
        if not torch.compiler.is_compiling() and model.is_hooked():
            raise InputError(
                "a shared-grid run cannot honour hooks; call the model itself instead."
            )
        resid, keys, values = model.embed_grid(grid), [], []
        for layer, block in model.each_block():
            # Nothing reads the cells after the last layer, so it needs no queries there.
            if layer == model.cfg.n_layers - 1:
                k, v = block.project(resid, ("k", "v"), fused=True)
            else:
                q, k, v = block.project(resid, fused=True)
                resid = block.finish(resid, q, k, v, None, fused=True)
            keys.append(k)
            values.append(v)
        return cls(model, keys, values)

    def extend(
        self,
        text: Int[Tensor, "batch new"],
        ids: PositionIds,
        read: Int[Tensor, "read"] | slice = slice(None),
    ) -> tuple[Logits, "Prefix"]:
        """Logits at the new positions in `read`, and the longer prefix. `ids` spans all text."""
        model, new = self.model, text.shape[1]
        embed = model.embed_text(text)
        resid = embed + model.positions.embed(ids[:, -new:]).to(embed.dtype)
        bias, keys, values = model.text_bias(ids, new), [], []
        for layer, block in model.each_block():
            if layer == model.cfg.n_layers - 1:
                k, v = block.project(resid, ("k", "v"), fused=True)
                resid, bias = resid[:, read], bias[:, :, read]
                (q,) = block.project(resid, ("q",), fused=True)
            else:
                q, k, v = block.project(resid, fused=True)
            keys.append(torch.cat([self.keys[layer], k], dim=1))
            values.append(torch.cat([self.values[layer], v], dim=1))
            resid = block.finish(resid, q, keys[-1], values[-1], bias, fused=True)
        return model.unembed(model.ln_final(resid, fused=True)), Prefix(model, keys, values)
