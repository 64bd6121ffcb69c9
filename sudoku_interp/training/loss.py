"""The loss of one update, as a function of tensors alone, so that it can be compiled."""

import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.model.network import Network, PositionIds
from sudoku_interp.model.shared_grid import Text, read_texts

#: The largest residual stream of one pass on a CPU. More would take more memory and no less time.
_CPU_STREAM_BYTES = 1_600_000


class Batch(NamedTuple):
    """One task's examples. Without grids of its own, it takes the previous task's."""

    grid: Int[Tensor, "batch 36"] | None
    text: Int[Tensor, "batch text"]
    ids: PositionIds
    #: The positions whose next token is trained, and the weight of each.
    read: Int[Tensor, "read"]
    weights: Float[Tensor, "read"]

    def rows(self, at: slice) -> "Batch":
        grid = None if self.grid is None else self.grid[at]
        ids = self.ids if len(self.ids) == 1 else self.ids[at]
        return self._replace(grid=grid, text=self.text[at], ids=ids)


def _by_grid(batches: list[Batch]) -> list[tuple[Tensor, list[Batch]]]:
    groups: list[tuple[Tensor, list[Batch]]] = []
    for batch in batches:
        if batch.grid is not None:
            groups.append((batch.grid, []))
        groups[-1][1].append(batch)
    return groups


def task_losses(model: Network, batches: list[Batch]) -> Float[Tensor, "task"]:
    """Return each task's mean loss. Tasks that share their grids take one pass together."""
    losses = []
    for grid, group in _by_grid(batches):
        texts = [Text(batch.text[:, :-1], batch.ids, batch.read) for batch in group]
        for batch, logits in zip(group, read_texts(model, grid, texts), strict=True):
            targets = batch.text[:, batch.read + 1]
            each = F.cross_entropy(logits.float().mT, targets, reduction="none")
            losses.append((each.mean(dim=0) * batch.weights).sum())
    return torch.stack(losses)


def _autocast(model: Network, half: bool) -> torch.autocast:
    # Inside another autocast context, the cache would keep copies of the weights across updates.
    return torch.autocast(model.device.type, torch.bfloat16, enabled=half, cache_enabled=False)


def backpropagate(model: Network, batches: list[Batch], half: bool) -> Float[Tensor, "task"]:
    """Add the gradient of the summed `task_losses` to the model's weights, and return the losses.

    `half` turns on bfloat16 autocast. A CPU takes a few examples at a time, so that their
    activations stay in its caches.
    """
    losses = []
    for grid, group in _by_grid(batches):
        n, length = len(grid), grid.shape[1] + sum(batch.text.shape[1] for batch in group)
        stream_bytes = n * length * model.cfg.d_model * (2 if half else 4)
        n_parts = -(-stream_bytes // _CPU_STREAM_BYTES) if grid.is_cpu else 1
        size, parts = -(-n // n_parts), []
        for start in range(0, n, size):
            some = [batch.rows(slice(start, start + size)) for batch in group]
            with _autocast(model, half):
                part = task_losses(model, some) * (len(some[0].text) / n)
            part.sum().backward()
            parts.append(part.detach())
        losses.append(torch.stack(parts).sum(dim=0))
    return torch.cat(losses)


class CompiledBackpropagation:
    """`backpropagate` as fused kernels.

    Compiling needs a C compiler, and on a GPU Triton. Where it fails, training warns and goes on.
    """

    def __init__(self) -> None:
        self._losses = torch.compile(task_losses, dynamic=False)
        self.failed = False

    def __call__(self, model: Network, batches: list[Batch], half: bool) -> Float[Tensor, "task"]:
        """The model's gradients must be empty, since a failed attempt clears them."""
        if self.failed:
            return backpropagate(model, batches, half)
        try:
            with _autocast(model, half):
                losses = self._losses(model, batches)
            # The backward pass compiles when it first runs, and its errors have no common class.
            losses.sum().backward()
            return losses.detach()
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        model.zero_grad()
        # An error that had nothing to do with compiling is raised again here.
        losses = backpropagate(model, batches, half)
        self.failed = True
        warnings.warn(f"training goes on uncompiled, and slower. {reason}", stacklevel=2)
        return losses
