"""Every result draws itself on given axes."""

import inspect

import numpy as np
import pytest
from conftest import GRID, tiny_model
from matplotlib.figure import Figure

import sudoku_interp as si

TWINS, FRESH = si.make_twins(6), si.make_twins(6, seed=1)
PAIRS = si.Pairs(TWINS.free, TWINS.blocked)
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
    "Features": features,
    "ExampleResult": lambda m: si.top_examples(m, TWINS, NEURON, 2),
    "ModelsResult": lambda m: si.map_models([m], lambda each: 1.0),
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
