"""Attention knockout: stopping heads from attending to some tokens, or to any others."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.engine.edits import Edit
from sudoku_interp.engine.interventions import Intervention, Scene
from sudoku_interp.engine.measure import Sweep, as_groups, measure
from sudoku_interp.engine.metrics import Metric, Scorer, metric_name
from sudoku_interp.engine.runner import Run
from sudoku_interp.engine.sites import KEY_KINDS, Site, make_sites
from sudoku_interp.errors import InputError, check_choice, check_type, listed
from sudoku_interp.methods.cross_task_patching import Reference, twin_gap
from sudoku_interp.methods.patch_result import PatchResult
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.problems_or_twins import Subjects
from sudoku_interp.tasks.twins import Twins

Roles = str | Sequence[str]


class Knockout(Intervention):
    """Hide the tokens with the roles in `targets` from a site's queries, or with `force`, the rest.

    A query that would be left with nothing to see is left alone.
    """

    _sees_every_token = False

    def __init__(self, site: Site, targets: Roles, force: bool = False) -> None:
        self.site = replace(site, kind="attn_scores")
        self.targets = listed(targets)
        self.force = force

    def _edit(self, scene: Scene, run: Run, at: slice) -> Edit:
        chosen = np.any([run.where(target) for target in self.targets], axis=0)
        hidden = send(chosen != self.force, scene.model.device)[:, None, None]

        def change(scores: Float[Tensor, "batch query head key"]) -> Tensor:
            masked = scores.masked_fill(hidden, -torch.inf)
            return torch.where(masked.amax(dim=-1, keepdim=True).isneginf(), scores, masked)

        return Edit(self.site, run.where(self.site.role), change=change)


def _require_an_effect(
    model: HookedSudokuTransformer, pairs: Pairs, role: str, to: Roles, force: bool
) -> None:
    tokens = send(pairs[:1].tokens(model.cfg.new_words), model.device)
    bias = model.attention_bias(tokens[:, N_CELLS:], model.position_ids(tokens))
    length = int(pairs.readout.max()) + 1
    visible = (bias[0, :, :length, :length] > -torch.inf).any(dim=0).cpu().numpy()
    hidden = np.any([pairs.tokens_with(each)[:, :length] for each in listed(to)], axis=0) != force
    if not (
        pairs.tokens_with(role)[:, :length] & (hidden @ visible.T) & (~hidden @ visible.T)
    ).any():
        raise InputError(f"attention from {role} to {to} cannot be changed, or there is none.")


def knocked_out(
    model: HookedSudokuTransformer,
    twins: Twins | Pairs,
    groups: Sequence[Sequence[Site]],
    to: Roles,
    force: bool = False,
    metric: Metric | None = None,
) -> Float[np.ndarray, "1+group n"]:
    """Return the metric as it is, and then under the knockout of each group of heads."""
    subjects = Subjects.of(twins)
    pairs = subjects.pairs
    asking = sorted({site.role for group in groups for site in group})
    for role in (*listed(to), *asking):
        pairs.check_role(role, needs_donor=False)
    for role in asking:
        _require_an_effect(model, pairs, role, to, force)
    knockouts = [tuple(Knockout(site, to, force) for site in group) for group in groups]
    return subjects.paired(measure(model, pairs, knockouts, Scorer(metric)))


def _sweep(
    model: HookedSudokuTransformer,
    twins: Twins | Pairs,
    to: Roles,
    heads: Site | Sweep | None,
    gap: Float[np.ndarray, "n"] | None,
    metric: Metric | None,
) -> PatchResult:
    check_model(model)
    if not isinstance(twins, Pairs):
        advice = "make_twins(n) makes them. Pairs, as from make_minimal_pairs, serve too."
        check_type("twins", twins, Twins, advice)
    subjects = Subjects.of(twins)
    groups: Any = as_groups(make_sites(model, "readout", "pattern") if heads is None else heads)
    for site in {site for group in groups for site in group}:
        check_type("each head", site, Site)
        check_choice("kind of site for attention", site.kind, KEY_KINDS)
    values = knocked_out(model, twins, groups, to, gap is not None, metric)
    full = -values[0] if gap is None else gap
    return PatchResult.of(
        f"{'no' if gap is None else 'all'} attention to {' and '.join(listed(to))}",
        groups,
        metric_name(metric, subjects.pairs, subjects.are_twins),
        subjects.puzzles,
        recipient=values[0],
        donor=values[0] + full,
        patched=values[1:],
        gap=full,
    )


def knock_out(
    model: HookedSudokuTransformer,
    twins: Twins | Pairs,
    to: Roles,
    heads: Site | Sweep | None = None,
    *,
    metric: Metric | None = None,
) -> PatchResult:
    """Return the effect of stopping each head in turn from attending to the roles in `to`.

    `heads` are "pattern" sites, by default every head at the read-out; a list within it acts as
    one. `recovery` is the share of the twin difference that is lost.

    Of pairs, the recipients are run, and `recovery` is the share of their own metric that is lost.
    On minimal pairs that is the lead of a recipient's next token over its donor's.

    A cell has the same role in both twins, so hiding it never gives the answer away. A token that
    would see nothing is left alone.
    """
    return _sweep(model, twins, to, heads, None, metric)


def force_attention(
    model: HookedSudokuTransformer,
    twins: Twins,
    to: Roles,
    heads: Site | Sweep | None = None,
    *,
    reference: Reference = None,
    metric: Metric | None = None,
) -> PatchResult:
    """Return the effect of letting each head in turn attend only to the roles in `to`.

    `recovery` is a share of the gap to `reference`, which by default is the trained digits.
    """
    return _sweep(model, twins, to, heads, twin_gap(model, twins, reference, metric), metric)
