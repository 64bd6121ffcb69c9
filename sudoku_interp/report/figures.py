"""The figures of the page. Its reader never types a role's name, so they label roles in words."""

from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from sudoku_interp.circuits.node_result import CircuitResult
from sudoku_interp.methods.attention_patterns import AttentionResult
from sudoku_interp.methods.patch_result import PatchResult
from sudoku_interp.plotting import style
from sudoku_interp.report.wording import describe_role, label_role


def plot_sweep(result: PatchResult) -> Figure:
    sites = [[site | {"role": label_role(site["role"])} for site in each] for each in result.sites]
    return replace(result, sites=sites).plot()


def plot_attention(result: AttentionResult) -> Figure:
    names = [label_role(name) for name in result.role_names]
    return replace(result, role=describe_role(result.role), role_names=names).plot()


def plot_circuit(result: CircuitResult) -> Figure:
    """A component's job depends on the name of its role, so here only the axis takes the words."""
    figure = result.plot()
    axes = figure.axes[0]
    roles = [tick.get_text().replace("\n", "_") for tick in axes.get_xticklabels()]
    axes.set_xticklabels([label_role(role).replace(" ", "\n") for role in roles])
    return figure


def plot_shift(within: AttentionResult, held_out: AttentionResult) -> Figure:
    before, after = (result.by_role().mean(axis=-1) for result in (within, held_out))
    heads = style.head_labels(range(before.shape[0]), before.shape[1])
    seen = np.flatnonzero(before.max(axis=(0, 1)) > 0)
    roles = [label_role(within.role_names[index]) for index in seen]
    change = (after - before).reshape(len(heads), -1)[:, seen]
    limit = max(0.25, np.abs(change).max())
    figure = style.new_figure(7.4, 1.8 + 0.2 * len(heads))
    axes = figure.subplots()
    image = style.heat_map(axes, change, heads, roles, cmap=style.SIGNED, vmin=-limit, vmax=limit)
    source = describe_role(within.role)
    axes.set_title(f"Attention from {source}: held out minus within distribution", size=10)
    figure.colorbar(image, ax=axes, pad=0.01, label="change in attention")
    return style.whole(figure)
