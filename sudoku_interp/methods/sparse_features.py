"""Sparse autoencoders on a site, trained by SAELens, whose features are sites themselves."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sudoku_interp.engine import statistics
from sudoku_interp.engine.interventions import Intervention, Replace
from sudoku_interp.engine.measure import activations, by_metric, measure
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.sites import Site, vector_width
from sudoku_interp.errors import InputError, check_int, check_type
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.hooks import check_model, own_modes
from sudoku_interp.plotting import style
from sudoku_interp.tasks.batch import AnyProblems
from sudoku_interp.tasks.subjects import Subjects
from sudoku_interp.tasks.twins import Twins

_BATCH, _LEARNING_RATE = 256, 3e-3
_VERSIONS = ("original", "reconstructed", "untrained autoencoder", "mean ablation")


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
    variance_explained: float
    #: The logit difference toward the right answer as it is, reconstructed, and under each control.
    margins: Float[np.ndarray, "version n"]
    puzzles: statistics.Puzzles

    @property
    def width(self) -> int:
        return len(self.b_dec)

    @cached_property
    def _tensors(self) -> dict[Any, list[Tensor]]:
        return {}

    def _weights(self, like: Tensor) -> list[Tensor]:
        if (key := (like.device, like.dtype)) not in self._tensors:
            arrays = self.W_enc, self.b_enc, self.W_dec, self.b_dec
            with torch.inference_mode(False):
                self._tensors[key] = [torch.tensor(a, device="cpu").to(like) for a in arrays]
        return self._tensors[key]

    def encode(self, x: Float[Tensor, "*lead width"]) -> Float[Tensor, "*lead feature"]:
        """Return every feature's activation."""
        W_enc, b_enc, _, b_dec = self._weights(x)
        inputs = (x - b_dec) @ W_enc + b_enc
        values, indices = inputs.topk(self.k, dim=-1)
        return torch.zeros_like(inputs).scatter(-1, indices, values.relu())

    def decode(self, features: Float[Tensor, "*lead feature"]) -> Float[Tensor, "*lead width"]:
        _, _, W_dec, b_dec = self._weights(features)
        return features @ W_dec + b_dec

    def direction(self, feature: int, like: Tensor) -> Float[Tensor, "width"]:
        """Return what a feature writes when its activation is 1, on the device of `like`."""
        return self._weights(like)[2][feature]

    def site(self, feature: int, role: str | None = None) -> Site:
        """Return one feature as a site. Changing it leaves the reconstruction's error in place."""
        feature = check_int("feature", feature, 0, len(self.W_dec) - 1)
        where: dict[str, Any] = self.trained_on | ({"role": role} if role else {})
        return Site(**where, feature=feature, autoencoder=self)

    def reconstruct(self) -> Intervention:
        """Return an intervention that replaces the site with its reconstruction."""

        def reconstructed(x: Tensor) -> Tensor:
            return self.decode(self.encode(x))

        return Intervention(Site(**self.trained_on), reconstructed)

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


def _tokens(
    model: HookedSudokuTransformer, problems: AnyProblems | Twins, site: Site
) -> Float[Tensor, "token width"]:
    values = activations(model, problems, site).cpu().float().flatten(0, -2)
    return values[~values[:, 0].isnan()]


def _train(
    data: Float[Tensor, "token width"], count: int, k: int, steps: int, device: torch.device
) -> list[dict[str, np.ndarray]]:
    """Return the autoencoder's weights after training and before it, in the data's own units."""
    try:
        from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
        from sae_lens.config import SAETrainerConfig
        from sae_lens.training.sae_trainer import SAETrainer
    except ImportError:
        raise InputError('train_features needs SAELens: pip install ".[ecosystem]".') from None
    centre = data.mean(dim=0)
    if not (scale := (data - centre).square().mean().sqrt()):
        raise InputError("this site has the same activation at every token, so it has no features.")
    data = (data - centre) / scale
    config = TopKTrainingSAEConfig(
        d_in=data.shape[1], d_sae=count, k=k, rescale_acts_by_decoder_norm=False
    )
    autoencoder = TopKTrainingSAE(config).to(device)

    def weights() -> dict[str, np.ndarray]:
        own = {name: weight.detach().cpu() for name, weight in autoencoder.named_parameters()}
        own |= {"W_enc": own["W_enc"] / scale, "W_dec": own["W_dec"] * scale}
        own["b_dec"] = own["b_dec"] * scale + centre
        return {name: weight.contiguous().numpy().copy() for name, weight in own.items()}

    before = weights()
    rates = {"lr": _LEARNING_RATE, "lr_end": _LEARNING_RATE / 10}
    settings = SAETrainerConfig(
        steps * _BATCH, train_batch_size_samples=_BATCH, device=str(device), **rates
    )
    batches = iter(lambda: data[torch.randint(len(data), (_BATCH,))].to(device), None)
    SAETrainer(settings, autoencoder, batches).fit()
    return [weights(), before]


def train_features(
    model: HookedSudokuTransformer,
    site: Site,
    problems: AnyProblems | Twins,
    test: AnyProblems | Twins,
    *,
    features: int = 256,
    k: int = 16,
    steps: int = 1000,
    seed: int = 0,
) -> Features:
    """Train a top-k sparse autoencoder on a site's tokens in `problems`, and measure it on `test`.

    The site is a stream, an MLP or one head. Twins are read at their own lines, and other problems
    at the first. The controls are the same autoencoder before training, and mean ablation.
    This needs SAELens, which the `ecosystem` extra installs.
    """
    check_model(model)
    check_type("site", site, Site)
    site.check(model)
    vector_width(model, site, "features lie")
    k = check_int("k", k, 1, check_int("the number of features", features, 1))
    data, fresh = _tokens(model, problems, site), _tokens(model, test, site)
    with own_modes(model.device, grad=True), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(check_int("the seed", seed, 0))
        found = _train(data, int(features), k, check_int("steps", steps, 1), model.device)
    unmeasured: Any = dict.fromkeys(("frequency", "strength", "variance_explained", "margins"))
    pairs = Subjects.of(test).pairs
    trained, untrained = (
        Features(site.fields(), k, **(unmeasured | weights), puzzles=pairs.puzzles)
        for weights in found
    )
    versions = trained.reconstruct(), untrained.reconstruct(), Replace(site, data.mean(dim=0))
    differences = measure(model, pairs, [(each,) for each in versions], by_metric(None))
    with own_modes(fresh.device):
        active = trained.encode(fresh)
        error = (trained.decode(active) - fresh).square().sum()
    counts = (active > 0).sum(dim=0)
    return replace(
        trained,
        frequency=(counts / len(fresh)).numpy(),
        strength=(active.sum(dim=0) / counts.clamp(min=1)).numpy(),
        variance_explained=float(1 - error / (fresh - data.mean(dim=0)).square().sum()),
        margins=np.where(pairs.answers, -differences, differences),
    )
