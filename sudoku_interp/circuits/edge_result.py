"""A ranking of edges, with the faithfulness of the circuits that it gives."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from sudoku_interp.circuits.edge_graph import EdgeGraph, edge_name
from sudoku_interp.circuits.evaluation import faithfulness
from sudoku_interp.engine import statistics
from sudoku_interp.engine.result import Result
from sudoku_interp.errors import InputError, check_float, check_int, check_type
from sudoku_interp.plotting import style
from sudoku_interp.plotting.graph import draw_graph

#: A picture of more edges than this cannot be read.
_MOST_DRAWN = 30


@dataclass(frozen=True, eq=False, repr=False)
class EdgeResult(Result):
    """Every edge of the model, best first. The circuit of size k is the first k of them.

    Those of its edges that lie on no path to the logits do nothing, and are left out of it.
    """

    senders: list[str]
    receivers: list[str]
    roles: list[str]
    #: Each edge's mean attribution, and the two ends of its 95% interval.
    attribution: Float[np.ndarray, "3 edge"]
    method: str
    metric: str
    #: The sizes of circuit that were run, from no edges to all.
    sizes: list[int]
    #: The metric on each fresh example, for the circuit of each size and for random ones.
    values: Float[np.ndarray, "size n"]
    random: Float[np.ndarray, "draw size n"]
    puzzles: statistics.Puzzles
    #: With donors of the same layout, a path must also start at the embeddings to do anything.
    same_layout: bool = False

    @cached_property
    def _names(self) -> list[str]:
        return list(map(edge_name, self.senders, self.receivers, self.roles))

    @cached_property
    def _graph(self) -> EdgeGraph:
        heads = {name for name in self.senders if "H" in name}
        n_layers = sum(name.endswith("MLP") for name in set(self.senders))
        last = self.roles[self.receivers.index("logits")]
        roles = (*(role for role in dict.fromkeys(self.roles) if role != last), last)
        return EdgeGraph(n_layers, len(heads) // n_layers, roles)

    def _on_a_path(self, size: int | None) -> list[int]:
        """Return the ranks of the circuit's edges."""
        graph = self._graph
        edges = graph.indices(self._names[: self._size(size)])
        is_kept = graph.connected(graph.mask(edges), self.same_layout)[graph.every]
        return np.flatnonzero(is_kept[edges]).tolist()

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each edge, best first."""
        ends = {"sender": self.senders, "receiver": self.receivers, "role": self.roles}
        bounds = zip(("attribution", "low", "high"), self.attribution, strict=True)
        return pd.DataFrame({"edge": self._names, **ends, **dict(bounds)})

    @property
    def curve(self) -> pd.DataFrame:
        """A row for each size, with its `faithfulness`, and the mean of the `random` circuits.

        Faithfulness is the share of the difference between no edges and all that a circuit keeps.
        It passes 1 where the edges left out work against the answer. It is NaN if that difference
        is under one logit or its interval holds zero, since there is then nothing to explain.
        """
        gained = self.values - self.values[0]
        shares = [faithfulness(each, gained[-1], self.puzzles, self.metric) for each in gained]
        frame = pd.DataFrame(shares).rename(columns={"value": "faithfulness"})
        frame.insert(0, "edges", self.sizes)
        gap = gained[-1].mean() if np.isfinite(shares[-1]["value"]) else np.nan
        if len(self.random):
            frame["random"] = (self.random - self.values[0]).mean(axis=2).mean(axis=0) / gap + 0.0
        return frame.assign(value=self.values.mean(axis=1))

    def smallest(self, keep: float = 0.9) -> int:
        """Return the smallest size on the curve whose faithfulness is at least `keep`."""
        check_float("keep", keep, 0, 1)
        enough = self.curve.query("faithfulness >= @keep")["edges"]
        return int(enough.iloc[0]) if len(enough) else self.sizes[-1]

    def _size(self, size: int | None) -> int:
        return self.smallest() if size is None else check_int("size", size, 0, len(self.senders))

    def circuit(self, size: int | None = None) -> list[str]:
        """Return those of the best edges that lie on a path: by default, enough to keep 90%."""
        return [self._names[rank] for rank in self._on_a_path(size)]

    def overlap(self, other: Self, size: int | None = None) -> dict[str, Any]:
        """Return the edges that two circuits share, and their Jaccard index beside chance."""
        check_type("the other circuit", other, EdgeResult)
        if set(self._names) != set(other._names):
            raise InputError("these circuits come from different graphs, so they cannot overlap.")
        mine = self.circuit(size)
        theirs = set(other.circuit(size))
        shared = [edge for edge in mine if edge in theirs]
        both = len(mine) + len(theirs)
        expected = len(mine) * len(theirs) / len(self.senders)
        return {
            "shared": shared,
            "jaccard": len(shared) / max(1, both - len(shared)),
            "chance": expected / max(1, both - expected),
        }

    def to_json(self, size: int | None = None) -> str:
        """Return a circuit in the node-link format that d3 and `networkx.node_link_graph` read."""
        edges = [
            {"source": sender, "target": target, "input": part, "role": role, "attribution": value}
            for sender, target, part, role, value in self._links(self._size(size))
        ]
        nodes = dict.fromkeys(edge[end] for edge in edges for end in ("source", "target"))
        about = {"method": self.method, "metric": self.metric}
        graph = {"graph": about, "nodes": [{"id": node} for node in nodes], "edges": edges}
        return json.dumps({"directed": True, "multigraph": True, **graph}, indent=1)

    def _links(self, size: int) -> list[tuple[str, str, str, str, float]]:
        """Return each edge's two nodes, which input of a head it enters, its role and its value."""
        links = []
        for index in self._on_a_path(size):
            receiver = self.receivers[index]
            node, _, part = receiver.partition(" ")
            node, part = (receiver, "") if part == "MLP" else (node, part)
            value = float(self.attribution[0, index])
            links.append((self.senders[index], node, part, self.roles[index], value))
        return links

    def plot(self, size: int | None = None, *, ax: Axes | None = None) -> Figure:
        """Draw the circuit beside the faithfulness curve."""
        figure = style.new_figure(10.5, 4.8, ax)
        graph, curve = figure.subplots(1, 2, width_ratios=[1.5, 1])
        self.plot_graph(size, ax=graph)
        return self.plot_curve(ax=curve)

    def plot_graph(self, size: int | None = None, *, ax: Axes | None = None) -> Figure:
        """Draw the best edges: by default the fewest that keep 90%, and 30 at most."""
        size = min(self.smallest(), _MOST_DRAWN) if size is None else self._size(size)
        axes = style.one_panel(6.5, 4.8, ax)
        kept = self.curve.set_index("edges")["faithfulness"]
        draw_graph(axes, links := self._links(size))
        share = f", which keep {kept[size]:.0%}" if np.isfinite(kept.get(size, np.nan)) else ""
        drawn = f"; {len(links)} lie on a path" if len(links) < size else ""
        axes.set_title(f"The best {size} of {len(self.senders):,} edges{share}{drawn}", size=10)
        return style.whole(axes)

    def plot_curve(self, *, ax: Axes | None = None) -> Figure:
        """Draw faithfulness against the number of edges, beside random circuits."""
        axes = style.one_panel(4.6, 3.4, ax)
        curve = self.curve
        axes.plot(
            curve["edges"], curve["faithfulness"], "o-", color=style.TRAINED, label="best edges"
        )
        axes.fill_between(
            curve["edges"], curve["low"], curve["high"], color=style.TRAINED, alpha=0.2
        )
        if "random" in curve:
            axes.plot(
                curve["edges"], curve["random"], "s:", color=style.INK, ms=4, label="random edges"
            )
        axes.axhline(1, color=style.FAINT, lw=1, zorder=0)
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.set(
            xlabel="edges in the circuit", ylabel="faithfulness on fresh puzzles", xlim=(-0.2, None)
        )
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        style.plain_legend(axes, loc="lower center", bbox_to_anchor=(0.62, 0.12))
        return style.whole(axes)
