"""Replay the forward and backward passes of an update on a GPU as one captured CUDA graph.

An update is about a thousand small kernels, and Python takes longer to start them than a GPU
takes to run them.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.model.network import Network
from sudoku_interp.training.loss import Batch

Backpropagation = Callable[[Network, list[Batch], bool], Float[Tensor, "task"]]

#: Libraries make their workspaces, and torch compiles, in passes that must precede the capture.
_WARM_UP_PASSES = 2


def _tensors(batches: list[Batch]) -> list[Tensor]:
    return [tensor for batch in batches for tensor in batch if tensor is not None]


class CapturedBackpropagation:
    """Wraps a `backpropagate` that runs the same kernels whenever its batches have the same shapes.

    A replay draws its dropout from the GPU's generator as it then stands, as plain passes do.
    """

    def __init__(self, backpropagate: Backpropagation) -> None:
        self._backpropagate = backpropagate
        self._inputs: list[Tensor] = []

    def __call__(self, model: Network, batches: list[Batch], half: bool) -> Float[Tensor, "task"]:
        """Set the model's gradients, and return the losses."""
        given = _tensors(batches)
        with torch.cuda.device(model.device):
            if [x.shape for x in given] != [x.shape for x in self._inputs]:
                self._capture(model, batches, half)
            for kept, tensor in zip(self._inputs, given, strict=True):
                kept.copy_(tensor)
            self._graph.replay()
        for weight, gradient in self._gradients:
            weight.grad = gradient
        # The next replay overwrites the graph's output.
        return self._losses.clone()

    def _capture(self, model: Network, batches: list[Batch], half: bool) -> None:
        kept = [Batch._make(x if x is None else x.clone() for x in batch) for batch in batches]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        self._graph = torch.cuda.CUDAGraph()
        with torch.random.fork_rng([model.device]):
            with torch.cuda.stream(stream):
                for _ in range(_WARM_UP_PASSES):
                    self._backpropagate(model, kept, half)
                    model.zero_grad()
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._losses = self._backpropagate(model, kept, half)
        self._inputs = _tensors(kept)
        self._gradients = [(weight, weight.grad) for weight in model.parameters()]
