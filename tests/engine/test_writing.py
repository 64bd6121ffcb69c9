"""`solve` under interventions caches keys, and gives the replies that plain passes give."""

import numpy as np
import pytest
import torch
from conftest import ARCHITECTURES, tiny_model
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp import Site
from sudoku_interp.engine.sites import CELL_KINDS, KINDS
from sudoku_interp.model import generation

PROBLEMS = si.hidden_singles(4)
ROLES = ["all", "cells", "text", "candidate", "readout", "row_peers", "line2.row"]


def halved(x):
    return x / 2


def centred(x):
    """This mixes the tokens that it gets."""
    return x - x.mean(dim=1, keepdim=True)


def solved_both_ways(model, problems, interventions):
    """Return the replies, and how many whole passes they took, once plain passes agree."""
    passes = []
    forward = generation.changing
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(generation, "changing", lambda *args: passes.append(1) or forward(*args))
        replies = model.solve(problems, interventions=interventions)
    with model.hooks([("hook_embed", lambda value, hook: value)]):
        assert replies == model.solve(problems, interventions=interventions)
    return replies, len(passes)


def drawn(rng, model):
    kind = str(rng.choice(KINDS))
    role = str(rng.choice(["cells", "row_peers"] if kind in CELL_KINDS else ROLES))
    site = rng.choice(si.make_sites(model, role, kind))
    return rng.choice([si.Zero, si.Mean, si.Resample, lambda site: si.Add(site, 0.7)])(site)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "architecture"), list(enumerate(ARCHITECTURES)))
def test_every_step_has_the_logits_of_a_plain_pass(number, architecture, monkeypatch):
    model = tiny_model(*architecture)
    rng = np.random.default_rng(number)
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

    monkeypatch.setattr(generation._Reader, "logits_before", compared)
    for _ in range(5):
        together = [drawn(rng, model) for _ in range(4)]
        together.append(si.Intervention(Site("mlp_out", int(rng.integers(3)), "row"), halved))
        steps = si.Intervention._while_writing(together, model, PROBLEMS)[0]
        model.solve(PROBLEMS, interventions=together)
    assert len(checked) > 20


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
