"""The two patching experiments on how a Naked Single's skill reaches a Hidden Single."""

import numpy as np
from jaxtyping import Float

from sudoku_interp.errors import InputError
from sudoku_interp.interp.evaluation import condition_of
from sudoku_interp.interp.patch_result import PatchResult
from sudoku_interp.interp.patching import patch_twins, twin_difference
from sudoku_interp.interp.sites import Site, Sweep
from sudoku_interp.interp.twins import Twins
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.tasks.formats import Layout

#: Twins within distribution, or several sets of them to average.
Reference = Twins | list[Twins] | None


def naked_twins(model: HookedSudokuTransformer, twins: Twins) -> Twins:
    """The same twins as Naked Singles, in the form that the model was trained on."""
    condition = condition_of(model)
    if not condition.has_subtasks:
        raise InputError(f"a {condition.name} model was never trained on Naked Singles.")
    return twins.as_naked_singles(condition.naked_layout, condition.naked_lines)


def twin_gap(
    model: HookedSudokuTransformer, twins: Twins, reference: Reference = None
) -> Float[np.ndarray, "n"]:
    """The twin difference within distribution, minus that of `twins`.

    By default the reference is the same twins, rotated to each of the model's trained digits.
    """
    digits = condition_of(model).split.trained.digits
    sides = [reference] if isinstance(reference, Twins) else reference
    sides = sides or [twins.with_digit(digit) for digit in digits]
    if any(len(side) != len(twins) for side in sides):
        raise InputError(f"a reference needs as many twins as it is compared with, {len(twins)}.")
    within = np.mean([twin_difference(model, side) for side in sides], axis=0)
    return within - twin_difference(model, twins)


def patch_naked_into_hidden(
    model: HookedSudokuTransformer,
    twins: Twins,
    sites: Site | Sweep | None = None,
    *,
    reference: Reference = None,
) -> PatchResult:
    """Patch a Naked Single on the same grid, digit and cell into each Hidden Single, and back.

    The first direction shows what suffices to repair the Hidden Single, and the second what breaks
    the Naked Single. Both are shares of the gap between `reference` and `twins`, as in `twin_gap`.
    """
    if twins.blocked.format.task != "hidden_single":
        raise InputError("these twins must be Hidden Singles; their Naked Singles are made here.")
    naked, gap = naked_twins(model, twins), twin_gap(model, twins, reference)
    repair = patch_twins(model, naked, twins, sites, gap=gap, direction="naked into hidden")
    return repair.joined(
        patch_twins(model, twins, naked, sites, gap=-gap, direction="hidden into naked")
    )


def patch_layouts(
    model: HookedSudokuTransformer, twins: Twins, sites: Site | Sweep | None = None
) -> PatchResult:
    """Patch between padded Naked Singles, which align with a Hidden Single, and unpadded ones.

    The layout that the model was trained on is the first donor. The other is new to it for every
    digit, so run a trained digit beside a held-out one.
    """
    condition = condition_of(model)
    own, own_name = naked_twins(model, twins), condition.naked_layout
    other_name: Layout = "padded" if own_name == "unpadded" else "unpadded"
    other = twins.as_naked_singles(other_name, condition.naked_lines)
    forward = patch_twins(model, own, other, sites, direction=f"{own_name} into {other_name}")
    return forward.joined(
        patch_twins(model, other, own, sites, direction=f"{other_name} into {own_name}")
    )
