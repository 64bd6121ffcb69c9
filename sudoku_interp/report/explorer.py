"""One problem under every rotation, as each of some models answers it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sudoku_interp.diagnosis.records import Report
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.sites import Site
from sudoku_interp.errors import InputError, check_type, listed
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.internals import unwrapped
from sudoku_interp.report.explorer_page import explorer_html, explorer_page
from sudoku_interp.report.explorer_views import (
    ExplorerData,
    View,
    head_that_matters,
    held_out_with,
    nearest_trained,
    own_naked_singles,
    patched_view,
    plain_view,
)
from sudoku_interp.report.wording import PARTS
from sudoku_interp.storage.files import PathLike, refuse_overwrite, write_bytes
from sudoku_interp.sudoku.geometry import DIGITS
from sudoku_interp.tasks.batch import Problem, Problems
from sudoku_interp.tasks.vocabulary import PAD, to_words

Models = (
    HookedSudokuTransformer
    | Sequence[HookedSudokuTransformer]
    | Mapping[str, HookedSudokuTransformer]
)


@dataclass(frozen=True, eq=False, repr=False)
class Exploration(ExplorerData, Result):
    """In a notebook this is the explorer. It needs no kernel and no network."""

    def to_frame(self) -> pd.DataFrame:
        """Each model's reply for each candidate digit."""
        return pd.DataFrame(
            {
                "model": name,
                "digit": digit,
                "held_out": digit in held_out,
                "correct": bool((reply == truth).all()),
                "reply": " ".join(to_words(reply[: np.flatnonzero(reply != PAD).max() + 1])),
            }
            for name, held_out, own in zip(
                self.names, self.held_out_digits, self.replies, strict=True
            )
            for digit, reply, truth in zip(DIGITS, own, self.truths, strict=True)
        )

    def plot(self, *, ax: Axes | None = None) -> Figure:
        raise InputError("the explorer is interactive: use save_html, or figure_2 for a picture.")

    def save_html(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the explorer as a page of its own."""
        refuse_overwrite(path, overwrite)
        write_bytes(path, explorer_page(self).encode())

    def _repr_html_(self) -> str:
        return explorer_html(self)


def _named(models: Models) -> list[tuple[str, HookedSudokuTransformer]]:
    if isinstance(models, Mapping):
        named = [(str(name), model) for name, model in models.items()]
    else:
        some: Any = models if isinstance(models, list | tuple) else [models]
        sources = [getattr(model, "provenance", None) for model in some]
        named = [(str(sources[i] or f"model {i + 1}"), model) for i, model in enumerate(some)]
    if not named or not all(
        isinstance(unwrapped(model), HookedSudokuTransformer) for _, model in named
    ):
        raise InputError("give a loaded model, or a list or dict of them.")
    return named


def _stacked(arrays: Sequence[np.ndarray | None]) -> Any:
    """Return one array with a row for each model, filled up with zeros, or None if none has any."""
    if not (given := [array for array in arrays if array is not None]):
        return None
    stack = np.zeros((len(arrays), *np.max([a.shape for a in given], axis=0)), given[0].dtype)
    for row, array in zip(stack, arrays, strict=True):
        if array is not None:
            row[tuple(map(slice, array.shape))] = array
    return stack


def _name(site: Site) -> str:
    part = {**PARTS, "mlp_out": "output"}.get(site.kind, site.kind)
    return f"{site.unit}'s {part}"


def explore(
    models: Models, problem: Problem, *, patch: Site | Sequence[Site] | None = None
) -> Exploration:
    """Return a page on which you pick a head and a digit, and see where each token attends.

    A Hidden Single is shown beside its Naked Single, with a switch that patches the sites in
    `patch` from one into the other. By default that is the head which best restores held-out
    digits on a few twins, if any head does. `patch=()` leaves the switch out. A problem that is
    held out whatever its digit, such as a held-out row, is shown beside the nearest trained one.

    The page shows the model's own replies with wrong words flagged. Under a patch, a reply's fixed
    words are supplied. It needs no kernel or network, and its menus work by keyboard.
    """
    named, one = _named(models), Problems.of(problem)
    if len(one) != 1:
        raise InputError(f"the explorer shows one problem, not {len(one)}.")
    if one.format.rules.new_words:
        raise InputError(
            "the explorer shows the built-in tasks. For yours, see attention_patterns."
        )
    given = None if patch is None else listed(patch)
    for site in given or ():
        check_type("each entry of patch", site, Site)
    rotations = Problems.of([one.with_digit(digit) for digit in DIGITS])
    subtasks, neighbours, patches, views = [], [], [], []
    for _, model in named:
        naked = own_naked_singles(model, rotations)
        sites = given if given is not None else head_that_matters(model) if naked else []
        trained = nearest_trained(model, rotations)
        subtasks.append(naked)
        neighbours.append(trained)
        patches.append([{"layer": s.layer, "head": s.head, "name": _name(s)} for s in sites])
        views.append(
            {
                "": plain_view(model, rotations),
                "naked_": plain_view(model, naked) if naked else None,
                "patched_": patched_view(model, rotations, sites) if sites else None,
                "trained_": plain_view(model, trained) if trained else None,
            }
        )
    arrays = {
        kind + part: _stacked([getattr(own[kind], part, None) for own in views])
        for kind in views[0]
        for part in View._fields
    }
    return Exploration(
        names=[name for name, _ in named],
        sizes=[[model.cfg.n_layers, model.cfg.n_heads] for _, model in named],
        held_out_digits=[held_out_with(model, rotations) for _, model in named],
        roles=list(one.format.roles),
        goal=int(one.goals[0]),
        grids=rotations.grids,
        truths=rotations.text,
        digit=int(one.digits[0]),
        naked_roles=[list(naked.format.roles) if naked else [] for naked in subtasks],
        naked_truths=_stacked([naked.text if naked else None for naked in subtasks]),
        patches=patches,
        trained_goals=[int(trained.goals[0]) if trained else None for trained in neighbours],
        trained_truths=_stacked([trained.text if trained else None for trained in neighbours]),
        **arrays,
    )


def opened_on_the_cause(exploration: Exploration, report: Report) -> Exploration:
    """Return a report's explorer, so that it opens on the head which the report blames."""
    focus = None
    if (mechanism := report.get("mechanism")) and mechanism["head"]:
        head = [int(number) for number in mechanism["head"].removeprefix("L").split("H")]
        focus = {"head": head, "role": mechanism["role"]}
    if report["puzzles"].get("unmatched") and report["cases"][0].get("attention"):
        # These reports stored only held-out digits, though their example is held out with all.
        exploration = replace(exploration, held_out_digits=[list(DIGITS)])
    return replace(exploration, focus=focus)
