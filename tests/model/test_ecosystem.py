"""docs/other_libraries.py runs, and each library's answer agrees with ours."""

import runpy
from contextlib import chdir

import pytest
from conftest import ROOT

import sudoku_interp as si

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    for library in ("nnsight", "sae_lens"):
        pytest.importorskip(library, reason="the ecosystem extra is not installed")
    with chdir(tmp_path_factory.mktemp("ecosystem")):
        return runpy.run_path(str(ROOT / "docs/other_libraries.py"))


def test_both_libraries_patch_as_we_do(page):
    model, twins = page["model"], page["twins"]
    ours = si.patch(model, si.Pairs(twins.blocked, twins.free), si.make_sites(model, "all", "z"))
    expected = (ours.effect[0] + ours.recipient).mean(axis=1)
    assert page["by_head"].flatten().tolist() == pytest.approx(expected, abs=1e-3)
    assert page["metric"](page["patched"]).item() == pytest.approx(expected.max(), abs=1e-3)
    assert expected.max() > ours.recipient.mean() + 1


def test_the_cache_s_shares_sum_to_the_logit_difference(page):
    bias = page["model"].b_U[page["no"]] - page["model"].b_U[page["yes"]]
    whole = page["metric"](page["logits"]).item()
    assert (page["shares"].sum() + bias).item() == pytest.approx(whole, abs=1e-3)


def test_the_autoencoder_keeps_most_of_the_twin_difference(page):
    whole = si.twin_difference(page["model"], page["twins"]).mean()
    assert 0.7 * whole < page["spliced"].item() != pytest.approx(whole, abs=1e-4)
