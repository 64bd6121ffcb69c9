"""Tools for setting a model's weights by construction: named features, heads and neurons."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

WIDTH, D_HEAD, WAVES = 256, 26, 11
#: A feature's size dwarfs the sinusoids that share its axis. A constant pair dwarfs the features
#: in turn, so that every norm divides by the same number.
UNIT, ANCHOR = 1e4, 1e7
#: Attention scores are multiplied by this, so that every head attends at 0% or 100%.
SHARP = 40.0

Vector = Float[np.ndarray, "d_model"]
#: What a neuron reads, its bias, and what it writes.
Neuron = tuple[Any, float, Any]


class Weights:
    """A model's weights, with an axis of the stream for each named feature.

    The first axes are left to the sinusoids of the positions.
    """

    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self.values = {name: np.zeros(shape) for name, shape in shapes.items()}
        self._axes: dict[tuple[Any, ...], int] = {
            (name, i): first + i for name, first in (("row", 40), ("column", 128)) for i in range(6)
        }
        self._free = [axis for axis in range(46, WIDTH - 4) if axis not in self._axes.values()]

    def write(self, *name: Any) -> Vector:
        if name not in self._axes:
            self._axes[name] = self._free.pop(0)
        return UNIT * np.eye(1, WIDTH, self._axes[name])[0]

    def read(self, *name: Any) -> Vector:
        return _against_zero(self.write(*name) / UNIT**2)

    def head(
        self,
        layer: int,
        head: int,
        terms: Sequence[tuple[Any, Any]],
        copies: Sequence[tuple[Any, Any]],
    ) -> None:
        """Set a head whose score sums query times key over `terms`. A number is a constant query.

        Each of `copies` is what the head reads where it attends, and what it writes for that.
        """
        names = ("W_Q", "b_Q", "W_K", "W_V", "W_O")
        own = {name: self.values[f"blocks.{layer}.attn.{name}"][head] for name in names}
        for slot, (query, key) in enumerate(terms):
            own["W_K"][:, slot] = key
            own["b_Q" if np.isscalar(query) else "W_Q"][..., slot] = query * SHARP * D_HEAD**0.5
        for slot, (source, target) in enumerate(copies):
            own["W_V"][:, slot] = source
            own["W_O"][slot] = target

    def neurons(self, layer: int, neurons: Iterable[Neuron]) -> None:
        W_in, b_in, W_out = (
            self.values[f"blocks.{layer}.mlp.{name}"] for name in ("W_in", "b_in", "W_out")
        )
        for index, neuron in enumerate(neurons):
            W_in[:, index], b_in[index], W_out[index] = neuron


def _against_zero(vector: Vector) -> Vector:
    """The slowest sine is all but zero, so its axis cancels the mean that a norm subtracts."""
    return vector - vector.sum() * np.eye(1, WIDTH, WIDTH - 4)[0]


def wave_readers() -> Float[np.ndarray, "wave d_model"]:
    """Return what reads the sines and cosines of the fastest frequencies."""
    return np.array([_against_zero(row) for row in np.eye(2 * WAVES, WIDTH)])


def angles(position: int) -> Float[np.ndarray, "frequency"]:
    return position / 10_000 ** (np.arange(WAVES) * 2 / WIDTH)


def waves_at(position: int) -> Float[np.ndarray, "wave"]:
    return np.column_stack([np.sin(angles(position)), np.cos(angles(position))]).ravel()
