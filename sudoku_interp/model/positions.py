"""How text tokens learn where they stand. Cells have rows and columns instead."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from sudoku_interp.errors import InputError
from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.model.devices import runs_eagerly_on_cpu, send
from sudoku_interp.registry import Registry
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.sudoku.puzzles import CELL_BITS, scrambled
from sudoku_interp.tasks.vocabulary import EOS, MAX_TEXT


class Positions(nn.Module):
    """A scheme that tells nothing. A subclass overrides any method, and may hold weights."""

    #: Whether `bias` covers the cells too. They then have the ids -36 to -1, in reading order.
    biases_cells = False
    #: Whether the ids are random. In eval mode they then come from `of_puzzles`.
    draws_ids = False

    def __init__(self, cfg: SudokuConfig) -> None:
        super().__init__()
        self.cfg = cfg

    def ids(self, batch: int, length: int, device: torch.device) -> Int[Tensor, "#batch text"]:
        """The position ids of a text for which none are given."""
        return torch.arange(length, device=device)[None]

    def of_puzzles(
        self, tokens: Int[Tensor, "batch pos"], length: int | None = None
    ) -> Int[Tensor, "batch max_text"] | None:
        """Return the ids that each puzzle draws in eval mode, or None if the scheme draws none.

        They cover the longest text. `length` is that of the complete texts, if `tokens` lack it.
        """
        return None

    def embed(self, ids: Int[Tensor, "#batch text"]) -> Float[Tensor, "#batch text d_model"]:
        """Return what to add to each word's embedding."""
        return torch.zeros(*ids.shape, self.cfg.d_model, device=ids.device)

    def bias(
        self, queries: Int[Tensor, "#batch query"], keys: Int[Tensor, "#batch key"]
    ) -> Float[Tensor, "#batch head query key"] | None:
        """What to add to the attention scores between text tokens."""
        return None

    def rotate(
        self, x: Float[Tensor, "batch text head d_head"], ids: Int[Tensor, "batch text"]
    ) -> Float[Tensor, "batch text head d_head"]:
        """Return the text's queries or keys as attention should compare them."""
        return x

    @classmethod
    def _register(cls, name: str) -> type["Positions"]:
        return SCHEMES.add(name, cls)


class Sinusoidal(Positions):
    def embed(self, ids: Int[Tensor, "#batch text"]) -> Float[Tensor, "#batch text d_model"]:
        exponents = torch.arange(0, self.cfg.d_model, 2, device=ids.device) / self.cfg.d_model
        angles = ids[..., None] / 10_000**exponents
        return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


class SortedRandomLabels(Sinusoidal):
    """Sinusoids of sorted labels, drawn afresh for each text in training.

    In eval mode a puzzle always draws the same ones. So no result rests on one lucky draw, and
    twins and rotations share their labels.
    """

    draws_ids = True
    #: Whether a text draws as many labels as it has words, and not as many as the longest has.
    follows_length = False

    def ids(self, batch: int, length: int, device: torch.device) -> Int[Tensor, "#batch text"]:
        keys = torch.rand(batch, self.cfg.srl_labels, device="cpu")
        # Training never feeds a text's last word in.
        return send(self._lowest(keys, min(length + 1, MAX_TEXT))[:, :length], device)

    def of_puzzles(
        self, tokens: Int[Tensor, "batch pos"], length: int | None = None
    ) -> Int[Tensor, "batch max_text"]:
        grid = tokens[:, :N_CELLS]
        puzzles = ((grid > 0) * send(CELL_BITS, grid.device)).sum(dim=1, keepdim=True)
        labels = torch.arange(self.cfg.srl_labels, device=grid.device)
        keys = scrambled(scrambled(scrambled(puzzles) + self.cfg.srl_seed) + labels)
        if length is None and self.follows_length:
            return self._lowest(keys, _lengths(tokens[:, N_CELLS:]))
        return self._lowest(keys, length or MAX_TEXT)

    def _lowest(self, keys: Tensor, length: Tensor | int) -> Int[Tensor, "batch max_text"]:
        """Return the labels with the lowest keys, sorted. The last one repeats after the text."""
        labels = keys.argsort(dim=1)[:, :MAX_TEXT]
        if self.follows_length:
            is_spare = torch.arange(MAX_TEXT, device=keys.device) >= length
            last = labels.masked_fill(is_spare, 0).amax(dim=1, keepdim=True)
            labels = torch.where(is_spare, last, labels)
        return labels.sort(dim=1).values


def _lengths(text: Int[Tensor, "batch text"]) -> Int[Tensor, "batch 1"]:
    is_unfinished = (text == EOS).cumsum(dim=1) == 0
    if is_unfinished[:, -1].any():
        raise InputError(
            "learned labels depend on a text's whole length, and a text here has no <EOS>. "
            "Give whole sequences, or position_ids=model.position_ids(whole)[:, :words]."
        )
    return is_unfinished.sum(dim=1, keepdim=True) + 1


class LearnedSortedLabels(SortedRandomLabels):
    """Sorted labels with a learned embedding each. A text draws as many labels as it has words."""

    follows_length = True

    def __init__(self, cfg: SudokuConfig) -> None:
        super().__init__(cfg)
        self.W_pos = nn.Parameter(torch.randn(cfg.srl_labels, cfg.d_model))

    def embed(self, ids: Int[Tensor, "#batch text"]) -> Float[Tensor, "#batch text d_model"]:
        # Reading the values of a GPU tensor would make every forward pass wait for the device.
        if runs_eagerly_on_cpu(ids) and ((ids < 0) | (ids >= len(self.W_pos))).any():
            raise InputError(f"learned labels take position ids from 0 to {len(self.W_pos) - 1}.")
        return F.embedding(ids, self.W_pos)


class ALiBi(Positions):
    def bias(
        self, queries: Int[Tensor, "#batch query"], keys: Int[Tensor, "#batch key"]
    ) -> Float[Tensor, "#batch head query key"]:
        heads = torch.arange(1, self.cfg.n_heads + 1, device=keys.device)
        slopes = self.cfg.alibi_scale * 2 ** (-8 * heads / self.cfg.n_heads)
        distance = (queries[:, None, :, None] - keys[:, None, None, :]).abs()
        return -slopes[:, None, None] * distance


class WholeSequenceALiBi(ALiBi):
    """ALiBi as a language model has it, which counts the cells as the first 36 tokens."""

    biases_cells = True


class Rotary(Positions):
    """Rotary positions (Su et al. 2021). The cells are not rotated, so they stand at position 0."""

    def __init__(self, cfg: SudokuConfig) -> None:
        super().__init__(cfg)
        if cfg.d_head % 2:
            raise InputError(f"rotary positions need heads of an even width, not {cfg.d_head}.")

    def rotate(
        self, x: Float[Tensor, "batch text head d_head"], ids: Int[Tensor, "batch text"]
    ) -> Float[Tensor, "batch text head d_head"]:
        exponents = torch.arange(0, self.cfg.d_head, 2, device=ids.device) / self.cfg.d_head
        angles = ids[..., None, None] / 10_000**exponents
        (first, second), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


SCHEMES: Registry[type[Positions]] = Registry(
    "position scheme",
    {
        "sinusoidal": Sinusoidal,
        "alibi": ALiBi,
        "alibi-whole": WholeSequenceALiBi,
        "srl": SortedRandomLabels,
        "srl-learned": LearnedSortedLabels,
        "rotary": Rotary,
        "none": Positions,
    },
)
