"""Activation patching by role, on any pairs and on twins."""

from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from sudoku_interp.engine.measure import Group, Item, Sweep, as_groups, measure, site_of
from sudoku_interp.engine.metrics import Metric, Scorer, metric_name
from sudoku_interp.engine.reuse import once
from sudoku_interp.engine.sites import Site, make_sites
from sudoku_interp.errors import InputError, check_type
from sudoku_interp.methods.patch_result import PatchResult
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.problems_or_twins import blocked_minus_free, both_twins
from sudoku_interp.tasks.twins import Twins, check_twins

PATTERN_NOTE = (
    "A pattern patch copies the donor's attention on the tokens that both sides have, gives none "
    "to tokens that only the recipient has, and rescales it to sum to 1."
)


def _groups(
    model: HookedSudokuTransformer, pairs: Pairs, sites: Item | Sweep | None
) -> list[Group]:
    check_model(model)
    check_type(
        "pairs", pairs, Pairs, "Pairs(donor, recipient) makes them; for twins, see patch_twins."
    )
    return as_groups(make_sites(model, pairs.shared_roles) if sites is None else sites)


def _describe(pairs: Pairs, groups: list[Group]) -> dict[str, Any]:
    sides = {"recipient": pairs.unmatched, "donor": pairs.reversed().unmatched}
    notes = [f"Only the {side} has: {', '.join(roles)}." for side, roles in sides.items() if roles]
    items = [item for group in groups for item in group]
    if notes and any(isinstance(item, Site) and item.kind == "pattern" for item in items):
        notes.append(PATTERN_NOTE)
    actions = [[getattr(item, "action", "") for item in group] for group in groups]
    return {
        "sites": [[site_of(item).fields() for item in group] for group in groups],
        "actions": actions if any(map(any, actions)) else None,
        "notes": notes,
    }


def patch(
    model: HookedSudokuTransformer,
    pairs: Pairs,
    sites: Item | Sweep | None = None,
    *,
    metric: Metric | None = None,
    all_lines: bool = False,
) -> PatchResult:
    """Return the effect of patching each site in turn from donors into recipients.

    An entry of `sites` may also be an intervention, such as `Zero(site)`, or a list of either that
    acts as one. By default the sites are the stream, heads, MLPs, Q, K, V and patterns at every
    shared text role, and the metric is the logit difference, no minus yes. `all_lines` measures at
    every line's read-out, and the default metric is then their mean.
    """
    groups = _groups(model, pairs, sites)
    read = pairs.readouts(all_lines)
    values = measure(model, pairs, groups, Scorer(metric), read=read, with_donors=True)
    recipient, donor, patched = values[None, 0], values[None, 1], values[None, 2:]
    return PatchResult(
        directions=["donor into recipient"],
        metric=metric_name(metric, pairs),
        recipient=recipient,
        donor=donor,
        gap=donor - recipient,
        effect=patched - recipient[:, None],
        leakage=None,
        puzzles=pairs.puzzles,
        **_describe(pairs, groups),
    )


def twin_pairs(donor: Twins, recipient: Twins) -> Pairs:
    """Return each recipient twin (blocked, then free) with each donor twin (likewise)."""
    if len(check_twins(donor)) != len(check_twins(recipient)):
        raise InputError(f"cannot pair {len(donor)} donor twins with {len(recipient)} recipients.")
    return Pairs(
        Problems.of([donor.blocked, donor.free] * 2),
        Problems.of([recipient.blocked] * 2 + [recipient.free] * 2),
        np.tile(recipient.line, 4),
        np.tile(donor.line, 4),
    )._with_one_set_of_roles(4)


def _follows_donor(values: Float[np.ndarray, "patch 2 2 n"]) -> Float[np.ndarray, "patch n"]:
    """Return how far the metric moves with the donor's twin, whichever the recipient is."""
    return np.asarray((values[:, :, 0] - values[:, :, 1]).mean(axis=1))


def patch_twins(
    model: HookedSudokuTransformer,
    donor: Twins,
    recipient: Twins,
    sites: Item | Sweep | None = None,
    *,
    gap: Float[np.ndarray, "n"] | None = None,
    direction: str = "donor into recipient",
    metric: Metric | None = None,
) -> PatchResult:
    """Return the change in the twin difference when twins are patched into twins.

    Leakage is the part for which the patch carried the answer itself: how much more the result
    follows the donor's grid than it does when the recipients are their own donors. `gap` is what
    counts as full recovery; by default, the donor's twin difference minus the recipient's.
    """
    pairs = twin_pairs(donor, recipient)
    groups = _groups(model, pairs, sites)
    values = measure(model, pairs, groups, Scorer(metric), with_donors=True)
    values = values.reshape(-1, 2, 2, len(donor))
    matched = values[:, 0, 0] - values[:, 1, 1]
    own_donors = pairs._with_own_kind(Problems.of([recipient.blocked, recipient.free] * 2))
    unchanged = measure(model, own_donors, groups, Scorer(metric))[1:]
    leakage = _follows_donor(values[2:] - unchanged.reshape(-1, 2, 2, len(donor)))
    return PatchResult(
        directions=[direction],
        metric=metric_name(metric, pairs, of_twins=True),
        recipient=matched[None, 0],
        donor=matched[None, 1],
        gap=(matched[1] - matched[0] if gap is None else gap)[None],
        effect=(matched[2:] - matched[0])[None],
        leakage=leakage[None],
        puzzles=recipient.puzzles,
        **_describe(pairs, groups),
    )


def twin_difference(
    model: HookedSudokuTransformer, twins: Twins, *, metric: Metric | None = None
) -> Float[np.ndarray, "n"]:
    """Return no minus yes at the read-out, or `metric`, with the blocker minus without it."""
    pairs = both_twins(twins)
    values = partial(measure, model, pairs, [], Scorer(metric))
    return blocked_minus_free(once(model, pairs, ("twins", id(metric)), values)[0])
