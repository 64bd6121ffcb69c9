"""Read a grid's text a few words at a time, reusing the keys and values of all that came before.

This path shows hook points only part of a sequence, so ask `what_is_changed` first.
"""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.model.attention import Heads
from sudoku_interp.model.block import unrotated
from sudoku_interp.model.devices import runs_eagerly_on_cpu
from sudoku_interp.model.first_layer import first_layer, first_layer_with_hooks
from sudoku_interp.model.hooks import Changes, changing
from sudoku_interp.model.layers import Stream
from sudoku_interp.model.network import Network, PositionIds
from sudoku_interp.model.quick_pass import CachedKeys, Read, Start, run_layers
from sudoku_interp.sudoku.geometry import N_CELLS


class _RevisableKeys(CachedKeys):
    #: While this indexes some tokens of each sequence, new keys and values replace theirs.
    replacing: tuple[Tensor, Tensor] | None = None

    def add(self, layer: int, k: Heads, v: Heads) -> list[Heads]:
        if self.replacing is None:
            return super().add(layer, k, v)
        for stored, new in zip(self._stored[layer], (k, v), strict=True):
            stored[self.replacing] = new
        return self._stored[layer]


class KeyValueCache:
    """Each layer's keys and values for some grids, and for the words that have been read so far.

    The changes `on_cells` act on the pass over the cells, which must then not see the prompt. Only
    a `revisable` cache can `revise` them. If texts share grids, `repeats` gives each text's grid.
    """

    def __init__(
        self,
        model: Network,
        grid: Int[Tensor, "batch 36"],
        on_cells: Changes = (),
        revisable: bool = False,
        repeats: Int[Tensor, "text"] | None = None,
    ) -> None:
        self.model = model
        self.grid = grid
        self.words_read = 0
        self._repeats = repeats
        self._cached = _RevisableKeys(model.cfg.n_ctx)
        #: A revision starts at this layer, from the stream that the cells brought to it.
        self._revised_layer = max(0, model.cfg.n_layers - 2)
        self._stream: Stream | None = None
        noting = (f"blocks.{self._revised_layer}.hook_resid_pre", self._note_stream)
        self._on_cells = [noting, *on_cells] if revisable else on_cells

    def _note_stream(self, stream: Stream) -> Stream:
        self._stream = stream
        return stream

    def keep(self, words: int, rows: Int[Tensor, "batch"] | None = None) -> None:
        """Forget all but the first words, and keep one if any was read. `rows` picks texts."""
        self.words_read = min(self.words_read, words)
        self._cached.keep(N_CELLS + self.words_read, rows)
        if rows is not None and self._stream is not None:
            self._stream = self._stream[rows]

    def revise(self, cells: Int[Tensor, "batch cell"], changes: Changes) -> None:
        """Run some cells of each grid again, under other changes, and keep the words.

        This is exact if neither the old changes nor the new ones act on other cells, or reach the
        keys and values of any layer but the last.
        """
        assert self._stream is not None
        index = torch.arange(len(cells), device=cells.device)[:, None], cells
        bias = self.model.grid_bias()[0, :, cells].transpose(0, 1)
        start = Start(self._revised_layer, self._stream[index])
        self._cached.replacing = index
        with changing(self.model, changes):
            run_layers(self.model, start, bias, read=slice(0), cached=self._cached)
        self._cached.replacing = None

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
        rows = self._repeats
        texts = []
        if model.cfg.grid_sees_prompt:
            texts = [(text, ids)]
            bias = model.attention_bias(text, ids)
            rotate = model.rotary_positions(ids)
        else:
            if rows is None and runs_eagerly_on_cpu(grid) and not self._on_cells:
                # Problems mostly come in pairs on one grid, which is then read once.
                grid, rows = grid.unique_consecutive(dim=0, return_inverse=True)
            bias = model.grid_bias()
            rotate = unrotated
        with changing(model, self._on_cells):
            start = (first_layer_with_hooks if self._on_cells else first_layer)(model, grid, texts)
            run_layers(model, start, bias, rotate, slice(0), self._cached)
        self.keep(0, rows)
        # `_note_stream` refers back to this cache, which would then outlive its batch.
        self._on_cells = ()
