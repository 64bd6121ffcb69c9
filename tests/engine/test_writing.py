"""`solve` under interventions caches keys, and gives the replies that plain passes give."""

import numpy as np
import pytest
import torch
from conftest import ARCHITECTURES, tiny_model
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp import Site
from sudoku_interp.engine import interventions
from sudoku_interp.engine.sites import CELL_KINDS, EMBEDDING_KINDS, KINDS
from sudoku_interp.model import generation
from sudoku_interp.model.kv_cache import KeyValueCache

PROBLEMS = si.hidden_singles(4)
ROLES = ["all", "cells", "text", "candidate", "readout", "row_peers", "line2.row"]


def halved(x):
    return x / 2


def centred(x):
    """This mixes the tokens that it gets."""
    return x - x.mean(dim=1, keepdim=True)


def solved_both_ways(model, problems, together):
    """Return the replies, and how many whole passes they took, once plain passes agree."""
    passes = []
    forward = generation.changing
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generation, "changing", lambda *args: passes.append(1) or forward(*args))
        replies = model.solve(problems, interventions=together)
    with model.hooks([("hook_embed", lambda value, hook: value)]):
        assert replies == model.solve(problems, interventions=together)
    return replies, len(passes)


def drawn(rng, model):
    kind = str(rng.choice(KINDS))
    role = str(rng.choice(["cells", "row_peers"] if kind in CELL_KINDS else ROLES))
    site = rng.choice(si.make_sites(model, role, kind))
    return rng.choice([si.Zero, si.Mean, si.Resample, lambda site: si.Add(site, 0.7)])(site)


def steps_checked(model, together):
    """Solve, and return how many cached steps were found to have the logits of a plain pass."""
    steps = si.Intervention._while_writing(together, model, PROBLEMS)[0]
    original = generation._Reader.logits_before
    checked = []

    def compared(reader, text, wanted):
        logits = original(reader, text, wanted)
        if reader._plan.cached and len(reader.rows) == len(PROBLEMS):
            plan = reader._plan._replace(steps=steps)
            plain = generation._Reader(model, reader._grid, reader.length, reader._at, plan)
            expected = [original(plain, text, wanted[at : at + 1]) for at in range(len(wanted))]
            assert_close(logits, torch.cat(expected, dim=1), atol=1e-4, rtol=0)
            checked.append(1)
        return logits

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generation._Reader, "logits_before", compared)
        model.solve(PROBLEMS, interventions=together)
    return len(checked)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "architecture"), list(enumerate(ARCHITECTURES)))
def test_every_step_has_the_logits_of_a_plain_pass(number, architecture):
    model = tiny_model(*architecture)
    rng = np.random.default_rng(number)
    checked = 0
    for _ in range(5):
        together = [drawn(rng, model) for _ in range(4)]
        together.append(si.Intervention(Site("mlp_out", int(rng.integers(3)), "row"), halved))
        checked += steps_checked(model, together)
    assert checked > 20


def calls_to(monkeypatch, owner, name):
    calls = []
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("n_layers", [1, 2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_a_moving_role_reruns_only_its_cells_if_it_is_late(kind, n_layers, monkeypatch):
    number = KINDS.index(kind) + n_layers
    model = tiny_model(*ARCHITECTURES[number % len(ARCHITECTURES)], n_layers=n_layers)
    revisions = calls_to(monkeypatch, KeyValueCache, "revise")
    for layer in range(1 if kind in EMBEDDING_KINDS else n_layers):
        revisions.clear()
        action = [si.Zero, si.Mean, si.Resample][(number + layer) % 3]
        site = Site(kind, layer, ["row_peers", "other_peers"][number % 2])
        assert steps_checked(model, [action(site), si.Zero(Site("z", 0, "readout", head=0))]) > 4
        late = n_layers - (1 if kind in ("resid_pre", "k", "v") else 2)
        assert bool(revisions) == (layer >= late and kind not in EMBEDDING_KINDS)


@pytest.mark.parametrize(
    ("other", "is_revised"),
    [
        (si.Intervention(Site("mlp_out", 1, "cells"), centred), True),
        (si.Intervention(Site("v", 2, "column_peers"), centred), True),
        (si.Zero(Site("z", 0, "cells")), False),
        (si.Zero(Site("z", 1, "other_lines")), False),
    ],
    ids=str,
)
def test_a_late_moving_role_beside_another_intervention(other, is_revised, monkeypatch):
    revisions = calls_to(monkeypatch, KeyValueCache, "revise")
    together = [si.Zero(Site("z", 1, "row_peers")), other]
    assert steps_checked(tiny_model("post", "alibi-whole"), together) > 4
    assert bool(revisions) == is_revised


def test_other_problems_are_run_once_for_all_the_lines(trained, monkeypatch):
    lent = [calls_to(monkeypatch, interventions, name) for name in ("lend", "lend_mean")]
    together = [si.Resample(Site("z", 1, "row_peers")), si.Mean(Site("k", 2, "box_peers"))]
    trained.solve(PROBLEMS, interventions=together)
    assert list(map(len, lent)) == [1, 1]


@pytest.mark.parametrize(
    ("intervention", "is_cached"),
    [
        (si.Resample(Site("z", 1, "readout")), True),
        (si.Zero(Site("embed", 0, "row_peers")), True),
        (si.Intervention(Site("resid_pre", 0, "cells"), centred), True),
        (si.Intervention(Site("resid_pre", 1, "row"), lambda x: x.roll(1, -1)), True),
        pytest.param(
            si.Intervention(Site("resid_pre", 1, "text"), centred), False, marks=pytest.mark.slow
        ),
        pytest.param(si.Replace(Site("pattern", 1, "text"), 1 / 76), False, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_replies_that_go_wrong_at_different_words(trained, intervention, is_cached):
    problems = si.hidden_singles(8, si.Scope(digits=(1, 2)))
    replies, whole_passes = solved_both_ways(trained, problems, [intervention])
    assert replies != trained.solve(problems)
    assert (whole_passes == 0) == is_cached


def test_supplied_words_and_values_for_each_problem(trained):
    problems = si.naked_singles(6)
    values = 3 * torch.randn(6, trained.cfg.d_model, generator=torch.Generator().manual_seed(0))
    edits = [si.Add(Site("resid_mid", 1, "text"), values), si.Zero(Site("k", 1, "row_peers"))]
    replies, whole_passes = solved_both_ways(trained, problems, edits)
    assert not whole_passes
    assert replies != trained.solve(problems)


@pytest.mark.slow
def test_revised_cells_stay_with_their_problems_across_batches_and_tries(trained, monkeypatch):
    monkeypatch.setattr(generation, "_CACHED_BATCH", 7)
    revisions = calls_to(monkeypatch, KeyValueCache, "revise")
    problems = si.hidden_singles(21, si.Scope(digits=(1, 2)))
    seeded = torch.Generator().manual_seed(0)
    values = 2 * torch.randn(len(problems), trained.cfg.d_model, generator=seeded)
    solved_both_ways(trained, problems, [si.Add(Site("resid_post", 1, "other_peers"), values)])
    assert min(len(cells) for _, cells, _ in revisions) < 7


@pytest.mark.parametrize(
    ("intervention", "grids"),
    [
        (si.Mean(Site("z", 0, "all")), 2),
        (si.Resample(Site("z", 0, "row_peers")), 2),
        (si.Zero(Site("z", 0, si.Role("copies", lambda p, _: p.grids == p.digits[:, None]))), 4),
        (si.Add(Site("mlp_out", 0, "cells"), torch.eye(4, 16)), 4),
    ],
    ids=str,
)
def test_a_shared_grid_is_read_once_if_its_changes_are_shared(intervention, grids, monkeypatch):
    reads = calls_to(monkeypatch, KeyValueCache, "_read_cells")
    assert steps_checked(tiny_model("post", "srl"), [intervention]) > 4
    assert len(reads[0][0].grid) == grids
