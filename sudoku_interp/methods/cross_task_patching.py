"""The two patching experiments on how a Naked Single's skill reaches a Hidden Single."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from sudoku_interp.engine.measure import Item, Sweep
from sudoku_interp.engine.metrics import Metric
from sudoku_interp.engine.sites import Site
from sudoku_interp.errors import InputError
from sudoku_interp.methods.activation_patching import patch_twins, twin_difference
from sudoku_interp.methods.patch_result import PatchResult
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.record import (
    allow_unseen_formats,
    condition_of,
)
from sudoku_interp.tasks.formats import HIDDEN_SINGLE, LINE_ROLES, N_LINES, Layout
from sudoku_interp.tasks.twins import Twins, check_twins

#: Twins within distribution, or several sets of them to average.
Reference = Twins | list[Twins] | None


def naked_twins(model: HookedSudokuTransformer, twins: Twins) -> Twins:
    """Return the same twins as Naked Singles, in the form that the model was trained on."""
    condition = condition_of(model)
    if not condition.has_subtasks:
        raise InputError(f"a {condition.name} model was never trained on Naked Singles.")
    return check_twins(twins).as_naked_singles(condition.naked_layout, condition.naked_lines)


def in_both_layouts(model: HookedSudokuTransformer, twins: Twins) -> dict[str, Twins]:
    """Return the twins as Naked Singles of each layout, the trained one first."""
    condition = condition_of(model)
    other: Layout = "padded" if condition.naked_layout == "unpadded" else "unpadded"
    return {
        condition.naked_layout: naked_twins(model, twins),
        other: twins.as_naked_singles(other, condition.naked_lines),
    }


def at_every_line(model: HookedSudokuTransformer, sites: Sequence[Site]) -> tuple[Site, ...] | None:
    """Return the sites, with each that lies in a line repeated for all five lines.

    Return None if the model's Naked Singles have too few lines to supply them.
    """
    in_lines = [site for site in sites if site.role in LINE_ROLES]
    if in_lines and condition_of(model).naked_lines < N_LINES:
        return None
    return (
        *(site for site in sites if site not in in_lines),
        *(replace(s, role=f"line{i + 1}.{s.role}") for s in in_lines for i in range(N_LINES)),
    )


def twin_gap(
    model: HookedSudokuTransformer,
    twins: Twins,
    reference: Reference = None,
    metric: Metric | None = None,
) -> Float[np.ndarray, "n"]:
    """Return the twin difference within distribution, minus that of `twins`.

    By default the reference is the same twins, rotated to each of the model's trained digits.
    """
    check_twins(twins)
    sides = [reference] if isinstance(reference, Twins) else reference
    sides = sides or [twins.with_digit(d) for d in condition_of(model).split.trained.digits]
    if any(len(side) != len(twins) for side in sides):
        raise InputError(f"a reference needs as many twins as it is compared with, {len(twins)}.")
    within = np.mean([twin_difference(model, side, metric=metric) for side in sides], axis=0)
    return within - twin_difference(model, twins, metric=metric)


def _both_ways(
    model: HookedSudokuTransformer,
    sides: dict[str, Twins],
    sites: Item | Sweep | None,
    metric: Metric | None,
    gap: Float[np.ndarray, "n"] | None = None,
) -> PatchResult:
    """Patch the first of two named sets of twins into the second, and then back."""

    def one_way(donor: str, recipient: str, sign: int) -> PatchResult:
        return patch_twins(
            model,
            sides[donor],
            sides[recipient],
            sites,
            gap=None if gap is None else sign * gap,
            direction=f"{donor} into {recipient}",
            metric=metric,
        )

    first, second = sides
    return one_way(first, second, 1).joined(one_way(second, first, -1))


def patch_naked_into_hidden(
    model: HookedSudokuTransformer,
    twins: Twins,
    sites: Item | Sweep | None = None,
    *,
    reference: Reference = None,
    metric: Metric | None = None,
) -> PatchResult:
    """Return the effects of patching each Hidden Single from its Naked Single, and back.

    The first direction shows what suffices to restore the Hidden Single, and the second what breaks
    the Naked Single. Both are shares of the gap between `reference` and `twins`, as in `twin_gap`.
    """
    if check_twins(twins).blocked.format != HIDDEN_SINGLE:
        raise InputError("these twins must be Hidden Singles; their Naked Singles are made here.")
    sides = {"naked": naked_twins(model, twins), "hidden": twins}
    return _both_ways(model, sides, sites, metric, twin_gap(model, twins, reference, metric))


def patch_layouts(
    model: HookedSudokuTransformer,
    twins: Twins,
    sites: Item | Sweep | None = None,
    *,
    metric: Metric | None = None,
) -> PatchResult:
    """Return the effects of patching between padded and unpadded Naked Singles.

    The layout that the model was trained on is the first donor. The other is new to it for every
    digit, so run a trained digit beside a held-out one.
    """
    with allow_unseen_formats():
        return _both_ways(model, in_both_layouts(model, twins), sites, metric)
