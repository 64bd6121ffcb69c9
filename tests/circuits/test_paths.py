import numpy as np
import pytest
import torch
from conftest import ARCHITECTURES, tiny_model
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp import InputError, Pairs, Site
from sudoku_interp.tasks.vocabulary import NO, YES

PROBLEMS = si.hidden_singles(4)
PAIRS = Pairs(PROBLEMS.rotate(2), PROBLEMS)


@pytest.mark.parametrize(("sender_layer", "layer"), [(0, 1), (0, 2), (1, 2)])
@pytest.mark.parametrize("part", ["q", "k", "v"])
@pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)
@torch.no_grad()
def test_a_path_equals_two_passes_with_plain_hooks(norm, positions, part, sender_layer, layer):
    model = tiny_model(norm, positions)
    sender, receiver = Site("z", sender_layer, "all", 1), Site(part, layer, "text", 0)
    tokens = model.to_tokens(PAIRS.recipient)
    donor, own = (model.run_with_cache(t)[1] for t in (model.to_tokens(PAIRS.donor), tokens))

    def freeze(value, hook):
        value.copy_(own[hook.name])
        if hook.name == sender.hook:
            value[:, :, 1] = donor[hook.name][:, :, 1]

    with model.hooks([(lambda name: name.endswith(("hook_z", "mlp_out")), freeze)]):
        through = model.run_with_cache(tokens)[1][receiver.hook]

    def put(value, hook):
        value[:, 36:, 0] = through[:, 36:, 0]

    logits = model.run_with_hooks(tokens, fwd_hooks=[(receiver.hook, put)])
    result = si.patch_paths(model, PAIRS, sender, receiver)
    assert np.abs(result.effect).max() > 1e-5
    assert_allclose(
        result.effect[0] + result.recipient, logits[:, 51, NO] - logits[:, 51, YES], atol=1e-5
    )


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_the_estimate_is_right_for_a_small_change(norm):
    model = tiny_model(norm).double()
    # Digits 1 and 2 are made nearly alike, so swapping them is a small change of input.
    with torch.no_grad():
        model.W_E[2] = model.W_E[1] + 1e-3 * model.W_E[2]
    swapped = [
        si.Grid([{1: 2, 2: 1}.get(v, v) for v in problem.grid.values]) for problem in PROBLEMS
    ]
    pairs = Pairs(
        *(
            [si.NakedSingle(g, 6, [(1, 1)]) for g in side]
            for side in (swapped, [p.grid for p in PROBLEMS])
        )
    )
    exact = si.patch_paths(model, pairs)
    assert len(exact.effect) == 2 * 12 + 2 * 6
    for steps in (1, 3):
        estimate = si.attribute_paths(model, pairs, steps=steps)
        assert_allclose(estimate.effect, exact.effect, atol=0.01 * np.abs(exact.effect).max())
        assert estimate.agreement(exact)["spearman"] > 0.99
    assert all(weight.grad is None for weight in model.parameters())


def test_bad_paths(model):
    with pytest.raises(InputError, match="later layer"):
        si.patch_paths(model, PAIRS, Site("z", 1), Site("q", 1))
    with pytest.raises(InputError, match="kind of sender"):
        si.patch_paths(model, PAIRS, Site("q", 0))
    with pytest.raises(InputError, match="differentiable"):
        si.attribute_paths(model, PAIRS, metric=lambda logits, pairs: logits.argmax(-1).float())
    model.add_hook("hook_embed", lambda value, hook: None)
    with pytest.raises(InputError, match="cannot honour hooks"):
        si.patch_paths(model, PAIRS)
