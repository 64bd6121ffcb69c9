"""Sparse autoencoders on a site, whose features are sites themselves."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sudoku_interp.engine import statistics
from sudoku_interp.engine.interventions import Intervention
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.sites import Site
from sudoku_interp.errors import check_int
from sudoku_interp.model.devices import send
from sudoku_interp.plotting import style

_VERSIONS = ("original", "reconstructed", "untrained autoencoder", "mean ablation")
#: Each autoencoder's arrays as they were when they were sent to a device, and the tensors there.
_SENT: WeakKeyDictionary[Any, dict[Any, tuple[np.ndarray, Tensor]]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Features(Result):
    """A top-k sparse autoencoder on one site. Opening and using it needs no SAELens."""

    #: The fields of the site that it was trained on.
    trained_on: dict[str, Any]
    #: How many features are active at a token, at most.
    k: int
    W_enc: Float[np.ndarray, "width feature"]
    b_enc: Float[np.ndarray, "feature"]
    W_dec: Float[np.ndarray, "feature width"]
    b_dec: Float[np.ndarray, "width"]
    #: In the test: the share of tokens at which each feature is active, and its mean there.
    frequency: Float[np.ndarray, "feature"]
    strength: Float[np.ndarray, "feature"]
    #: About the test's own mean.
    variance_explained: float
    #: The logit difference toward the right answer as it is, reconstructed, and under each control.
    margins: Float[np.ndarray, "version n"]
    puzzles: statistics.Puzzles

    @property
    def width(self) -> int:
        return len(self.b_dec)

    @torch.inference_mode(False)
    def _weight(self, name: str, like: Tensor) -> Tensor:
        """Return an array on the device of `like`. It is sent again only if it has been changed."""
        sent = _SENT.setdefault(self, {})
        key = name, like.device, like.dtype
        if key not in sent or not np.array_equal(sent[key][0], getattr(self, name)):
            array = getattr(self, name).copy()
            sent[key] = array, send(array, like.device).to(like.dtype)
        return sent[key][1]

    def encode(self, x: Float[Tensor, "*lead width"]) -> Float[Tensor, "*lead feature"]:
        """Return every feature's activation."""
        W_enc, b_enc, b_dec = (self._weight(name, x) for name in ("W_enc", "b_enc", "b_dec"))
        inputs = (x - b_dec) @ W_enc + b_enc
        values, indices = inputs.topk(self.k, dim=-1)
        return torch.zeros_like(inputs).scatter(-1, indices, values.relu())

    def decode(self, features: Float[Tensor, "*lead feature"]) -> Float[Tensor, "*lead width"]:
        return features @ self._weight("W_dec", features) + self._weight("b_dec", features)

    def direction(self, feature: int, like: Tensor) -> Float[Tensor, "width"]:
        """Return what a feature writes when its activation is 1, on the device of `like`."""
        return self._weight("W_dec", like)[feature].clone()

    def site(self, feature: int, role: str | None = None) -> Site:
        """Return one feature as a site. Changing it leaves the reconstruction's error in place."""
        feature = check_int("feature", feature, 0, len(self.W_dec) - 1)
        where: dict[str, Any] = self.trained_on | ({"role": role} if role else {})
        return Site(**where, feature=feature, autoencoder=self)

    def reconstruct(self) -> Intervention:
        """Return an intervention that replaces the site with its reconstruction."""
        return _Reconstruction(self)

    @property
    def lost(self) -> pd.DataFrame:
        """The logit difference, in logits, that the reconstruction and each control lose."""
        bounds = statistics.mean_interval(self.margins[0] - self.margins, self.puzzles)
        columns = dict(zip(("lost", "low", "high"), bounds, strict=True))
        kept = self.margins.mean(axis=1)
        return pd.DataFrame({"version": _VERSIONS, "logit_difference": kept, **columns})

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each feature, with how often it is active and how strongly."""
        columns = {"frequency": self.frequency, "strength": self.strength}
        return pd.DataFrame({"feature": range(len(self.W_dec)), **columns})

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Draw the logit difference that is left, and how often the features are active."""
        figure = style.new_figure(9, 3.0, ax)
        kept, counts = figure.subplots(1, 2)
        colours = [style.INK, style.TRAINED, style.FAINT, style.FAINT]
        bars = kept.barh(_VERSIONS, self.margins.mean(axis=1), color=colours)
        kept.bar_label(bars, fmt="%.1f", padding=3, size=9)
        kept.set(xlabel="logit difference toward the right answer", ylim=(3.6, -0.6), xmargin=0.15)
        alive = self.frequency[self.frequency > 0]
        counts.hist(
            alive, np.geomspace(alive.min(initial=0.01), 1, 20).tolist(), color=style.TRAINED
        )
        counts.set(xscale="log", xlabel="share of tokens at which it is active", ylabel="features")
        counts.set_title(f"{len(alive)} of {len(self.W_dec)} features are ever active", size=10)
        kept.set_title(f"{self.variance_explained:.0%} of the variance is explained", size=10)
        figure.suptitle(f"Features of {Site(**self.trained_on)}", size=11, parse_math=False)
        return style.whole(figure)


class _Reconstruction(Intervention):
    """Replace a site's activation with its reconstruction, which treats each token by itself."""

    def __init__(self, features: Features) -> None:
        self.site = Site(**features.trained_on)
        self.features = features

    @property
    def action(self) -> str:
        return "reconstructed"

    def _changed(self, batch: Tensor) -> Tensor:
        return self.features.decode(self.features.encode(batch))
