"""The result of a patching sweep."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sudoku_interp.engine import statistics
from sudoku_interp.engine.grouping import by_group
from sudoku_interp.engine.measure import Group, site_of
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.sites import Site
from sudoku_interp.errors import InputError, check_choice
from sudoku_interp.methods.patch_grids import Across, plot_grids
from sudoku_interp.plotting import style

_PANELS = {"z": "heads and MLPs", "mlp_out": "heads and MLPs", "q": "Q", "k": "K", "v": "V"}
_MOST_UNITS = 15


@dataclass(frozen=True, eq=False, repr=False)
class PatchResult(Result):
    """Every array has a value for each example on its last axis. `to_frame` gives their means."""

    directions: list[str]
    #: The sites of each patch, as the fields of `Site`.
    sites: list[list[dict[str, Any]]]
    metric: str
    #: The metric without a patch.
    recipient: Float[np.ndarray, "direction n"]
    donor: Float[np.ndarray, "direction n"]
    #: The change that counts as full recovery.
    gap: Float[np.ndarray, "direction n"]
    #: The metric with a patch, minus the recipient's.
    effect: Float[np.ndarray, "direction patch n"]
    #: For twins, the part of the effect for which the patch carried the answer itself.
    leakage: Float[np.ndarray, "direction patch n"] | None
    puzzles: statistics.Puzzles
    #: Which tokens had no counterpart, and what was done about them.
    notes: list[str]
    #: What was done at each site, such as "zero". It is empty for a patch from the donor.
    actions: list[list[str]] | None = None

    @classmethod
    def of(
        cls,
        direction: str,
        groups: Sequence[Group],
        metric: str,
        puzzles: statistics.Puzzles,
        *,
        recipient: Float[np.ndarray, "n"],
        donor: Float[np.ndarray, "n"],
        patched: Float[np.ndarray, "patch n"],
        gap: Float[np.ndarray, "n"] | None = None,
        leakage: Float[np.ndarray, "patch n"] | None = None,
        notes: Sequence[str] = (),
    ) -> Self:
        """Return a sweep in one direction. By default the gap is the donor minus the recipient."""
        actions = [[getattr(item, "action", "") for item in group] for group in groups]
        return cls(
            directions=[direction],
            sites=[[site_of(item).fields() for item in group] for group in groups],
            actions=actions if any(map(any, actions)) else None,
            metric=metric,
            recipient=recipient[None],
            donor=donor[None],
            gap=(donor - recipient if gap is None else gap)[None],
            effect=(patched - recipient)[None],
            leakage=None if leakage is None else leakage[None],
            puzzles=puzzles,
            notes=list(notes),
        )

    @property
    def groups(self) -> list[tuple[Site, ...]]:
        return [tuple(Site(**site) for site in group) for group in self.sites]

    def joined(self, other: Self) -> Self:
        """Return this sweep and another of the same sites and puzzles, as two directions."""
        names = ("recipient", "donor", "gap", "effect", "leakage")
        arrays: dict[str, Any] = {
            n: np.concatenate([getattr(self, n), getattr(other, n)]) for n in names
        }
        return replace(self, directions=self.directions + other.directions, **arrays)

    def to_frame(self, *, by: Any = None) -> pd.DataFrame:
        """A row for each direction and patch, with 95% bootstrap intervals over puzzles.

        `effect` is the metric with the patch minus without. `recovery` is its share of the gap, as
        a ratio of means. It is NaN if the gap is under one logit, or if the gap's interval holds
        zero. For twins it splits into `leakage` and `repair`, the rest.
        """
        if by is not None:
            return by_group(self, by)
        rows = []
        for index, group in enumerate(self.groups):
            actions = self.actions[index] if self.actions else [""] * len(group)
            names = (
                f"{action} {site}".strip() for action, site in zip(actions, group, strict=True)
            )
            fields = {
                k: v for k, v in self.sites[index][0].items() if not isinstance(v, list | tuple)
            }
            rows.append({"site": " + ".join(names), **(fields if len(group) == 1 else {})})
        labels = pd.DataFrame(rows)
        labels = labels.astype({n: "Int64" for n in ("layer", "head", "neuron") if n in labels})
        least = statistics.least_gap(self.metric)
        frames = []
        for index, direction in enumerate(self.directions):
            effect = self.effect[index]
            gap = self.gap[index]
            shares = {"recovery": effect}
            if self.leakage is not None:
                shares |= {"repair": effect - self.leakage[index], "leakage": self.leakage[index]}
            columns = {"effect": statistics.mean_interval(effect, self.puzzles)}
            for name, values in shares.items():
                columns[name] = statistics.share_interval(values, gap, self.puzzles, least)
            frame = labels.copy()
            frame.insert(0, "direction", direction)
            for name, (value, low, high) in columns.items():
                frame[name] = value
                frame[f"{name}_low"] = low
                frame[f"{name}_high"] = high
            frames.append(frame)
        return pd.concat(frames, ignore_index=True)

    def plot(
        self,
        kinds: tuple[str, ...] | None = None,
        *,
        across: Across | None = None,
        ax: Axes | None = None,
    ) -> Figure:
        """A heat map of layers and heads by role, for each direction and kind of site.

        `across="head"` draws layers by heads instead, and `across="token"` layers by roles.

        The default map shows the 15 heads and MLPs with the largest effects, and the table has all.
        """
        if across is None:
            return plot_patching(self, kinds, ax)
        check_choice("value of across:", across, ("head", "token"))
        if max(map(len, self.sites)) > 1 or _mixes_actions(self):
            raise InputError("a grid needs one site in each patch, and the same action at each.")
        sites = [group[0] for group in self.groups]
        shown = np.flatnonzero(np.isin([site.kind for site in sites], _kinds_shown(sites, kinds)))
        effects = {}
        for index, direction in enumerate(self.directions):
            effects[direction] = self.effect[index, shown].mean(axis=-1)
            if self.leakage is not None:
                aside = less_leakage(self, index)[shown]
                effects[f"{direction}, leakage aside"] = aside.mean(axis=-1)
        return plot_grids([sites[index] for index in shown], effects, across, self.metric, ax)


def _kinds_shown(sites: list[Site], kinds: tuple[str, ...] | None) -> tuple[str, ...]:
    present = list(dict.fromkeys(site.kind for site in sites))
    kinds = (kinds,) if isinstance(kinds, str) else kinds or tuple(present)
    for kind in kinds:
        check_choice("kind of site in this result", kind, present)
    return kinds


def _mixes_actions(result: PatchResult) -> bool:
    return len({actions[0] for actions in result.actions or ()}) > 1


def less_leakage(result: PatchResult, direction: int = 0) -> Float[np.ndarray, "patch n"]:
    """Return one direction's effects on twins, without the part that copies the answer."""
    assert result.leakage is not None
    return result.effect[direction] - result.leakage[direction]


def plot_patching(
    result: PatchResult, kinds: tuple[str, ...] | None = None, ax: Axes | None = None
) -> Figure:
    """With twins, each direction gets a second row: the effect less leakage, where that differs."""
    sites = [group[0] for group in result.groups]
    cells = {(_PANELS.get(site.kind, site.kind), site.unit, site.role) for site in sites}
    # A heat map has one cell for each site, and cannot say what was done there.
    if len(cells) < sum(map(len, result.sites)) or _mixes_actions(result):
        return _bars(result, ax)
    kinds = _kinds_shown(sites, kinds)
    panels: dict[str, list[int]] = {}
    for index, site in enumerate(sites):
        if site.kind in kinds:
            panels.setdefault(_PANELS.get(site.kind, site.kind), []).append(index)

    rows = []
    for index, direction in enumerate(result.directions):
        effect = result.effect[index].mean(axis=-1)
        gap = result.gap[index].mean()
        rows.append((f"{direction}\n(gap {gap:+.1f})", effect))
        if result.leakage is not None and gap > 0:
            rows.append((f"{direction},\nleakage aside", less_leakage(result, index).mean(axis=-1)))
    # The gap sets the scale, so that a sweep which finds nothing looks like nothing.
    limit = max(np.abs(result.gap.mean(axis=-1)).max(), 1.0 if result.leakage is not None else 1e-6)
    limit = (
        max(limit, np.abs(result.effect.mean(axis=-1)).max()) if result.leakage is None else limit
    )
    strength = np.abs([values for _, values in rows]).max(axis=0)
    cut = {title: _strongest(sites, indices, strength) for title, indices in panels.items()}
    panels = {
        title if len(kept) == len(panels[title]) else f"{title}\n(top {_MOST_UNITS})": kept
        for title, kept in cut.items()
    }
    n_roles = len({site.role for site in sites})
    n_units = max(len({sites[i].unit for i in indices}) for indices in panels.values())
    # Placed by hand, in inches: automatic layout takes seconds over this many labels.
    left = 1.1
    right = 1.0
    top = 0.5
    bottom = 0.95
    gutter = 0.58
    across = 0.17 * max(n_roles, 6)
    down = 0.15 * max(n_units, 10)
    width = left + right + len(panels) * (across + gutter) - gutter
    height = top + bottom + len(rows) * (down + 0.12) - 0.12
    figure = style.new_figure(width, height, ax)
    if ax is None:
        style.whole(figure).set_layout_engine("none")
    edges = {
        "left": left / width,
        "right": 1 - right / width,
        "bottom": bottom / height,
        "top": 1 - top / height,
    }
    spacing = {"wspace": gutter / across, "hspace": 0.12 / down}
    grid = figure.subplots(len(rows), len(panels), squeeze=False, gridspec_kw=edges | spacing)
    for index, (row, (label, values)) in enumerate(zip(grid, rows, strict=True)):
        for axes, indices in zip(row, panels.values(), strict=True):
            table, units, roles = _table([sites[i] for i in indices], values[indices])
            columns = roles if index == len(rows) - 1 else []
            image = style.heat_map(
                axes, table, units, columns, cmap=style.SIGNED, vmin=-limit, vmax=limit
            )
        row[0].set_ylabel(label, size=9)
    for axes, title in zip(grid[0], panels, strict=True):
        axes.set_title(title, size=10, y=1)
    length = min(3.0, height - top - bottom) / height
    place = (1 - 0.85 / width, (edges["bottom"] + edges["top"] - length) / 2, 0.14 / width, length)
    beside: dict[str, Any] = {"cax": figure.add_axes(place)} if ax is None else {"ax": grid}
    bar = figure.colorbar(image, extend="both", **beside)
    bar.set_label(f"change in {result.metric}", parse_math=False, size=9)
    return style.whole(figure)


def _strongest(sites: list[Site], indices: list[int], strength: np.ndarray) -> list[int]:
    """The sites of the heads and MLPs with the largest effects anywhere, in their own order."""
    ranked = dict.fromkeys(sites[i].unit for i in sorted(indices, key=lambda i: -strength[i]))
    shown = list(ranked)[:_MOST_UNITS]
    return [index for index in indices if sites[index].unit in shown]


def _table(sites: list[Site], values: np.ndarray) -> tuple[np.ndarray, list[str], list[str]]:
    units = list(dict.fromkeys(site.unit for site in sorted(sites, key=lambda site: site.layer)))
    roles = list(dict.fromkeys(site.role for site in sites))
    table = np.full((len(units), len(roles)), np.nan)
    for site, value in zip(sites, values, strict=True):
        table[units.index(site.unit), roles.index(site.role)] = value
    return table, units, roles


def _bars(result: PatchResult, ax: Axes | None, most: int = 25) -> Figure:
    frame = result.to_frame()
    figure = style.new_figure(
        8, 0.4 + len(result.directions) * (0.9 + 0.25 * min(most, len(result.sites))), ax
    )
    grid = figure.subplots(len(result.directions), squeeze=False)[:, 0]
    for axes, (direction, rows) in zip(grid, frame.groupby("direction", sort=False), strict=True):
        rows = rows.loc[rows["effect"].abs().nlargest(most).index[::-1]]
        places = np.arange(len(rows))
        axes.barh(places, rows["effect"], color=style.TRAINED)
        axes.hlines(places, rows["effect_low"], rows["effect_high"], color=style.INK)
        axes.set_yticks(
            places, [name if len(name) < 70 else name[:67] + "..." for name in rows["site"]], size=8
        )
        axes.set_title(str(direction), size=10, parse_math=False)
        axes.set_xlabel(f"change in {result.metric}", parse_math=False)
    return style.whole(figure)
