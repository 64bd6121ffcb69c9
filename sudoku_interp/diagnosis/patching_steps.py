"""The steps of `localise` that patch from Naked Singles, and into them."""

from dataclasses import replace
from functools import partial

import numpy as np

from sudoku_interp.diagnosis.cases import Case
from sudoku_interp.diagnosis.components import (
    accuracy_with_unrelated_donors,
    against_chance,
    choose_components,
    confirm_components,
    loss_in_reverse,
    recovers_enough,
    recovery_on,
)
from sudoku_interp.diagnosis.records import (
    LayoutRecord,
    RandomSets,
    Recovery,
)
from sudoku_interp.diagnosis.shortlist import NOTE, every_site, shortlist
from sudoku_interp.diagnosis.study import Study
from sudoku_interp.engine.sites import Site
from sudoku_interp.engine.statistics import as_estimate, is_clear, mean_interval
from sudoku_interp.methods.activation_patching import patch_twins
from sudoku_interp.methods.cross_task_patching import (
    in_both_layouts,
    naked_twins,
    patch_layouts,
    twin_gap,
)
from sudoku_interp.methods.patch_result import PatchResult
from sudoku_interp.model.record import allow_unseen_formats
from sudoku_interp.tasks.twins import Twins

_NAKED, _LAYOUTS = "patching from a Naked Single", "patching between Naked Single layouts"


def patch_from_naked_singles(study: Study) -> None:
    if study.worst and study.condition.has_subtasks and study.condition.stepwise:
        for case in study.falling or [study.worst]:
            study.cases[case]["repair"] = study.attempt(
                f"{_NAKED} for {case.name}", _recovery, case
            )
        return
    reason = "there are no held-out problems, so no gap to recover"
    if not study.condition.has_subtasks:
        reason = "this model was never trained on Naked Singles"
    elif not study.condition.stepwise:
        reason = "a direct answer has no lines to patch"
    for name in (_NAKED, _LAYOUTS):
        study.skip(name, reason)


def _sites(study: Study, donor: Twins, recipient: Twins) -> list[Site]:
    return (every_site if study.thorough else shortlist)(study.model, donor, recipient)


def _keep_sweep(study: Study, name: str, sweep: PatchResult) -> None:
    """A result says so itself if it leaves out some heads."""
    study.results[name] = sweep if study.thorough else replace(sweep, notes=[*sweep.notes, NOTE])


def _recovery(study: Study, case: Case) -> Recovery | None:
    model, (twins, within) = study.model, case.twins(study.choose, study.n, 1)
    naked, gap = naked_twins(model, twins), twin_gap(model, twins, within)
    sites = _sites(study, naked, twins)
    sweep = patch_twins(model, naked, twins, sites, gap=gap, direction="naked into hidden")
    _keep_sweep(study, case.sweep, sweep)
    if case not in study.falling:
        return None
    if gap.mean() < 0 or not is_clear(gap, twins.puzzles):
        return {"gap": as_estimate(mean_interval(gap, twins.puzzles)), "recovery": None}
    fresh = case.twins(study.confirm, 3 * study.n, 1)
    study.chosen[case] = chosen = choose_components(model, sweep, twins)
    record = confirm_components(model, chosen, fresh)
    # Otherwise the random sets cannot change the verdict, and wait for the further checks.
    if recovers_enough(record):
        record["random_sets"] = _against_chance(study, case)
    return record


def _against_chance(study: Study, case: Case) -> RandomSets:
    n = len(case.twins(study.choose, study.n, 1)[0])
    fresh, rng = case.twins(study.confirm, 3 * study.n, 1), np.random.default_rng((study.seed, 12))
    return against_chance(study.model, study.chosen[case], fresh, n, rng)


def patch_in_reverse(study: Study) -> None:
    for case in study.cases:
        if isinstance(sweep := study.results.get(case.sweep), PatchResult):
            study.progress(f"patching into a Naked Single for {case.name}")
            model, (twins, _) = study.model, case.twins(study.choose, study.n, 1)
            naked, gap = naked_twins(model, twins), -sweep.gap[0]
            study.results[case.sweep] = sweep.joined(
                patch_twins(
                    model, twins, naked, sweep.groups, gap=gap, direction="hidden into naked"
                )
            )


def check_components(study: Study) -> None:
    for case in study.chosen:
        study.attempt(f"further checks of the components for {case.name}", _checks, case)


def _checks(study: Study, case: Case) -> None:
    model, chosen, record = study.model, study.chosen[case], study.cases[case]["repair"]
    assert record is not None
    if "random_sets" not in record:
        record["random_sets"] = _against_chance(study, case)
    sides = partial(case.twins, study.confirm, 3 * study.n)
    record["loss_in_reverse"] = loss_in_reverse(model, chosen, sides(1))
    record["recovery_on_all_lines"] = recovery_on(model, chosen, sides(None))
    problems = case.problems(study.confirm, 10 * study.n)
    rng = np.random.default_rng((study.seed, 15))
    record["with_strangers"] = accuracy_with_unrelated_donors(model, chosen, problems, rng)


def compare_layouts(study: Study) -> None:
    if study.worst and study.condition.has_subtasks and study.condition.stepwise:
        study.report["layouts"] = study.attempt(_LAYOUTS, _layouts, study.worst)


def _layouts(study: Study, case: Case) -> list[LayoutRecord]:
    twins, within = case.twins(study.choose, max(2, study.n // 2), 1)
    records = []
    for name, side in (("within", within[0]), ("held-out", twins)):
        with allow_unseen_formats():
            sites = _sites(study, *in_both_layouts(study.model, side).values())
        sweep = patch_layouts(study.model, side, sites)
        _keep_sweep(study, f"layouts-{name}", sweep)
        frame = sweep.to_frame()
        frame = frame[(frame["direction"] == sweep.directions[0]) & (frame["kind"] != "resid_pre")]
        best = frame.dropna(subset="repair").nlargest(3, "repair")
        rows = best[["site", "repair", "repair_low", "repair_high"]].to_numpy()
        records.append(
            LayoutRecord(
                twins=f"digit {side.blocked.digits[0]}" if case.digit else name,
                held_out=name == "held-out",
                n=len(sweep.puzzles),
                direction=sweep.directions[0],
                trained_layout=as_estimate(mean_interval(sweep.donor[0], sweep.puzzles)),
                other_layout=as_estimate(mean_interval(sweep.recipient[0], sweep.puzzles)),
                best=[{"name": row[0], "recovery": as_estimate(row[1:])} for row in rows],
            )
        )
    return records
