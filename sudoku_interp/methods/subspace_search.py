"""Distributed alignment search: the subspace of an activation that carries one variable."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint
from transformer_lens.tools.analysis.interchange import fit_das, random_basis

from sudoku_interp.engine.measure import by_metric, measure
from sudoku_interp.engine.resuming import Resumable
from sudoku_interp.engine.sites import Site, vector_width
from sudoku_interp.errors import InputError, check_float, check_int, check_type
from sudoku_interp.methods.subspace_result import SubspaceResult
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.hooks import check_model, measuring, own_modes
from sudoku_interp.model.memory import pair_batches
from sudoku_interp.tasks.counterfactuals import Counterfactuals
from sudoku_interp.tasks.vocabulary import NO, YES

_BATCH = 64


class _OneSite(HookedRootModule):
    """What `fit_das` sees: a model whose input is a pair's number, and whose one hook is the site.

    The recipients have the first numbers, and their donors the rest.
    """

    def __init__(self, model: HookedSudokuTransformer, train: Counterfactuals, site: Site) -> None:
        super().__init__()
        self.hook_site = HookPoint()
        self.setup()
        self.pairs = Resumable(model, train.pairs, site)
        self.values = torch.cat([self.pairs.own, self.pairs.donor]).float()
        # `fit_das` freezes the weights that it finds here.
        self.weights = torch.nn.ParameterList(model.parameters())
        self.eval()

    def forward(self, numbers: Tensor) -> Float[Tensor, "batch 2"]:
        values = self.hook_site(self.values[numbers.to(self.values.device)])
        if numbers[0] >= len(self.pairs.own):
            return values.new_zeros(len(values), 2)
        logits = self.pairs.logits(numbers.numpy(), values.to(self.pairs.own.dtype))
        return torch.stack([logits[:, NO], logits[:, YES]], dim=1).float()


def _fit(
    model: HookedSudokuTransformer,
    train: Counterfactuals,
    site: Site,
    **settings: float,
) -> tuple[Float[np.ndarray, "rank width"], Float[np.ndarray, "n width"], list[float]]:
    """Return the subspace, the donors' activations at the last token, and each epoch's loss."""
    with measuring(model):
        one, numbers = _OneSite(model, train, site), torch.arange(len(train), device="cpu")
        tokens = torch.arange(one.values.shape[1], device="cpu").expand(len(train), -1)
        with own_modes(model.device, grad=True):
            found = fit_das(
                one,
                "hook_site",
                numbers,
                numbers + len(train),
                torch.as_tensor(train.answers, device="cpu").long(),
                one,
                base_positions=tokens,
                source_positions=tokens,
                batch_size=_BATCH,
                micro_batch_size=min(_BATCH, pair_batches(model, len(train), cost=2)[0].stop),
                **settings,  # type: ignore[arg-type]
            )
        # The basis is computed when it is read, so the caller's autocast must not be in force yet.
        basis, donors = found.basis.detach().T, one.values[len(train) :, -1]
    return basis.cpu().numpy(), donors.cpu().numpy(), list(found.losses)


def _correct(
    model: HookedSudokuTransformer, test: Counterfactuals, sites: list[Site]
) -> Bool[np.ndarray, "patch n"]:
    """Return whether each patch gives the new answer, and last whether no patch does."""
    differences = measure(model, test.pairs, [(site,) for site in sites], by_metric(None))
    return (np.roll(differences, -1, axis=0) < 0) == test.answers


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

    `make_counterfactuals` makes `train` and `tests`, and the tests may be of another task. The site
    is a stream, an MLP or one head. If its role has several tokens, as "text" does, the same
    subspace is swapped at each. The search is TransformerLens's `fit_das`. The controls are a
    random subspace of the same rank, the whole site, no patch, and the same search in a model with
    random weights, which doubles the time.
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
        each.pairs.check_role(site.role)
    width = vector_width(model, site, "a subspace lies")
    check_float("the learning rate", learning_rate, 0)
    settings = {
        "rank": check_int("rank", rank, 1, width),
        "epochs": check_int("epochs", epochs, 1),
        "seed": check_int("the seed", seed, 0),
        "lr": learning_rate,
    }
    basis, donors, losses = _fit(model, train, site, **settings)
    bases = [basis, random_basis(width, rank, seed + 1).T]
    sites = [*(replace(site, subspace=each) for each in bases), site]
    correct = [_correct(model, test, sites) for test in tests.values()]
    patches = ["learned subspace", "random subspace", "whole site", "no patch"]
    if random_weights:
        untrained = model._untrained(seed)
        own = [replace(site, subspace=_fit(untrained, train, site, **settings)[0])]
        more = [_correct(untrained, test, own)[:1] for test in tests.values()]
        correct = [np.concatenate(both) for both in zip(correct, more, strict=True)]
        patches.append("random weights")
    values = np.unique(train.values).tolist()
    return SubspaceResult(
        variable=train.variable,
        searched=site.fields(),
        basis=basis,
        values=values,
        centres=np.stack([donors[train.values == v].mean(axis=0) for v in values]) @ basis.T,
        steered_role="readout" if site.role in ("text", "all") else site.role,
        losses=losses,
        tests=list(map(str, tests)),
        patches=patches,
        correct=np.concatenate(correct, axis=1),
        test_of=np.repeat(np.arange(len(tests)), [len(test) for test in tests.values()]),
        puzzles=np.concatenate([test.pairs.puzzles for test in tests.values()]),
    )
