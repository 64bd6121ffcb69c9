"""`train_features`: fit a sparse autoencoder to a site with SAELens, and measure it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.engine.interventions import Replace
from sudoku_interp.engine.measure import activations, measure
from sudoku_interp.engine.metrics import Scorer
from sudoku_interp.engine.runner import in_batches
from sudoku_interp.engine.sites import Site, vector_width
from sudoku_interp.errors import InputError, check_int, check_type
from sudoku_interp.extras.sparse_features import Features
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.model.memory import room_in_half
from sudoku_interp.model.modes import own_modes, seeded
from sudoku_interp.sudoku.puzzles import require_fresh
from sudoku_interp.tasks.batch import AnyProblems
from sudoku_interp.tasks.problems_or_twins import Subjects
from sudoku_interp.tasks.twins import Twins

_BATCH, _LEARNING_RATE = 256, 3e-3

Vectors = Float[Tensor, "token width"]
Measures = Callable[[Vectors], tuple[Tensor, ...]]


class _Tokens:
    """A site's tokens in some problems, numbered in a row. They are computed as they are needed."""

    def __init__(
        self, model: HookedSudokuTransformer, problems: AnyProblems | Twins, site: Site
    ) -> None:
        pairs = Subjects.of(problems).pairs
        pairs.check_role(site.role, needs_donor=False)
        self.model = model
        self.site = site
        self.pairs = pairs[pairs.order]
        self.width = vector_width(model, site, "features lie")
        self._owners = self.pairs.tokens_with(site.role).nonzero()[0]

    def __len__(self) -> int:
        return len(self._owners)

    def _values(self, numbers: Int[np.ndarray, "token"]) -> Vectors:
        owners, rows = np.unique(self._owners[numbers], return_inverse=True)
        found = activations(self.model, self.pairs[owners], self.site)
        # A token's rank among those of its own problem.
        ranks = numbers - np.searchsorted(self._owners, self._owners[numbers])
        index = [send(each, self.model.device) for each in (rows, ranks)]
        return found.view(len(owners), -1, self.width)[*index].float()

    def _sums(self, measures: Measures) -> list[Tensor]:
        """Return each of `measures(vectors)`, summed over all tokens."""

        def work(at: slice) -> list[Tensor]:
            first, end = np.searchsorted(self._owners, (at.start, at.stop))
            none = torch.empty(0, self.width, device=self.model.device)
            values = self._values(np.arange(first, end)) if end > first else none
            return [each.sum(dim=0).cpu().double() for each in measures(values)]

        return in_batches(self.model, len(self.pairs), work, cost=2, summed=True)

    def moments(
        self, measures: Measures = lambda x: ()
    ) -> tuple[Float[Tensor, "width"], float, list[Tensor]]:
        """Return the mean vector, the mean squared distance from it, and the sums of `measures`."""
        origin = self.taken(np.arange(1))[0]
        moved = origin.to(self.model.device)
        totals = self._sums(lambda x: (x - moved, (x - moved).square(), *measures(x)))
        offset, square = (total / len(self) for total in totals[:2])
        return origin + offset.float(), float((square - offset.square()).sum()), totals[2:]

    def taken(self, numbers: Int[np.ndarray, "token"]) -> Vectors:
        """Return the tokens with these sorted numbers, on the CPU."""
        owners, ranks = np.unique(self._owners[numbers], return_inverse=True)
        found = torch.empty(len(numbers), self.width, device="cpu")

        def work(at: slice) -> list[Tensor]:
            some = slice(*np.searchsorted(ranks, (at.start, at.stop)))
            found[some] = self._values(numbers[some]).cpu()
            return []

        in_batches(self.model, len(owners), work, cost=2)
        return found

    def batches(self, steps: int, seed: int) -> Iterator[Vectors]:
        """Yield random batches, which are the same however many are computed at once."""
        rng = np.random.default_rng(seed)
        room = room_in_half(self.model) // self.width
        at_once = steps if len(self) <= room else max(1, room // _BATCH)
        for done in range(0, steps, at_once):
            drawn = rng.integers(len(self), size=(min(at_once, steps - done), _BATCH))
            distinct = np.unique(drawn)
            values = self.taken(distinct)
            yield from (values[np.searchsorted(distinct, each)] for each in drawn)
            del values


def _train(data: _Tokens, count: int, k: int, steps: int, seed: int) -> tuple[Tensor, list[Any]]:
    """Return the data's mean, and the weights after training and before, in the data's units."""
    try:
        from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
        from sae_lens.config import SAETrainerConfig
        from sae_lens.training.sae_trainer import SAETrainer
    except ImportError:
        raise InputError('train_features needs SAELens: pip install ".[ecosystem]".') from None
    centre, variance, _ = data.moments()
    device = data.model.device
    if not (scale := max(variance / data.width, 0) ** 0.5):
        raise InputError("this site has the same activation at every token, so it has no features.")
    config = TopKTrainingSAEConfig(
        d_in=data.width, d_sae=count, k=k, rescale_acts_by_decoder_norm=False
    )
    with seeded(seed):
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
    batches = (((batch - centre) / scale).to(device) for batch in data.batches(steps, seed))
    SAETrainer(settings, autoencoder, batches).fit()
    return centre, [weights(), before]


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
    at the first. `test` needs puzzles of its own. The controls are the same autoencoder before
    training, and mean ablation. This needs SAELens, which the `ecosystem` extra installs.
    """
    check_model(model)
    check_type("site", site, Site)
    site.check(model)
    k = check_int("k", k, 1, check_int("the number of features", features, 1))
    steps = check_int("steps", steps, 1)
    seed = check_int("the seed", seed, 0)
    data = _Tokens(model, problems, site)
    fresh = _Tokens(model, test, site)
    require_fresh(data.pairs.grids, fresh.pairs.grids, ("problems", "test"))
    with own_modes(model.device, grad=True):
        centre, found = _train(data, int(features), k, steps, seed)
    unmeasured: Any = dict.fromkeys(("frequency", "strength", "variance_explained", "margins"))
    pairs = Subjects.of(test).pairs
    trained, untrained = (
        Features(site.fields(), k, **(unmeasured | weights), puzzles=pairs.puzzles)
        for weights in found
    )
    versions = trained.reconstruct(), untrained.reconstruct(), Replace(site, centre)
    differences = measure(model, pairs, [(each,) for each in versions], Scorer(None))

    def use(x: Vectors) -> tuple[Tensor, ...]:
        active = trained.encode(x)
        return active > 0, active, (trained.decode(active) - x).square()

    with own_modes(model.device):
        _, variance, (counts, totals, errors) = fresh.moments(use)
    return replace(
        trained,
        frequency=(counts / len(fresh)).float().numpy(),
        strength=(totals / counts.clamp(min=1)).float().numpy(),
        variance_explained=1 - float(errors.sum()) / len(fresh) / variance if variance else np.nan,
        margins=np.where(pairs.answers, -differences, differences),
    )
