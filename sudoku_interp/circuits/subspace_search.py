"""Distributed alignment search: the subspace of an activation that carries one variable."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor
from transformer_lens.tools.analysis.interchange import (
    LearnedSubspace,
    SubspaceInterchange,
    random_basis,
)

from sudoku_interp.circuits.subspace_result import SubspaceResult
from sudoku_interp.engine.measure import measure
from sudoku_interp.engine.metrics import Scorer, logit_difference
from sudoku_interp.engine.resuming import Resumable
from sudoku_interp.engine.runner import as_numpy, in_batches
from sudoku_interp.engine.sites import Site, vector_width
from sudoku_interp.errors import InputError, check_float, check_int, check_type
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model, measuring
from sudoku_interp.model.memory import pair_batches
from sudoku_interp.model.modes import seeded
from sudoku_interp.sudoku.geometry import Grids
from sudoku_interp.sudoku.puzzles import require_fresh
from sudoku_interp.tasks.counterfactuals import Counterfactuals

_BATCH = 64


def _fit(
    model: HookedSudokuTransformer,
    train: Counterfactuals,
    site: Site,
    rank: int,
    epochs: int,
    rate: float,
    seed: int,
) -> tuple[Float[np.ndarray, "rank width"], Float[np.ndarray, "n width"], list[float]]:
    """Return the subspace, the donors' activations at the last token, and each epoch's loss."""
    order = train.pairs.order
    rng = np.random.default_rng(seed)
    n = len(train)
    with measuring(model):
        pairs = Resumable(model, train.pairs, site)
        size = pair_batches(model, n, cost=4)[0].stop
        with seeded(seed):
            subspace = LearnedSubspace(vector_width(model, site, "a subspace lies"), rank)
        weights = list(subspace.to(model.device).parameters())
        swap = SubspaceInterchange(subspace)
        optimiser = torch.optim.Adam(weights, rate)
        losses = []

        def learn_from(some: np.ndarray, of: int) -> Tensor:
            own, donor = pairs.values(some)
            with torch.enable_grad():
                logits = pairs.logits(some, swap(own.float(), donor.float()).to(own.dtype))
                toward_no = logit_difference(logits.float())
                is_no = send(~train.answers[some], model.device).float()
                loss = F.binary_cross_entropy_with_logits(toward_no, is_no, reduction="sum")
                (loss / of).backward(inputs=weights)
            return loss.detach()

        for _ in range(epochs):
            parts = []
            for batch in np.split(order[rng.permutation(n)], range(_BATCH, n, _BATCH)):
                optimiser.zero_grad()
                for some in np.split(batch, range(size, len(batch), size)):
                    parts.append(learn_from(some, len(batch)))
                optimiser.step()
            losses.append(float(torch.stack(parts).sum()) / n)
        basis = subspace.basis.T.cpu().numpy()
    (donors,) = in_batches(model, n, lambda at: [pairs.values(np.arange(n)[at])[1][:, -1]], cost=2)
    return basis, as_numpy(donors), losses


def _correct(
    model: HookedSudokuTransformer, test: Counterfactuals, sites: list[Site]
) -> Bool[np.ndarray, "patch n"]:
    """Return whether each patch gives the new answer, and last whether no patch does."""
    differences = measure(model, test.pairs, [(site,) for site in sites], Scorer(None))
    return (np.roll(differences, -1, axis=0) < 0) == test.answers


def _grids(counterfactuals: Counterfactuals) -> Grids:
    """Return the grids of both sides, since a subspace is fitted to the donors as well."""
    return np.concatenate([counterfactuals.pairs.grids, counterfactuals.pairs.donor.grids])


def find_subspace(
    model: HookedSudokuTransformer,
    site: Site,
    train: Counterfactuals,
    tests: Mapping[str, Counterfactuals],
    *,
    rank: int = 5,
    epochs: int = 20,
    learning_rate: float = 0.02,
    random_weights: bool = True,
    seed: int = 0,
) -> SubspaceResult:
    """Return the subspace of `site` that, taken from a donor, best gives `train`'s new answers.

    `make_counterfactuals` makes `train` and `tests`. The tests need puzzles of their own, and may
    be of another task. The site is a stream, an MLP or one head. If its role has several tokens, as
    "text" does, the same subspace is swapped at each. Adam trains TransformerLens's
    `LearnedSubspace`. The controls are a random subspace of the same rank, the whole site, no
    patch, and the same search in a model with random weights, which doubles the time.

    The output of the causal model must be a yes or no. Later layers can read a variable from
    several tokens, so a role such as "text" often scores far better than the read-out alone.
    """
    check_model(model)
    check_type("site", site, Site)
    site.check(model)
    if not isinstance(tests, Mapping) or not tests:
        raise InputError('tests must name at least one set, as {"fresh": counterfactuals}.')
    for each in (train, *tests.values()):
        check_type("each set of pairs", each, Counterfactuals, "See make_counterfactuals.")
        if each.variable != train.variable:
            raise InputError(f"train is about {train.variable!r}, but a test {each.variable!r}.")
        if each.answers.dtype != bool:
            raise InputError("a search needs a causal model whose output is a yes or no.")
        each.pairs.check_role(site.role)
    for name, test in tests.items():
        require_fresh(_grids(train), _grids(test), ("train", f"the test {name!r}"))
    width = vector_width(model, site, "a subspace lies")
    check_float("the learning rate", learning_rate, 0)
    rank = check_int("rank", rank, 1, width)
    seed = check_int("the seed", seed, 0)
    settings = rank, check_int("epochs", epochs, 1), float(learning_rate), seed
    basis, donors, losses = _fit(model, train, site, *settings)
    bases = [basis, random_basis(width, rank, seed + 1).T]
    sites = [*(replace(site, subspace=each) for each in bases), site]
    correct = [_correct(model, test, sites) for test in tests.values()]
    patches = ["learned subspace", "random subspace", "whole site", "no patch"]
    if random_weights:
        untrained = model._untrained(seed)
        own = [replace(site, subspace=_fit(untrained, train, site, *settings)[0])]
        more = [_correct(untrained, test, own)[:1] for test in tests.values()]
        correct = [np.concatenate(both) for both in zip(correct, more, strict=True)]
        patches.append("random weights")
    values, value_of = np.unique(train.values, axis=0, return_inverse=True)
    centres = np.stack([donors[value_of == index].mean(axis=0) for index in range(len(values))])
    return SubspaceResult(
        variable=train.variable,
        searched=site.fields(),
        basis=basis,
        values=values.tolist(),
        centres=centres @ basis.T,
        steered_role="readout" if site.role in ("text", "all") else site.role,
        losses=losses,
        tests=list(map(str, tests)),
        patches=patches,
        correct=np.concatenate(correct, axis=1),
        test_of=np.repeat(np.arange(len(tests)), [len(test) for test in tests.values()]),
        puzzles=np.concatenate([test.pairs.puzzles for test in tests.values()]),
    )
