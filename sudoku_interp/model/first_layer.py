"""The start of a fast pass. Few embeddings are distinct, so a CPU projects each of them once."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from sudoku_interp.model.devices import runs_eagerly_on_cpu
from sudoku_interp.model.layers import Stream
from sudoku_interp.model.network import Network, PositionIds
from sudoku_interp.model.quick_pass import Start
from sudoku_interp.sudoku.geometry import N_CELLS

#: A text, and a position id for each of its last words. Only those words are run.
Words = tuple[Int[Tensor, "batch text"], PositionIds]
#: Finding the distinct embeddings does not repay for fewer tokens than this.
_FEWEST_TOKENS = 128


def first_layer(
    model: Network, grid: Int[Tensor, "batch 36"] | None, texts: Sequence[Words] = ()
) -> Start:
    """Return what enters the first layer, for the cells of `grid` and then each text's words."""
    parts = [] if grid is None else [model.embed_grid(grid)]
    resid = torch.cat([*parts, *(_embedded(model, *text) for text in texts)], dim=1)
    if resid.is_cpu and torch.is_autocast_enabled("cpu"):
        # A float32 stream would be cast again for every product.
        resid = resid.to(torch.get_autocast_dtype("cpu"))
    has_whole_ids = not any(ids.is_floating_point() for _, ids in texts)
    if runs_eagerly_on_cpu(resid) and has_whole_ids and resid.shape[:2].numel() >= _FEWEST_TOKENS:
        return _projected_once(model, resid, _token_keys(model, grid, texts))
    return Start(0, resid)


def first_layer_with_hooks(
    model: Network, grid: Int[Tensor, "batch 36"] | None, texts: Sequence[Words] = ()
) -> Start:
    """Return the stream of `first_layer`, in a way that shows each token to every site's hook."""
    parts = [] if grid is None else [model.embed_grid(grid)]
    embed = torch.cat([*parts, *(_words(model, *text) for text in texts)], dim=1)
    places = [torch.zeros_like(cells) for cells in parts]
    places += [model.positions.embed(ids).to(embed).expand(len(embed), -1, -1) for _, ids in texts]
    return Start(0, model.hook_embed(embed) + model.hook_pos_embed(torch.cat(places, dim=1)))


def _words(model: Network, text: Int[Tensor, "batch text"], ids: PositionIds) -> Stream:
    # A numeral's embedding may depend on the word before it.
    return model.embed_text(text[:, -ids.shape[1] - 1 :])[:, -ids.shape[1] :]


def _embedded(model: Network, text: Int[Tensor, "batch text"], ids: PositionIds) -> Stream:
    words = _words(model, text, ids)
    return words + model.positions.embed(ids).to(words.dtype)


def _token_keys(
    model: Network, grid: Int[Tensor, "batch 36"] | None, texts: Sequence[Words]
) -> Int[Tensor, "batch pos"]:
    """Return a number for each token. Tokens with the same number have the same embedding."""
    n_rows = 2 * model.cfg.d_vocab
    keys = [] if grid is None else [grid + n_rows * torch.arange(N_CELLS, device=grid.device)]
    keys += [model.embedding_rows(text)[:, -ids.shape[1] :] + n_rows * ids for text, ids in texts]
    return torch.cat(keys, dim=1)


def _projected_once(model: Network, resid: Stream, keys: Int[Tensor, "batch pos"]) -> Start:
    """Project each distinct embedding once, and look the others up. Few are distinct."""
    distinct, rows = keys.flatten().unique(return_inverse=True)
    order = torch.arange(len(rows), device=rows.device)
    first = torch.empty_like(distinct).scatter_reduce(0, rows, order, "amin", include_self=False)
    # oneDNN keeps code for every shape that it has seen, so keep the number of shapes small.
    first = F.pad(first, (0, -len(first) % 32))
    _, block = next(model.each_block())
    tables = block.project(resid.flatten(0, 1).index_select(0, first)[None])
    # Not in bfloat16, since the backward pass adds up a row's gradients one at a time.
    wide = torch.promote_types(resid.dtype, torch.float32)
    looked_up = [x[0].flatten(1).to(wide).index_select(0, rows).to(x.dtype) for x in tables]
    return Start(0, resid, *(x.view(*keys.shape, *tables[0].shape[2:]) for x in looked_up))
