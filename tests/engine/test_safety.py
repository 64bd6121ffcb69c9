"""Every probe refuses a training model, and leaves the user's model as it found it."""

import errno
import os
from dataclasses import replace
from itertools import count

import pytest
import torch
from conftest import tiny_model, tiny_recipe
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp import InputError

TWINS, FRESH = si.make_twins(2), si.make_twins(2, seed=1)
PAIRS, SITE = si.Pairs(TWINS.blocked, TWINS.free), si.Site("z", 0, "readout", 1)
PROBES = {
    "evaluate": lambda m: si.evaluate(m, n=2),
    "solve": lambda m: m.solve(TWINS.blocked),
    "attention": lambda m: si.attention_patterns(m, TWINS),
    "figure 2": lambda m: si.figure_2(m, TWINS[0]),
    "explore": lambda m: si.explore(m, TWINS.blocked[0]),
    "patch": lambda m: si.patch(m, PAIRS, SITE),
    "naked into hidden": lambda m: si.patch_naked_into_hidden(m, TWINS, SITE),
    "layouts": lambda m: si.patch_layouts(m, TWINS, SITE),
    "rotation": lambda m: si.digit_rotation(m, TWINS.blocked),
    "lens": lambda m: si.logit_lens(m, TWINS),
    "attribution": lambda m: si.logit_attribution(m, TWINS),
    "linear probe": lambda m: si.linear_probe(m, "blocked", TWINS, {"new": FRESH}),
    "knock-out": lambda m: si.knock_out(m, TWINS, "blocker"),
    "forcing": lambda m: si.force_attention(m, TWINS, "candidate"),
    "circuit": lambda m: si.trace_circuit(m, TWINS, FRESH, steps=1),
    "contexts": lambda m: si.cross_contexts(m, TWINS, [1]),
    "matching": lambda m: si.match_digits(m, TWINS),
    "split": lambda m: si.split_attention(m, TWINS),
    "hypotheses": lambda m: si.weigh_hypotheses(m, TWINS, FRESH, 4),
    "localise": lambda m: si.localise(m, n_twins=2),
}
REFUSE_HOOKS = {
    "paths": lambda m: si.patch_paths(m, PAIRS),
    "estimated paths": lambda m: si.attribute_paths(m, PAIRS),
    "repair": lambda m: si.repair(m, n=8),
}


@pytest.fixture
def model():
    model = tiny_model(n_layers=2)
    model.declare_training("digits-unpadded")
    return model


def hook_counts(model):
    return {name: len(module._forward_hooks) for name, module in model.named_modules()}


@pytest.mark.parametrize("name", PROBES | REFUSE_HOOKS)
def test_a_model_in_training_mode_is_an_error(model, name):
    with pytest.raises(InputError, match="eval mode"):
        (PROBES | REFUSE_HOOKS)[name](model.train())


@pytest.mark.parametrize("name", REFUSE_HOOKS)
def test_what_cannot_honour_a_hook_refuses_it(model, name):
    model.add_hook("hook_embed", lambda value, hook: None)
    with pytest.raises(InputError, match="cannot honour hooks"):
        REFUSE_HOOKS[name](model)


@pytest.mark.parametrize("name", PROBES)
def test_an_interrupt_leaves_only_the_user_s_hooks_and_values(model, name):
    cache = model.run_with_cache(model.to_tokens(TWINS.blocked))[1]
    kept = {key: value.clone() for key, value in cache.items()}
    passes = {"stop": 0, "seen": 0}

    def interrupt(value, hook):
        passes["seen"] += 1
        if passes["seen"] == passes["stop"]:
            raise KeyboardInterrupt

    model.add_hook("blocks.1.hook_mlp_out", interrupt)
    before = hook_counts(model)
    for stop in (1, 2, 4, 8):
        passes.update(stop=stop, seen=0)
        raised = False
        try:
            PROBES[name](model)
        except KeyboardInterrupt:
            raised = True
        except InputError:
            assert passes["seen"] < stop  # A random model may have nothing to explain.
        assert raised == (passes["seen"] >= stop)
        assert passes["seen"] > 0
        assert hook_counts(model) == before
    assert_close(dict(cache.items()), kept, atol=0, rtol=0)


def test_a_disk_that_fills_at_any_write_costs_a_run_nothing(tmp_path, monkeypatch):
    def train(folder):
        recipe = tiny_recipe(n_layers=1, updates=2, max_updates=2, validate_every=1, test_size=2)
        si.train("all-direct", tmp_path / folder, recipe=recipe, progress=False, device="cpu")
        return (tmp_path / folder / "model.safetensors").read_bytes()

    whole = train("whole")
    for last in count():
        writes = iter(range(last))

        def fsync(descriptor, writes=writes):
            if next(writes, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                train(str(last))
            except OSError:
                pass
            else:
                break
        assert train(str(last)) == whole
    assert last >= 7


def test_too_many_grids_or_problems_are_refused(tmp_path):
    (tmp_path / "many").write_text("2x3:zj\n" * 1_000_001)
    with pytest.raises(InputError, match="limit of 1,000,000 grids"):
        si.read_grids(tmp_path / "many")
    for make in (si.hidden_singles, si.full_houses, si.naked_singles, si.make_twins):
        with pytest.raises(InputError, match="the limit is 50,000,000"):
            make(10**12)


def test_fine_tuning_changes_only_the_named_weights_of_a_copy(model):
    problems, start = si.hidden_singles(4), {k: w.clone() for k, w in model.state_dict().items()}
    options = {"steps": 5, "weights": ["blocks.1.mlp.*", "unembed.b_U"], "rate": 0.02}
    tuned, again = (si.fine_tune(model, problems, **options) for _ in range(2))
    assert_close(model.state_dict(), start, atol=0, rtol=0)
    assert_close(tuned.state_dict(), again.state_dict(), atol=0, rtol=0)
    changed = {name for name, weight in tuned.state_dict().items() if (weight != start[name]).any()}
    assert changed == {"unembed.b_U", *(name for name in start if "1.mlp" in name)}
    assert not tuned.training
    added = {name: getattr(tuned.provenance, name) for name in ("edits", "experience")}
    assert tuned.provenance == replace(model.provenance, **added)

    def loss(some):
        tokens = some.to_tokens(problems)
        return torch.nn.functional.cross_entropy(some(tokens)[:, 46:-1].mT, tokens[:, 47:])

    assert loss(tuned) < loss(model) - 0.1
    with pytest.raises(InputError, match=r"Did you mean 'blocks\.0\.attn\.W_K'"):
        si.fine_tune(model, problems, weights="block.0.attn.W_K")
