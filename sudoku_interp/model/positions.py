"""How text tokens learn where they stand. Cells have rows and columns instead."""

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.tasks.vocabulary import MAX_TEXT


class Positions(nn.Module):
    """A scheme that tells nothing. Subclasses override any of its three methods."""

    def __init__(self, cfg: SudokuConfig) -> None:
        super().__init__()
        self.cfg = cfg

    def ids(self, batch: int, length: int, device: torch.device) -> Int[Tensor, "#batch text"]:
        """The position ids of a text for which none are given."""
        return torch.arange(length, device=device)[None]

    def embed(self, ids: Int[Tensor, "#batch text"]) -> Float[Tensor, "#batch text d_model"]:
        return torch.zeros(*ids.shape, self.cfg.d_model, device=ids.device)

    def bias(
        self, queries: Int[Tensor, "#batch query"], keys: Int[Tensor, "#batch key"]
    ) -> Float[Tensor, "#batch head query key"] | None:
        """What to add to the attention scores between text tokens."""
        return None


class Sinusoidal(Positions):
    def embed(self, ids: Int[Tensor, "#batch text"]) -> Float[Tensor, "#batch text d_model"]:
        exponents = torch.arange(0, self.cfg.d_model, 2, device=ids.device) / self.cfg.d_model
        angles = ids[..., None] / 10_000**exponents
        return rearrange(
            [angles.sin(), angles.cos()], "wave batch pos freq -> batch pos (freq wave)"
        )


class SortedRandomLabels(Sinusoidal):
    """Sinusoids of sorted labels: drawn for each text in training, and fixed in eval mode."""

    def draw(self, batch: int, seed: int | None = None) -> Int[Tensor, "batch max_text"]:
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        keys = torch.rand(batch, self.cfg.srl_labels, generator=generator, device="cpu")
        return keys.argsort(dim=1)[:, :MAX_TEXT].sort(dim=1).values

    def ids(self, batch: int, length: int, device: torch.device) -> Int[Tensor, "#batch text"]:
        labels = self.draw(batch) if self.training else self.draw(1, self.cfg.srl_seed)
        return labels[:, :length].to(device, non_blocking=True)


class ALiBi(Positions):
    def bias(
        self, queries: Int[Tensor, "#batch query"], keys: Int[Tensor, "#batch key"]
    ) -> Float[Tensor, "#batch head query key"]:
        heads = torch.arange(1, self.cfg.n_heads + 1, device=keys.device)
        slopes = self.cfg.alibi_scale * 2 ** (-8 * heads / self.cfg.n_heads)
        distance = (queries[:, None, :, None] - keys[:, None, None, :]).abs()
        return -slopes[:, None, None] * distance


SCHEMES: dict[str, type[Positions]] = {
    "sinusoidal": Sinusoidal,
    "alibi": ALiBi,
    "srl": SortedRandomLabels,
}
