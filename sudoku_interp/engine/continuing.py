"""Running only a sequence's later tokens, since an earlier pass has the first ones already."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.engine.edits import position_first
from sudoku_interp.engine.sites import KEY_KINDS, hook_kind, hook_name
from sudoku_interp.model.block import Rotation, unrotated
from sudoku_interp.model.network import Network, PositionIds, Tokens
from sudoku_interp.model.quick_pass import CachedKeys, Read, Start, run_layers
from sudoku_interp.sudoku.geometry import N_CELLS


@dataclass(frozen=True)
class Earlier:
    """A pass's activations at its first `length` tokens, which include all the cells."""

    cache: dict[str, Tensor]
    length: int
    #: The row of that pass which serves each row of the new one. By default they are the same.
    rows: Int[Tensor, "batch"] | None = None
    rotate: Rotation = unrotated

    def __getitem__(self, hook: str) -> Float[Tensor, "batch length ..."]:
        """Return an activation with its positions first. Keys are rotated."""
        kind = hook_kind(hook)
        value = position_first(kind, self.cache[hook])
        value = (self.rotate(value) if kind == "k" else value)[:, : self.length]
        return value if self.rows is None else value.index_select(0, self.rows)


def run_after(
    model: Network,
    earlier: Earlier,
    start: Start,
    tokens: Tokens,
    ids: PositionIds,
    read: Read | None,
) -> Float[Tensor, "batch read d_vocab"]:
    """Run the tokens after the earlier ones. `start` holds only those, and `read` counts them."""
    cached = CachedKeys(tokens.shape[1])
    for layer in range(start.layer, model.cfg.n_layers):
        cached.add(layer, earlier[hook_name("k", layer)], earlier[hook_name("v", layer)])
    bias = model.text_bias(ids, tokens.shape[1] - earlier.length)
    rotate = model.rotary_positions(ids[:, earlier.length - N_CELLS :])
    return run_layers(model, start, bias, rotate, read, cached)


def after_cells(kind: str, cells: Float[Tensor, "batch 36 ..."], words: Tensor) -> Tensor:
    """Return the whole activation, from that of the words and an earlier pass's cells."""
    if kind in KEY_KINDS:
        # The earlier text may have had another length, and no cell sees either.
        masked = 0 if kind == "pattern" else -torch.inf
        cells = F.pad(cells[..., :N_CELLS], (0, words.shape[3] - N_CELLS), value=masked)
    return position_first(kind, torch.cat([cells, position_first(kind, words)], dim=1))
