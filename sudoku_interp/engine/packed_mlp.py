"""The MLP of a pack on a CPU, without the neurons that cannot fire.

Most patches move most tokens only a little, so one token's inputs lie close together across the
variants. A neuron's input changes by at most the length of its weights times that distance. One
that is further than this below zero stays off, and leaving it out changes nothing.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.engine.packed_attention import take
from sudoku_interp.model.affine import affine
from sudoku_interp.model.devices import runs_eagerly_on_cpu
from sudoku_interp.model.layers import MLP, Stream

#: Picking out a token's neurons takes one thread about as long as this many multiplications,
_SETUP = 1_500_000
#: and as long again as running those neurons for this many variants.
_COPYING = 32
#: How many numbers of neurons are tried for each token.
_CHOICES = 32
#: The whole MLP takes this many tokens at once, so that its neurons stay in the processor's cache.
_CHUNK = 1024


class PackedMLP:
    """Gives what `mlp` does. Tokens at one position of a row are variants of each other."""

    def __init__(self, mlp: MLP) -> None:
        self.mlp = mlp

    def __call__(self, positions: Int[np.ndarray, "token"], x: Stream) -> Stream:
        if not runs_eagerly_on_cpu(x):
            return self.mlp(x)
        rows = x.flatten(0, 1)
        setup = _SETUP * torch.get_num_threads() ** 2 / (2 * x.shape[-1])
        fewest = _COPYING + 2 * setup / len(self.mlp.b_in)
        # Half precision is too coarse for the distances.
        if x.element_size() < 4 or np.bincount(positions).max() <= fewest:
            return torch.cat([self.mlp(some) for some in rows.split(_CHUNK)]).view(x.shape)
        found = torch.empty_like(rows)
        is_done = np.zeros(len(rows), dtype=bool)
        for tokens, neurons in self._near_tokens(positions, x, setup):
            is_done[tokens] = True
            index = torch.from_numpy(tokens)
            found.index_copy_(0, index, self._only(neurons, rows.index_select(0, index)))
        for index in torch.from_numpy(np.flatnonzero(~is_done)).split(_CHUNK):
            found.index_copy_(0, index, self.mlp(rows.index_select(0, index)))
        return found.view(x.shape)

    @cached_property
    def _readers(self) -> Float[Tensor, "d_mlp d_model"]:
        return self.mlp.W_in.T.contiguous()

    @cached_property
    def _lengths(self) -> Float[Tensor, "d_mlp"]:
        return self._readers.square().sum(dim=1).sqrt().clamp(min=1e-12)

    def _only(self, neurons: Int[np.ndarray, "neuron"], x: Float[Tensor, "n d_model"]) -> Tensor:
        mlp = self.mlp
        index = torch.from_numpy(neurons)
        post = F.linear(x, self._readers.index_select(0, index), mlp.b_in.index_select(0, index))
        return torch.addmm(mlp.b_out, post.relu_(), mlp.W_out.index_select(0, index))

    def _near_tokens(
        self, positions: Int[np.ndarray, "token"], x: Stream, setup: float
    ) -> Iterator[tuple[Int[np.ndarray, "near"], Int[np.ndarray, "neuron"]]]:
        """Yield tokens that lie close together, with the neurons that can fire at any of them."""
        _, each, counts = np.unique(positions, return_inverse=True, return_counts=True)
        starts = counts.cumsum() - counts
        steps = counts[:, None] * np.arange(1, 6, 2) // 6
        samples = torch.from_numpy(np.argsort(each, kind="stable")[starts[:, None] + steps])
        # The median of three variants, so that one which has moved far does not pull the centre.
        first, second, third = take(x, samples).flatten(0, 1).unbind(dim=1)
        centres = third.clamp(first.minimum(second), first.maximum(second))
        groups = (np.arange(len(x))[:, None] * len(counts) + each).ravel()
        offsets = centres.index_select(0, torch.from_numpy(groups)).sub_(x.flatten(0, 1))
        distances = offsets.norm(dim=1).numpy()
        margins = affine(centres, self.mlp.W_in, self.mlp.b_in).div_(-self._lengths).numpy()
        radii = _best_radii(margins, distances, groups, setup)
        near = np.flatnonzero(distances <= radii[groups])
        near = near[np.argsort(groups[near], kind="stable")]
        used, firsts = np.unique(groups[near], return_index=True)
        for group, tokens in zip(used, np.split(near, firsts)[1:], strict=True):
            yield tokens, np.flatnonzero(~(margins[group] >= radii[group]))


def _best_radii(
    margins: Float[np.ndarray, "group d_mlp"],
    distances: Float[np.ndarray, "token"],
    groups: Int[np.ndarray, "token"],
    setup: float,
) -> Float[np.ndarray, "group"]:
    """Return how far from each centre to go with fewer neurons, or minus infinity for not at all.

    `margins` says how far from its centre a token must be before each neuron can fire.
    """
    n_groups, d_mlp = margins.shape
    n_neurons = np.arange(0, d_mlp, -(-d_mlp // _CHOICES))
    radii = np.sort(margins, axis=1)[:, n_neurons]
    needed = (distances[:, None] > radii[groups]).sum(axis=1)
    width = len(n_neurons) + 1
    n_near = np.bincount(groups * width + needed, minlength=n_groups * width).reshape(-1, width)
    saved = n_near.cumsum(axis=1)[:, :-1] * (d_mlp - n_neurons) - _COPYING * n_neurons - setup
    best = radii[np.arange(n_groups), saved.argmax(axis=1)]
    return np.where(saved.max(axis=1) > 0, best, -np.inf)
