"""Patching sweeps as heat maps."""

import numpy as np
from matplotlib.figure import Figure

from sudoku_interp.errors import check_choice
from sudoku_interp.interp.patch_result import PatchResult
from sudoku_interp.interp.path_result import PathResult
from sudoku_interp.interp.sites import Site
from sudoku_interp.views import style

_PANELS = {"z": "heads and MLPs", "mlp_out": "heads and MLPs", "q": "Q", "k": "K", "v": "V"}
_MOST_UNITS = 15


def plot_patching(result: PatchResult, kinds: tuple[str, ...] | None = None) -> Figure:
    """With twins, each direction gets a second row: the effect less leakage, where that differs."""
    if any(len(group) > 1 for group in result.groups):
        return _bars(result)
    sites = [group[0] for group in result.groups]
    present = list(dict.fromkeys(site.kind for site in sites))
    kinds = (kinds,) if isinstance(kinds, str) else kinds or tuple(present)
    for kind in kinds:
        check_choice("kind of site in this result", kind, present)
    panels: dict[str, list[int]] = {}
    for index, site in enumerate(sites):
        if site.kind in kinds:
            panels.setdefault(_PANELS.get(site.kind, site.kind), []).append(index)

    rows = []
    for index, direction in enumerate(result.directions):
        effect, gap = result.effect[index].mean(axis=-1), result.gap[index].mean()
        rows.append((f"{direction}\n(gap {gap:+.1f})", effect))
        if result.leakage is not None and gap > 0:
            rows.append(
                (f"{direction},\nleakage aside", effect - result.leakage[index].mean(axis=-1))
            )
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
    left, right, top, bottom, gutter = 1.1, 1.0, 0.5, 0.95, 0.58
    across, down = 0.17 * max(n_roles, 6), 0.15 * max(n_units, 10)
    width = left + right + len(panels) * (across + gutter) - gutter
    height = top + bottom + len(rows) * (down + 0.12) - 0.12
    figure = style.NotebookFigure(figsize=(width, height), facecolor="white")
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
    bar = figure.colorbar(image, cax=figure.add_axes(place), extend="both")
    bar.set_label(f"change in {result.metric}", parse_math=False, size=9)
    return figure


def plot_paths(result: PathResult) -> Figure:
    frame = result.to_frame().replace(" at all$", "", regex=True)
    senders, receivers = (list(dict.fromkeys(frame[end])) for end in ("sender", "receiver"))
    table = frame.pivot_table("effect", "sender", "receiver").loc[senders, receivers].to_numpy()
    figure = style.new_figure(3.5 + 0.22 * len(receivers), 2.0 + 0.22 * len(senders))
    axes, limit = figure.subplots(), max(1e-6, frame["effect"].abs().max())
    image = style.heat_map(
        axes, table, senders, receivers, cmap=style.SIGNED, vmin=-limit, vmax=limit
    )
    axes.set(xlabel="receiver", ylabel="sender", facecolor=style.FAINT)
    axes.set_title(f"Change in {result.metric} ({result.method})", size=10, parse_math=False)
    figure.colorbar(image, ax=axes, pad=0.01)
    return figure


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


def _bars(result: PatchResult, most: int = 25) -> Figure:
    frame = result.to_frame()
    figure = style.new_figure(
        8, 0.4 + len(result.directions) * (0.9 + 0.25 * min(most, len(result.sites)))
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
    return figure
