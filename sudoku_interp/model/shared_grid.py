"""Run a grid and several texts about it as one sequence, in which no text sees another."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.model.attention import Bias
from sudoku_interp.model.fast_paths import what_is_changed
from sudoku_interp.model.first_layer import first_layer
from sudoku_interp.model.network import Logits, Network, PositionIds
from sudoku_interp.model.quick_pass import run_layers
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
    if model.cfg.grid_sees_prompt:
        return [_shared_pass(model, grid, [text])[0] for text in texts]
    return _shared_pass(model, grid, texts)


def _shared_pass(
    model: Network, grid: Int[Tensor, "batch 36"], texts: Sequence[Text]
) -> Sequence[Float[Tensor, "batch read d_vocab"]]:
    spans = list(pairwise(accumulate([N_CELLS, *(text.words.shape[1] for text in texts)])))
    bias = _joined_bias([model.attention_bias(text.words, text.ids) for text in texts], spans)
    read = torch.cat([text.read + start for text, (start, _) in zip(texts, spans, strict=True)])
    batch = max([len(text.ids) for text in texts])
    ids = torch.cat([text.ids.expand(batch, -1) for text in texts], dim=1)
    start = first_layer(model, grid, [(text.words, text.ids) for text in texts])
    logits = run_layers(model, start, bias, model.rotary_positions(ids), read)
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
    lead = [max([bias.shape[axis] for bias in biases]) for axis in (0, 1)]
    length = spans[-1][1]
    joined = biases[0].new_full((*lead, length, length), -torch.inf)
    joined[..., :N_CELLS, :N_CELLS] = biases[0][..., :N_CELLS, :N_CELLS]
    for bias, (start, end) in zip(biases, spans, strict=True):
        joined[..., start:end, :N_CELLS] = bias[..., N_CELLS:, :N_CELLS]
        joined[..., start:end, start:end] = bias[..., N_CELLS:, N_CELLS:]
    return joined
