"""Read a grid's text a few words at a time, reusing the keys and values of all that came before.

This path shows hook points only part of a sequence, so ask `what_is_changed` first.
"""

from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.model.block import unrotated
from sudoku_interp.model.devices import runs_eagerly_on_cpu
from sudoku_interp.model.first_layer import first_layer
from sudoku_interp.model.network import Network, PositionIds
from sudoku_interp.model.quick_pass import CachedKeys, Read, run_layers
from sudoku_interp.sudoku.geometry import N_CELLS


class KeyValueCache:
    """Each layer's keys and values for some grids, and for the words that have been read so far."""

    def __init__(self, model: Network, grid: Int[Tensor, "batch 36"]) -> None:
        self.model = model
        self.grid = grid
        self.words_read = 0
        self._cached = CachedKeys(model.cfg.n_ctx)

    def extend(
        self, text: Int[Tensor, "batch text"], ids: PositionIds, read: Read | None = None
    ) -> Float[Tensor, "batch read d_vocab"]:
        """Run the words of `text` that are new, and return the logits at those in `read`.

        `text` and `ids` start at the first word, and `read` counts from the first new one. The
        first call must hold the whole prompt if the cells see it.
        """
        model = self.model
        if not self.words_read:
            self._read_cells(text, ids)
        new_ids = ids[:, self.words_read :]
        self.words_read = text.shape[1]
        start = first_layer(model, None, [(text, new_ids)])
        bias = model.text_bias(ids, new_ids.shape[1])
        return run_layers(model, start, bias, model.rotary_positions(new_ids), read, self._cached)

    def _read_cells(self, text: Int[Tensor, "batch text"], ids: PositionIds) -> None:
        model = self.model
        grid = self.grid
        rows = None
        if model.cfg.grid_sees_prompt:
            start = first_layer(model, grid, [(text, ids)])
            bias = model.attention_bias(text, ids)
            rotate = model.rotary_positions(ids)
        else:
            if runs_eagerly_on_cpu(grid):
                # Problems mostly come in pairs on one grid, which is then read once.
                grid, rows = grid.unique_consecutive(dim=0, return_inverse=True)
            start = first_layer(model, grid)
            bias = model.grid_bias()
            rotate = unrotated
        run_layers(model, start, bias, rotate, slice(0), self._cached)
        self._cached.keep(N_CELLS, rows)
