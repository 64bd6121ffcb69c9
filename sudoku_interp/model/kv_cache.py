"""Read a grid's text a few words at a time, reusing the keys and values of all that came before.

This path shows hook points only part of a sequence, so ask `what_is_changed` first.
"""

from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.model.block import unrotated
from sudoku_interp.model.devices import runs_eagerly_on_cpu
from sudoku_interp.model.first_layer import first_layer, first_layer_with_hooks
from sudoku_interp.model.hooks import Changes, changing
from sudoku_interp.model.network import Network, PositionIds
from sudoku_interp.model.quick_pass import CachedKeys, Read, run_layers
from sudoku_interp.sudoku.geometry import N_CELLS


class KeyValueCache:
    """Each layer's keys and values for some grids, and for the words that have been read so far.

    The changes `on_cells` act on the pass over the cells, which must then not see the prompt.
    """

    def __init__(
        self, model: Network, grid: Int[Tensor, "batch 36"], on_cells: Changes = ()
    ) -> None:
        self.model = model
        self.grid = grid
        self.words_read = 0
        self._on_cells = on_cells
        self._cached = CachedKeys(model.cfg.n_ctx)

    def keep(self, words: int, rows: Int[Tensor, "batch"] | None = None) -> None:
        """Forget all but the first words, of which there is at least one. `rows` picks texts."""
        self.words_read = min(self.words_read, words)
        self._cached.keep(N_CELLS + self.words_read, rows)

    def extend(
        self,
        text: Int[Tensor, "batch text"],
        ids: PositionIds,
        read: Read | None = None,
        changes: Changes = (),
    ) -> Float[Tensor, "batch read d_vocab"]:
        """Run the words of `text` that are new, and return the logits at those in `read`.

        `text` and `ids` start at the first word, and `read` counts from the first new one. The
        first call must hold the whole prompt if the cells see it. `changes` act on the new words.
        """
        model = self.model
        if not self.words_read:
            self._read_cells(text, ids)
        new_ids = ids[:, self.words_read :]
        self.words_read = text.shape[1]
        bias = model.text_bias(ids, new_ids.shape[1])
        rotate = model.rotary_positions(new_ids)
        with changing(model, changes):
            start = (first_layer_with_hooks if changes else first_layer)(
                model, None, [(text, new_ids)]
            )
            return run_layers(model, start, bias, rotate, read, self._cached)

    def _read_cells(self, text: Int[Tensor, "batch text"], ids: PositionIds) -> None:
        model = self.model
        grid = self.grid
        rows = None
        texts = []
        if model.cfg.grid_sees_prompt:
            texts = [(text, ids)]
            bias = model.attention_bias(text, ids)
            rotate = model.rotary_positions(ids)
        else:
            if runs_eagerly_on_cpu(grid) and not self._on_cells:
                # Problems mostly come in pairs on one grid, which is then read once.
                grid, rows = grid.unique_consecutive(dim=0, return_inverse=True)
            bias = model.grid_bias()
            rotate = unrotated
        with changing(model, self._on_cells):
            start = (first_layer_with_hooks if self._on_cells else first_layer)(model, grid, texts)
            run_layers(model, start, bias, rotate, slice(0), self._cached)
        self._cached.keep(N_CELLS, rows)
