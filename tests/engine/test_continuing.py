"""Passes that take their first tokens from an earlier one, against plain passes with hooks."""

import pytest
import torch
from conftest import ARCHITECTURES, tiny_model
from torch.testing import assert_close

import sudoku_interp as si
from sudoku_interp import Site
from sudoku_interp.engine import runner
from sudoku_interp.engine.sites import HEAD_KINDS, STREAM_KINDS
from sudoku_interp.model import layers
from sudoku_interp.model.affine import affine

TWINS = si.make_twins(3, line=None)
every_architecture = pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)


@pytest.fixture
def continued(monkeypatch):
    """The number of tokens that each continued pass took from an earlier one."""
    lengths = []
    original = runner.run_after
    monkeypatch.setattr(
        runner, "run_after", lambda *args: lengths.append(args[1].length) or original(*args)
    )
    return lengths


def plainly(model):
    return model.hooks([("hook_embed", lambda value, hook: value)])


@every_architecture
@pytest.mark.parametrize("only_read", [False, True])
@torch.no_grad()
def test_donors_take_their_cells_from_any_recipient_on_that_grid(
    norm, positions, only_read, continued
):
    model = tiny_model(norm, positions)
    naked = TWINS.as_naked_singles()
    donors = si.Problems.of([naked.free, naked.blocked] * 2)
    recipients = si.Problems.of([TWINS.blocked, TWINS.free] * 2)
    pairs = si.Pairs(donors, recipients, list(TWINS.line) * 4, list(naked.line) * 4)
    sites = [Site(kind, layer) for kind in STREAM_KINDS + HEAD_KINDS for layer in range(3)]

    def patched(**options):
        run = runner.Run(model, pairs, [site.hook for site in sites], **options)
        edits, logits = run.patches(sites)
        return logits, [run.at_read(run.forward([edits[site]])[0]) for site in sites]

    found = patched(only_read=only_read)
    assert continued == [36]
    with plainly(model):
        assert_close(found, patched(), atol=2e-5, rtol=0)


@every_architecture
def test_an_edit_of_words_alone_runs_from_the_first_of_them(norm, positions, continued):
    model = tiny_model(norm, positions)

    def centred(x):
        return x - x.nanmean(dim=1, keepdim=True)

    def effects():
        sweep = [si.Intervention(Site(k, n, "text"), centred) for k in ("k", "z") for n in (0, 2)]
        sweep += [[Site("attn_scores", 1, "row"), Site("resid_pre", 1, "candidate")]]
        sweep += [si.Replace(Site("pattern", 1, "candidate"), 1 / 76)]
        heads = si.make_sites(model, "text", "pattern")[::2]
        results = si.patch(model, TWINS, sweep), si.knock_out(model, TWINS, "candidate", heads)
        return [result.effect for result in results]

    found = effects()
    assert sorted(set(continued)) == [36, 46]
    with plainly(model):
        assert_close(found, effects(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(("kind", "layer", "mlps"), [("z", 0, 0), ("post", 0, 1), ("k", 2, 2)])
def test_reading_an_activation_runs_nothing_after_it(kind, layer, mlps, monkeypatch):
    model = tiny_model()
    site = Site(kind, layer, "readout")
    with plainly(model):
        expected = si.activations(model, TWINS, site)
    calls = []
    monkeypatch.setattr(layers, "affine", lambda *args: calls.append(args[1]) or affine(*args))
    assert_close(si.activations(model, TWINS, site), expected, atol=1e-5, rtol=0)
    assert sum(W is block.mlp.W_in for W in calls for block in model.blocks) == mlps
    assert not model.is_hooked()
