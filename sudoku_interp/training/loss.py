"""The loss of one update, as a function of tensors alone, so that it can be compiled."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.model.network import Network, PositionIds
from sudoku_interp.model.prefix import Prefix


class Batch(NamedTuple):
    """One task's examples. Without grids of its own, it takes the previous task's."""

    grid: Int[Tensor, "batch 36"] | None
    text: Int[Tensor, "batch text"]
    ids: PositionIds
    #: The positions whose next token is trained, and the weight of each.
    read: Int[Tensor, "read"]
    weights: Float[Tensor, "read"]


Loss = Callable[[Network, list[Batch]], Float[Tensor, "task"]]


def task_losses(model: Network, batches: list[Batch]) -> Float[Tensor, "task"]:
    losses = []
    for grid, text, ids, read, weights in batches:
        if grid is not None:
            prefix = Prefix.of_grid(model, grid)
        logits, _ = prefix.extend(text[:, :-1], ids, read)
        each = F.cross_entropy(logits.float().mT, text[:, read + 1], reduction="none")
        losses.append((each.mean(dim=0) * weights).sum())
    return torch.stack(losses)


class CompiledLoss:
    """`task_losses` as fused kernels, which a GPU replays as a captured graph.

    Compiling needs a C compiler, and on a GPU Triton. Where it fails, training warns and goes on.
    """

    def __init__(self) -> None:
        self._loss: Loss = torch.compile(task_losses, dynamic=False, mode="reduce-overhead")

    def __call__(self, model: Network, batches: list[Batch]) -> Float[Tensor, "task"]:
        torch.compiler.cudagraph_mark_step_begin()
        try:
            # The next replay overwrites a graph's output.
            return self._loss(model, batches).clone()
        except torch._dynamo.exc.TorchDynamoException as error:
            warnings.warn(f"training goes on uncompiled, and slower: {error}", stacklevel=2)
            self._loss = task_losses
            return task_losses(model, batches)
