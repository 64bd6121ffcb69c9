"""Each shortcut of a packed pass against plain passes with hooks, and that it was really taken."""

from collections import Counter

import numpy as np
import pytest
import torch
from conftest import ARCHITECTURES, tiny_model
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp.engine import packed_attention, packed_mlp
from sudoku_interp.engine.runner import Run
from sudoku_interp.engine.sites import HEAD_KINDS, NEURON_KINDS, STREAM_KINDS
from sudoku_interp.model import memory

PROBLEMS = si.hidden_singles(12)
PAIRS = si.Pairs(PROBLEMS[:6:2], PROBLEMS[7::2], [1, 2, 2])
ROLES = [*PAIRS.token_roles[2:57:6], "candidate", "readout", "row_peers", "text"]


@pytest.fixture
def taken(monkeypatch):
    """Counts the shortcuts. A tiny MLP would otherwise never repay leaving out neurons."""
    counts = Counter()
    monkeypatch.setattr(packed_mlp, "_SETUP", 0)
    monkeypatch.setattr(packed_mlp, "_COPYING", 0)
    for owner, name in (
        (packed_attention.Correction, "at"),
        (packed_attention.NewStream, "score"),
        (packed_attention.NewKeys, "score"),
        (packed_mlp.PackedMLP, "_only"),
    ):

        def counted(self, *args, method=getattr(owner, name)):  # noqa: B008
            counts[type(self).__name__] += 1
            return method(self, *args)

        monkeypatch.setattr(owner, name, counted)
    return counts


@torch.no_grad()
def require_equal_to_hooks(model, groups, tolerance=2e-5):
    sites = [site for group in groups for site in group]
    run = Run(model, PAIRS, {site.hook for site in sites})
    edits = run.patches(sites)[0]
    variants = [[edits[site] for site in group] for group in groups]
    plain = torch.stack([run.at_read(run.forward(each)[0]) for each in variants])
    assert (plain - run.logits).abs().max() > 1000 * tolerance
    assert_close(torch.cat(list(run.rerun(variants))), plain, atol=tolerance, rtol=0)


def some_groups(model, count):
    rng = np.random.default_rng(0)
    sites = si.make_sites(model, ROLES, STREAM_KINDS + HEAD_KINDS[:-1])
    sites += [si.Site(kind, 1, role, neuron=3) for kind in NEURON_KINDS for role in ROLES[::3]]
    sizes = rng.choice([1, 1, 1, 2], count)
    return [[sites[i] for i in rng.choice(len(sites), size, replace=False)] for size in sizes]


@pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)
def test_every_shortcut_equals_plain_hooks(norm, positions, taken):
    model = tiny_model(norm, positions)
    require_equal_to_hooks(model, some_groups(model, 100))
    assert set(taken) >= {"Correction", "NewKeys", "PackedMLP"}
    assert bool(taken["NewStream"]) == (positions != "rotary")


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)
@pytest.mark.parametrize(("pack", "step"), [(2000, 60), (30_000, 500), (30_000, 30_000)])
def test_the_sizes_of_packs_change_nothing(norm, positions, pack, step, taken, monkeypatch):
    monkeypatch.setattr(memory, "_CPU_PACK", pack)
    monkeypatch.setattr(memory, "_CPU_STEP", step)
    model = tiny_model(norm, positions)
    require_equal_to_hooks(model, some_groups(model, 200))
    assert set(taken) >= {"Correction", "PackedMLP"}


@pytest.mark.parametrize("sharpness", [8, 300])
@pytest.mark.parametrize("worth_writing", [0, np.inf], ids=["W_O first", "W_O last"])
def test_a_correction_keeps_its_digits_when_the_patched_key_had_all_the_weight(
    sharpness, worth_writing, taken, monkeypatch
):
    monkeypatch.setattr(packed_attention, "_WORTH_WRITING", worth_writing)
    model = tiny_model(n_layers=2)
    with torch.no_grad():
        model.blocks[0].attn.W_Q *= sharpness
    pattern = si.activations(model, PAIRS, si.Site("pattern", 0, "readout"))
    assert pattern.amax(dim=-1).max() > 0.999
    sites = si.make_sites(model, PAIRS.token_roles[:57], "k")[:57]
    require_equal_to_hooks(model, [[site] for site in sites], 1e-4)
    assert taken["Correction"]


def test_neurons_are_left_out_only_if_they_cannot_fire(taken):
    mlp = tiny_model(d_mlp=256).blocks[0].mlp
    positions = np.arange(600) % 3
    distances = torch.logspace(-4, 1, 600)[torch.randperm(600), None]
    # Straight along a neuron's weights is the shortest way to make it fire.
    along = torch.nn.functional.normalize(mlp.W_in.T[torch.randint(256, (2, 600))], dim=-1)
    with torch.no_grad():
        x = torch.randn(2, 3, 16)[:, positions] + distances * along
        x[1, 7] = torch.nan
        assert_close(packed_mlp.PackedMLP(mlp)(positions, x), mlp(x), equal_nan=True)
    assert taken["PackedMLP"] >= 6


@pytest.mark.slow
@pytest.mark.parametrize("condition", ["digits-unpadded", "digits-alibi", "digits-srl"])
def test_sweeps_of_the_paper_s_network_equal_plain_hooks(condition):
    model = si.HookedSudokuTransformer.from_pretrained(condition, device="cpu")
    sites = si.make_sites(model, PAIRS.token_roles[:57], ["resid_pre", "z", "k"])
    result = si.patch(model, PAIRS, sites)
    largest = np.abs(result.effect[0]).max(axis=1).argsort()[-20:]
    checked = [*largest, *range(0, len(sites), 97)]
    with model.hooks([("hook_embed", lambda value, hook: value)]):
        plain = si.patch(model, PAIRS, [sites[index] for index in checked])
    assert_close(result.effect[:, checked], plain.effect, atol=1e-4, rtol=0)
