"""Every result draws itself on given axes."""

import inspect
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import GRID, tiny_model
from matplotlib.figure import Figure

import sudoku_interp as si

TWINS, FRESH = si.make_twins(6), si.make_twins(6, seed=1)
PAIRS = si.Pairs(TWINS.free, TWINS.blocked)
SCORE = {"condition": "digits-padded", "seed": 0, "final_answer": 0.9}
NEURON = si.Site("pre", 0, "cells", neuron=0)


def subspace(model):
    pairs, new = (si.make_counterfactuals("row", si.hidden_singles(200, seed=s), 8) for s in (0, 1))
    return si.find_subspace(model, si.Site("resid_pre", 1, "readout"), pairs, {"$": new}, epochs=1)


def features(_):
    weights = np.ones((2, 3)), np.ones(3), np.ones((3, 2)), np.ones(2)
    measured = np.array([0, 0.1, 1]), np.ones(3), 0.5, np.ones((4, 2)), np.arange(2)
    return si.Features({"kind": "resid_pre", "layer": 0}, 1, *weights, *measured)


DRAWN = {
    "Grid": lambda m: GRID,
    "HiddenSingle": lambda m: TWINS.free[0],
    "Reply": lambda m: m.solve(TWINS.free[0]),
    "Evaluation": lambda m: si.evaluate(m, n=2),
    "AttentionResult": lambda m: si.attention_patterns(m, TWINS),
    "RotatedAttention": lambda m: si.figure_2(m, TWINS[0]),
    "PatchResult": lambda m: si.patch(m, PAIRS, si.make_sites(m, "readout", ["z", "q"])),
    "PathResult": lambda m: si.attribute_paths(m, PAIRS),
    "RotationResult": lambda m: si.digit_rotation(m, TWINS.free[:2], ["zero"]),
    "LensResult": lambda m: si.logit_lens(m, TWINS),
    "ProbeResult": lambda m: si.linear_probe(m, "blocked", TWINS, {"new": FRESH}),
    "CircuitResult": lambda m: si.trace_circuit(
        si.planted_model(None), TWINS[:2], FRESH[:2], keep=0, steps=1
    ),
    "ContextResult": lambda m: si.cross_contexts(m, TWINS, [1]),
    "MatchResult": lambda m: si.match_digits(m, TWINS),
    "SplitResult": lambda m: si.split_attention(m, TWINS),
    "HypothesisResult": lambda m: si.weigh_hypotheses(m, TWINS[:2], FRESH[:2], 4),
    "EdgeResult": lambda m: si.trace_edges(
        m, TWINS, FRESH, ranking="gradients", steps=1, by_role=True, sizes=[3]
    ),
    "SubspaceResult": subspace,
    "InterchangeResult": lambda m: si.interchange(
        m, si.CausalModel.built_in(), {"row": NEURON}, si.hidden_singles(200), 8
    ),
    "Features": features,
    "ExampleResult": lambda m: si.top_examples(m, TWINS, NEURON, 2),
    "ModelsResult": lambda m: si.map_models([m], lambda each: 1.0),
    "SweepResult": lambda m: si.SweepResult(pd.DataFrame([SCORE]), Path(), [], [], {}),
    "ComparisonResult": lambda m: si.compare_models(m, m, TWINS),
}


def test_every_public_plot_takes_axes():
    plots = {name: getattr(getattr(si, name), "plot", None) for name in si.__all__}
    plots = {name: plot for name, plot in plots.items() if plot}
    assert all("ax" in inspect.signature(plot).parameters for plot in plots.values())
    assert set(plots) - set(DRAWN) == {"Result", "Exploration", "FullHouse", "NakedSingle"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "CircuitResult")) for n in DRAWN]
)
def test_a_plot_keeps_to_its_own_half_of_a_figure(name):
    model = tiny_model(n_layers=2)
    model.declare_training("digits-unpadded")
    figure = Figure((24, 6), layout="constrained")
    left, right = figure.subplots(1, 2)
    assert DRAWN[name](model).plot(ax=right) is figure
    figure.draw_without_rendering()
    drawn = [axes for axes in figure.axes if axes.has_data() or axes.texts]
    assert drawn
    assert min(axes.bbox.x0 for axes in drawn) >= left.bbox.x1


def test_the_board_is_drawn_from_a_grid_with_marks_by_name():
    axes = Figure().subplots()
    image = si.draw_board(axes, GRID, np.eye(6), {"blocker": [(2, 5)]})
    assert (image.get_array() == np.eye(6)).all()
    assert "".join(text.get_text() for text in axes.texts) == str(GRID).replace(".", "")
    assert np.round(axes.patches[0].get_center()).tolist() == [4, 1]
    with pytest.raises(si.InputError, match="36 cells"):
        si.draw_board(axes, [1, 2, 3])


@pytest.mark.parametrize("across", ["head", "token"])
def test_each_cell_of_a_grid_is_its_own_site_s_effect(model, across):
    sites = si.make_sites(model, ["readout", "cells"], ["z", "resid_pre"])[::-1]
    result = si.patch(model, PAIRS, sites)
    drawn = {}
    for axes in result.plot(across=across).axes[:-1]:
        title = axes.get_title().partition(": ")[2]
        for (layer, column), value in np.ndenumerate(axes.images[0].get_array()):
            drawn[title, layer, axes.get_xticklabels()[column].get_text()] = value
    expected = {}
    for site, effect in zip(sites, result.to_frame()["effect"], strict=True):
        if across == "token":
            title = site.kind if site.head is None else f"z, head {site.head}"
            expected[title, site.layer, site.role] = effect
        elif site.head is not None:
            expected[f"z at {site.role}", site.layer, str(site.head)] = effect
    assert drawn == pytest.approx(expected, abs=1e-6)


def test_a_sweep_that_no_grid_can_show_is_refused(model):
    heads = si.make_sites(model, "readout", "z")
    for sites, message in (([heads], "one site in each patch"), ([NEURON], "no whole site")):
        with pytest.raises(si.InputError, match=message):
            si.patch(model, PAIRS, sites).plot(across="head")


def test_a_pdf_has_fonts_that_can_be_edited(tmp_path):
    GRID.plot().savefig(tmp_path / "grid.pdf")
    content = (tmp_path / "grid.pdf").read_bytes()
    assert b"/FontFile2" in content
    assert b"/Type3" not in content


@pytest.mark.slow
def test_a_saved_circuitsvis_view_draws_itself(model, page, tmp_path):
    view, path = si.attention_patterns(model, TWINS).circuitsvis(), tmp_path / "view.html"
    view.save_html(path)
    with pytest.raises(si.InputError, match="exists"):
        view.save_html(path)
    page.goto(path.as_uri())
    page.wait_for_selector("text=L2H1")
    page.select_option("select", "0")
    page.wait_for_selector("text=L0H1")
    assert "L2H" not in page.inner_text("body")
