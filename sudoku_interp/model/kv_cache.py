"""Run a grid once, then any texts after it, reusing keys and values.

This path fuses attention and shows hook points only part of a sequence, so ask
`what_is_changed` first.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from sudoku_interp.model.attention import Bias, Heads
from sudoku_interp.model.block import Rotation, unrotated
from sudoku_interp.model.layers import Stream
from sudoku_interp.model.network import Logits, Network, PositionIds
from sudoku_interp.sudoku.geometry import N_CELLS


def narrowed(resid: Stream) -> Stream:
    """Under autocast on a CPU, a float32 stream would be cast again for every product."""
    is_mixed = resid.is_cpu and torch.is_autocast_enabled("cpu")
    return resid.to(torch.get_autocast_dtype("cpu")) if is_mixed else resid


def embed_words(model: Network, text: Int[Tensor, "batch text"], ids: PositionIds) -> Stream:
    """Return the embeddings of the last words, one for each id, plus those of their positions."""
    words = model.embed_text(text)[:, -ids.shape[1] :]
    return words + model.positions.embed(ids).to(words.dtype)


def _joined(earlier: Heads, later: Heads) -> Heads:
    """Stored head by head, which is how attention reads it."""
    return torch.cat([earlier.transpose(1, 2), later.transpose(1, 2)], dim=2).transpose(1, 2)


@dataclass(frozen=True)
class KeyValueCache:
    """Each layer's keys and values for a grid and the text so far."""

    model: Network
    keys: list[Heads]
    values: list[Heads]
    #: The last word so far. A numeral's embedding may depend on the word before it.
    last: Int[Tensor, "batch 1"] | None = None

    @classmethod
    def of_grid(cls, model: Network, grid: Int[Tensor, "batch 36"]) -> "KeyValueCache":
        """Return the cache of a grid that sees no text."""
        return cls._of_cells(model, model.embed_grid(grid), model.grid_bias(), unrotated)

    @classmethod
    def of_prompted_grid(
        cls,
        model: Network,
        grid: Int[Tensor, "batch 36"],
        prompt: Int[Tensor, "batch text"],
        ids: PositionIds,
    ) -> "KeyValueCache":
        """Return the cache of a grid that may see this prompt. The cache holds the cells alone."""
        if not model.cfg.grid_sees_prompt:
            return cls.of_grid(model, grid)
        resid = torch.cat([model.embed_grid(grid), embed_words(model, prompt, ids)], dim=1)
        return cls._of_cells(
            model, resid, model.attention_bias(prompt, ids), model.rotary_positions(ids)
        )

    @classmethod
    def _of_cells(
        cls, model: Network, resid: Stream, bias: Bias | None, rotate: Rotation
    ) -> "KeyValueCache":
        resid, keys, values = narrowed(resid), [], []
        for layer, block in model.each_block():
            # Nothing reads the cells after the last layer, so it needs no queries there.
            if layer == model.cfg.n_layers - 1:
                k, v = block.project(resid, ("k", "v"))
            else:
                q, k, v = block.project(resid)
                resid = block.finish(resid, rotate(q), rotate(k), v, bias)
            keys.append(k[:, :N_CELLS])
            values.append(v[:, :N_CELLS])
        return cls(model, keys, values)

    def extend(
        self,
        text: Int[Tensor, "batch new"],
        ids: PositionIds,
        read: Int[Tensor, "read"] | slice | None = None,
    ) -> tuple[Logits, "KeyValueCache"]:
        """Return the logits at the new positions in `read`, and the longer cache.

        `ids` spans all the text.
        """
        model, new = self.model, text.shape[1]
        # As a default argument, a slice stops torch 2.11's compiler.
        read = slice(None) if read is None else read
        words = text if self.last is None else torch.cat([self.last, text], dim=1)
        resid = narrowed(embed_words(model, words, ids[:, -new:]))
        bias, keys, values = model.text_bias(ids, new), [], []
        rotate = rotate_queries = model.rotary_positions(ids[:, -new:])
        for layer, block in model.each_block():
            if layer == model.cfg.n_layers - 1:
                k, v = block.project(resid, ("k", "v"))
                resid, bias = resid[:, read], bias[:, :, read]
                rotate_queries = model.rotary_positions(ids[:, -new:][:, read])
                (q,) = block.project(resid, ("q",))
            else:
                q, k, v = block.project(resid)
            keys.append(_joined(self.keys[layer], rotate(k)))
            values.append(_joined(self.values[layer], v))
            resid = block.finish(resid, rotate_queries(q), keys[-1], values[-1], bias)
        longer = KeyValueCache(model, keys, values, text[:, -1:].clone())
        return model.read_out(resid), longer
