"""The most tensor memory that a method holds at once, against its budget."""

import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sudoku_interp as si

BUDGET = 0.03
PROBLEMS, TWINS = si.hidden_singles(64), si.make_twins(16).with_digit(1)
STREAM = si.Site("resid_pre", 1, "text")
FRESH = si.make_twins(16, seed=1).with_digit(1)
SWAPS, NEW_SWAPS = (
    si.make_counterfactuals("row", si.hidden_singles(200, seed=seed), n)
    for seed, n in ((0, 400), (1, 64))
)


@pytest.fixture(autouse=True)
def no_collector():
    """A tensor in a cycle of references then always counts, and not only by chance."""
    gc.disable()
    yield
    gc.enable()


class PeakBytes(TorchDispatchMode):
    def __init__(self, model):
        super().__init__()
        self.live = {weight.untyped_storage().data_ptr(): 0 for weight in model.parameters()}
        self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        found = function(*args, **(kwargs or {}))
        for storage in (
            x.untyped_storage() for x in tree_leaves(found) if isinstance(x, torch.Tensor)
        ):
            if storage.data_ptr() not in self.live:
                self.live[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage.data_ptr(), None)
        self.peak = max(self.peak, sum(self.live.values()))
        return found


def features_of_all_tokens(model):
    """These tokens alone are larger than the budget."""
    pytest.importorskip("sae_lens", reason="sae-lens is not installed")
    many = si.hidden_singles(1000, seed=1)
    si.train_features(model, si.Site("resid_pre", 1), many, PROBLEMS, features=32, steps=200)


@pytest.mark.parametrize(
    "method",
    [
        lambda m: si.attention_patterns(m, PROBLEMS),
        lambda m: si.interchange(m, si.CausalModel.built_in(), {"row": STREAM}, PROBLEMS, 64),
        lambda m: si.logit_attribution(m, PROBLEMS),
        lambda m: si.split_attention(m, PROBLEMS),
        lambda m: si.run(m, PROBLEMS, [si.Mean(si.Site("pattern", 1))]),
        lambda m: si.attribute_paths(m, si.Pairs(PROBLEMS[:32], PROBLEMS[32:]), si.Site("z", 0)),
        lambda m: si.trace_edges(
            m, TWINS, FRESH, by_role=True, ranking="gradients", steps=1, sizes=[900], random=0
        ),
        pytest.param(
            lambda m: si.find_subspace(
                m, STREAM, SWAPS, {"new": NEW_SWAPS}, epochs=1, random_weights=False
            ),
            marks=pytest.mark.slow,
        ),
        pytest.param(features_of_all_tokens, marks=pytest.mark.slow),
        pytest.param(lambda m: si.compare_models(m, m, si.make_twins(48)), marks=pytest.mark.slow),
        pytest.param(
            lambda m: si.trace_circuit(m, TWINS, FRESH, steps=2, keep=0), marks=pytest.mark.slow
        ),
    ],
)
def test_a_method_keeps_to_the_budget(trained, method):
    with si.memory_budget(BUDGET), PeakBytes(trained) as limited:
        method(trained)
    with PeakBytes(trained) as unlimited:
        method(trained)
    assert limited.peak < BUDGET * 1e9 < unlimited.peak


def test_generation_keeps_to_the_budget(trained):
    with si.memory_budget(BUDGET / 3), PeakBytes(trained) as limited:
        si.evaluate(trained, n=64)
    with PeakBytes(trained) as unlimited:
        si.evaluate(trained, n=64)
    assert limited.peak < BUDGET / 3 * 1e9 < unlimited.peak


def test_a_repair_that_cannot_keep_to_the_budget_is_refused(trained):
    with si.memory_budget(BUDGET), pytest.raises(si.InputError, match="the memory budget holds"):
        si.repair(trained)
