"""Run a grid and several texts about it as one sequence, in which no text sees another."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.model.attention import Bias, Heads
from sudoku_interp.model.block import Block
from sudoku_interp.model.devices import runs_eagerly_on_cpu
from sudoku_interp.model.fast_paths import what_is_changed
from sudoku_interp.model.kv_cache import embed_words, narrowed
from sudoku_interp.model.layers import Stream
from sudoku_interp.model.network import Logits, Network, PositionIds
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.vocabulary import PAD


class Text(NamedTuple):
    words: Int[Tensor, "batch text"]
    ids: PositionIds
    #: The positions in the text whose logits are wanted.
    read: Int[Tensor, "read"]


def read_texts(
    model: Network, grid: Int[Tensor, "batch 36"], texts: Sequence[Text]
) -> Sequence[Float[Tensor, "batch read d_vocab"]]:
    """Return each text's logits at its `read` positions, as if it alone followed the grid."""
    if not torch.compiler.is_compiling() and what_is_changed(model):
        wholes = [_plain_pass(model, grid, text) for text in texts]
        return [logits[:, N_CELLS + text.read] for logits, text in zip(wholes, texts, strict=True)]
    if model.cfg.grid_sees_prompt and len(texts) > 1:
        return [read_texts(model, grid, [text])[0] for text in texts]
    words = [embed_words(model, text.words, text.ids) for text in texts]
    resid = narrowed(torch.cat([model.embed_grid(grid), *words], dim=1))
    spans = list(pairwise(accumulate([N_CELLS, *(text.words.shape[1] for text in texts)])))
    bias = _joined_bias([model.attention_bias(text.words, text.ids) for text in texts], spans)
    read = torch.cat([text.read + start for text, (start, _) in zip(texts, spans, strict=True)])
    batch = max([len(text.ids) for text in texts])
    ids = torch.cat([text.ids.expand(batch, -1) for text in texts], dim=1)
    rotate = rotate_queries = model.rotary_positions(ids)
    for layer, block in model.each_block():
        # Nothing reads the other tokens after the last layer, so they need no queries there.
        if layer == model.cfg.n_layers - 1:
            k, v = block.project(resid, ("k", "v"))
            resid, bias = resid.index_select(1, read), bias.index_select(2, read)
            rotate_queries = model.rotary_positions(ids.index_select(1, read - N_CELLS))
            (q,) = block.project(resid, ("q",))
        elif layer == 0 and runs_eagerly_on_cpu(resid) and not ids.is_floating_point():
            q, k, v = _project_distinct(block, resid, _token_keys(model, grid, texts))
        else:
            q, k, v = block.project(resid)
        resid = block.finish(resid, rotate_queries(q), rotate(k), v, bias)
    logits = model.read_out(resid)
    return logits.split([len(text.read) for text in texts], dim=1)


def _plain_pass(model: Network, grid: Int[Tensor, "batch 36"], text: Text) -> Logits:
    """The text gets back its last position, so that positions mean what they do in `to_tokens`."""
    tokens = F.pad(torch.cat([grid, text.words], dim=1), (0, 1), value=PAD)
    # A model's own `forward` need take position ids only if they are drawn or moved.
    if not model.positions.draws_ids:
        usual = model.positions.ids(len(grid), text.words.shape[1], model.device)
        if usual.shape == text.ids.shape and usual.equal(text.ids):
            return model(tokens)
    return model(tokens, torch.cat([text.ids, text.ids[:, -1:]], dim=1))


def _joined_bias(biases: list[Bias], spans: list[tuple[int, int]]) -> Bias:
    """Return the whole sequence's attention bias, given that of the grid with each text alone."""
    if len(biases) == 1:
        return biases[0]
    lead, length = [max([bias.shape[axis] for bias in biases]) for axis in (0, 1)], spans[-1][1]
    joined = biases[0].new_full((*lead, length, length), -torch.inf)
    joined[..., :N_CELLS, :N_CELLS] = biases[0][..., :N_CELLS, :N_CELLS]
    for bias, (start, end) in zip(biases, spans, strict=True):
        joined[..., start:end, :N_CELLS] = bias[..., N_CELLS:, :N_CELLS]
        joined[..., start:end, start:end] = bias[..., N_CELLS:, N_CELLS:]
    return joined


def _token_keys(
    model: Network, grid: Int[Tensor, "batch 36"], texts: Sequence[Text]
) -> Int[Tensor, "batch pos"]:
    """Return a number for each token. Tokens with the same number have the same embedding."""
    rows = [grid, *(model.embedding_rows(text.words) for text in texts)]
    places = [torch.arange(N_CELLS, device=grid.device), *(text.ids for text in texts)]
    n_rows = 2 * model.cfg.d_vocab
    return torch.cat([row + n_rows * place for row, place in zip(rows, places, strict=True)], dim=1)


def _project_distinct(block: Block, resid: Stream, keys: Int[Tensor, "batch pos"]) -> list[Heads]:
    """Project each distinct embedding once, and look the others up. Few are distinct."""
    distinct, rows = keys.flatten().unique(return_inverse=True)
    order = torch.arange(len(rows), device=rows.device)
    first = torch.empty_like(distinct).scatter_reduce(0, rows, order, "amin", include_self=False)
    # oneDNN keeps code for every shape that it has seen, so keep the number of shapes small.
    first = F.pad(first, (0, -len(first) % 32))
    tables = block.project(resid.flatten(0, 1).index_select(0, first)[None])
    # Not in bfloat16, since the backward pass adds up a row's gradients one at a time.
    wide = torch.promote_types(resid.dtype, torch.float32)
    looked_up = [x[0].flatten(1).to(wide).index_select(0, rows).to(x.dtype) for x in tables]
    return [x.view(*keys.shape, *tables[0].shape[2:]) for x in looked_up]
