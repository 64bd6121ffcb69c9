"""Activation patching by role, on any pairs and on twins."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from einops import reduce
from jaxtyping import Float

from sudoku_interp.engine.measure import Group, Item, Sweep, as_groups, measure
from sudoku_interp.engine.metrics import Metric, Scorer, metric_name
from sudoku_interp.engine.reuse import once
from sudoku_interp.engine.sites import Site, make_sites
from sudoku_interp.errors import InputError, check_type
from sudoku_interp.methods.patch_result import PatchResult
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.problems_or_twins import Subjects, blocked_minus_free, both_twins
from sudoku_interp.tasks.roles import Lines
from sudoku_interp.tasks.twins import Twins, check_twins

PATTERN_NOTE = (
    "A pattern patch copies the donor's attention on the tokens that both sides have, gives none "
    "to tokens that only the recipient has, and rescales it to sum to 1."
)
#: Which twin stands on each side of the four crossings: 0 is the blocked one, and 1 the free.
_DONORS = (0, 1, 0, 1)
_RECIPIENTS = (0, 0, 1, 1)


def _notes(pairs: Pairs, groups: list[Group]) -> list[str]:
    sides = {"recipient": pairs.unmatched, "donor": pairs.reversed().unmatched}
    notes = [f"Only the {side} has: {', '.join(roles)}." for side, roles in sides.items() if roles]
    items = [item for group in groups for item in group]
    if notes and any(isinstance(item, Site) and item.kind == "pattern" for item in items):
        notes.append(PATTERN_NOTE)
    return notes


def _sweep(
    model: HookedSudokuTransformer,
    pairs: Pairs,
    sites: Item | Sweep | None,
    metric: Metric | None,
    all_lines: bool = False,
) -> tuple[list[Group], Float[np.ndarray, "2+patch pair"]]:
    """Return the patches, and the metric of the recipients, of the donors and under each patch."""
    check_model(model)
    groups = as_groups(make_sites(model, pairs.shared_roles) if sites is None else sites)
    read = pairs.readouts(all_lines)
    return groups, measure(model, pairs, groups, Scorer(metric), read=read, with_donors=True)


def patch(
    model: HookedSudokuTransformer,
    pairs: Pairs | Twins,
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

    Of twins, each is patched from the other, and the metric is the twin difference. A full swap
    turns its sign, so an ablation that only erases it recovers half of the gap.

    Tokens with no counterpart in the donor are listed in the result's `notes`, and patching one is
    an error. A pattern patch copies the donor's attention on shared tokens, gives none to the rest,
    and rescales it to sum to 1. A patch of scores leaves the rest as they are.
    """
    if not isinstance(pairs, Twins):
        check_type("pairs", pairs, Pairs, "Pairs(donor, recipient) makes them, or give twins.")
    subjects = Subjects.of(pairs)
    groups, values = _sweep(model, subjects.pairs, sites, metric, all_lines)
    values = subjects.paired(values)
    return PatchResult.of(
        "each twin into the other" if subjects.are_twins else "donor into recipient",
        groups,
        metric_name(metric, subjects.pairs, subjects.are_twins),
        subjects.puzzles,
        recipient=values[0],
        donor=values[1],
        patched=values[2:],
        notes=_notes(subjects.pairs, groups),
    )


def _crossed(twins: Twins, sides: Sequence[int]) -> tuple[Problems, Lines]:
    """Return these sides of the first twins, then of the second, and so on. Blocked is side 0."""
    rows = (np.arange(len(twins))[:, None] + len(twins) * np.array(sides)).ravel()
    return Problems.of([twins.blocked, twins.free])[rows], twins.line.repeat(len(sides))


def twin_pairs(donor: Twins, recipient: Twins) -> Pairs:
    """Return four pairs for each twin: each recipient (blocked, then free) with each donor.

    They stand together, so that a batch runs each problem once.
    """
    if len(check_twins(donor)) != len(check_twins(recipient)):
        raise InputError(f"cannot pair {len(donor)} donor twins with {len(recipient)} recipients.")
    donors, donor_lines = _crossed(donor, _DONORS)
    recipients, lines = _crossed(recipient, _RECIPIENTS)
    # A token has one role in all four crossings.
    sides = [_crossed(twins, [side] * 4) for twins in (recipient, donor) for side in (0, 1)]
    return Pairs(donors, recipients, lines, donor_lines)._with_sides(sides)


def _leakage(
    model: HookedSudokuTransformer,
    pairs: Pairs,
    recipient: Twins,
    groups: list[Group],
    metric: Metric | None,
    patched: Float[np.ndarray, "patch 4*n"],
) -> Float[np.ndarray, "patch n"]:
    """Return how much more the metric follows the donor's twin than with donors of its own kind."""
    own_donors = pairs._with_own_kind(_crossed(recipient, _DONORS)[0])
    extra = patched - measure(model, own_donors, groups, Scorer(metric))[1:]
    by_donor = reduce(extra, "patch (n own donor) -> donor patch n", "mean", own=2, donor=2)
    return np.asarray(by_donor[0] - by_donor[1])


def twin_effects(
    model: HookedSudokuTransformer, donor: Twins, recipient: Twins, sites: Item | Sweep
) -> Float[np.ndarray, "patch n"]:
    """Return the `effect` of `patch_twins` alone, without the crossings that measure leakage."""
    matched = np.tile(np.equal(_DONORS, _RECIPIENTS), len(recipient))
    values = _sweep(model, twin_pairs(donor, recipient)[matched], sites, None)[1]
    differences = values[:, 0::2] - values[:, 1::2]
    return differences[2:] - differences[0]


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
    groups, values = _sweep(model, pairs, sites, metric)
    matched = values[:, 0::4] - values[:, 3::4]
    return PatchResult.of(
        direction,
        groups,
        metric_name(metric, pairs, of_twins=True),
        recipient.puzzles,
        recipient=matched[0],
        donor=matched[1],
        patched=matched[2:],
        gap=gap,
        leakage=_leakage(model, pairs, recipient, groups, metric, values[2:]),
        notes=_notes(pairs, groups),
    )


def twin_difference(
    model: HookedSudokuTransformer, twins: Twins, *, metric: Metric | None = None
) -> Float[np.ndarray, "n"]:
    """Return no minus yes at the read-out, or `metric`, with the blocker minus without it."""
    pairs = both_twins(twins)
    values = partial(measure, model, pairs, [], Scorer(metric))
    return blocked_minus_free(once(model, pairs, ("twins", id(metric)), values)[0])
