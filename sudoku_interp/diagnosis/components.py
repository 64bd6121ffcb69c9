"""Choosing the few components that restore a Hidden Single, and testing them on fresh puzzles."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.diagnosis.records import (
    CaseRecord,
    Component,
    RandomSets,
    Recovery,
    UnrelatedDonors,
    WrongToken,
)
from sudoku_interp.diagnosis.shift import Sides
from sudoku_interp.diagnosis.shortlist import every_site
from sudoku_interp.engine.measure import measure
from sudoku_interp.engine.runner import Run
from sudoku_interp.engine.sites import Site
from sudoku_interp.engine.statistics import (
    Estimate,
    as_estimate,
    is_clear,
    mean_interval,
    proportion_interval,
    share_interval,
)
from sudoku_interp.methods.activation_patching import patch_twins, twin_effects
from sudoku_interp.methods.cross_task_patching import at_every_line, naked_twins, twin_gap
from sudoku_interp.methods.patch_result import PatchResult, less_leakage
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.record import condition_of
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.conditions import as_own_naked_singles
from sudoku_interp.tasks.generate import hidden_singles
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.twins import Twins

#: The failure is localised when this many components recover this share of the gap, leakage aside,
MOST_COMPONENTS, LOCALISED = 3, 0.7
#: and beat this share of random sets.
BEATS_RANDOM = 0.95
RANDOM_SETS = 100
#: The search stops at this recovery, or when one more component adds less than the gain.
_ENOUGH, _LEAST_GAIN = 0.9, 0.05
#: Recoveries this close count as equal.
_TIE = 0.01
#: How many of the best single components are tried as additions.
_SHORTLIST = 40

Components = tuple[Site, ...]


def _components(sites: Iterable[Site]) -> list[Site]:
    return [site for site in sites if not site.kind.startswith("resid")]


def acting_role(kind: str, role: str, writer: str) -> str:
    """Return where a component acts: a key or a value, at the token that writes the next word."""
    return writer if kind in ("k", "v") else role


def search_components(
    alone: dict[Site, float], recover: Callable[[list[Components]], Float[np.ndarray, "set"]]
) -> Components:
    """Start from the component that recovers most `alone`, and add whichever helps most."""
    ranked = sorted(alone, key=lambda site: -alone[site])[:_SHORTLIST]
    # Whatever passes an effect on has that effect too, so of equals the first is the source.
    tied = [site for site in ranked if alone[site] >= alone[ranked[0]] - _TIE]
    chosen: Components = (min(tied, key=lambda site: (site.layer, site.kind == "mlp_out")),)
    best = alone[chosen[0]]
    while len(chosen) < MOST_COMPONENTS and best < _ENOUGH:
        trials = [(*chosen, site) for site in ranked if site not in chosen]
        shares = recover(trials)
        if shares.max() < best + _LEAST_GAIN:
            break
        chosen, best = trials[shares.argmax()], shares.max()
    return chosen


def choose_components(
    model: HookedSudokuTransformer, sweep: PatchResult, twins: Twins
) -> Components:
    """Return the few components that best restore these Hidden Singles from their Naked Singles."""
    gap, naked = sweep.gap[0].mean(), naked_twins(model, twins)
    alone = dict(
        zip((g[0] for g in sweep.groups), less_leakage(sweep).mean(axis=1) / gap, strict=True)
    )
    return search_components(
        {site: alone[site] for site in _components(alone)},
        lambda sets: less_leakage(patch_twins(model, naked, twins, sets)).mean(axis=1) / gap,
    )


def as_components(chosen: Components, alone: list[Estimate | None]) -> list[Component]:
    return [
        Component(name=str(s), kind=s.kind, layer=s.layer, role=s.role, head=s.head, alone=share)
        for s, share in zip(chosen, alone, strict=True)
    ]


def random_sets(chosen: Components, pool: list[Site], rng: np.random.Generator) -> list[Components]:
    """Return other sets of as many components, drawn from the same layers."""
    options = [[site for site in pool if site.layer == like.layer] for like in chosen]
    sets: list[Components] = []
    while len(sets) < RANDOM_SETS:
        group = tuple(sites[rng.integers(len(sites))] for sites in options)
        if len(set(group)) == len(chosen) and set(group) != set(chosen):
            sets.append(group)
    return sets


def share_of_gap(values: np.ndarray, gap: np.ndarray, puzzles: np.ndarray) -> Estimate | None:
    return as_estimate(share_interval(values, gap, puzzles)) if is_clear(gap, puzzles) else None


def confirm_components(
    model: HookedSudokuTransformer, chosen: Components, first_line: Sides
) -> Recovery:
    """Return what the components recover on fresh twins, together and alone."""
    twins, puzzles = first_line[0], first_line[0].puzzles
    naked, gap = naked_twins(model, twins), twin_gap(model, *first_line)
    result = patch_twins(model, naked, twins, [chosen, *((site,) for site in chosen)])
    assert result.leakage is not None
    repair = less_leakage(result)
    recovery = share_of_gap(repair[0], gap, puzzles) if gap.mean() > 0 else None
    return {
        "n": len(twins),
        "twin_difference": {
            "held_out": float(result.recipient.mean()),
            "within": float((result.recipient[0] + gap).mean()),
            "naked_single": float(result.donor.mean()),
        },
        "gap": as_estimate(mean_interval(gap, puzzles)),
        "components": as_components(
            chosen, [share_of_gap(each, gap, puzzles) for each in repair[1:]]
        ),
        "recovery": recovery,
        "leakage": share_of_gap(result.leakage[0, 0], gap, puzzles),
        "recovery_on_all_lines": None,
        "loss_in_reverse": None,
    }


def against_chance(
    model: HookedSudokuTransformer,
    chosen: Components,
    sides: Sides,
    n: int,
    rng: np.random.Generator,
) -> RandomSets:
    """Rank the components among random sets, drawn from every component, on the first `n` twins.

    Ranking needs fewer twins than an interval does.
    """
    twins, gap = sides[0][:n], twin_gap(model, *sides)
    naked = naked_twins(model, twins)
    controls = random_sets(chosen, _components(every_site(model, naked, twins)), rng)
    repairs = less_leakage(patch_twins(model, naked, twins, [chosen, *controls])).mean(axis=1)
    has_gap = gap.mean() > 0 and is_clear(gap, sides[0].puzzles)
    return {
        "beaten": float((repairs[0] > repairs[1:]).mean()),
        "recoveries": (repairs[1:] / gap[:n].mean()).tolist() if has_gap else [],
    }


def recovery_on(
    model: HookedSudokuTransformer, chosen: Components, sides: Sides
) -> Estimate | None:
    """Return the share of the gap that the components recover on these twins, leakage aside."""
    twins = sides[0]
    repair = less_leakage(patch_twins(model, naked_twins(model, twins), twins, [chosen]))[0]
    return share_of_gap(repair, twin_gap(model, *sides), twins.puzzles)


def loss_in_reverse(
    model: HookedSudokuTransformer, chosen: Components, sides: Sides
) -> Estimate | None:
    """Return the share of the gap that Naked Singles lose with their Hidden Singles' components."""
    twins = sides[0]
    (effect,) = twin_effects(model, twins, naked_twins(model, twins), [chosen])
    return share_of_gap(-effect, twin_gap(model, *sides), twins.puzzles)


def recovers_enough(repair: Recovery | WrongToken) -> bool:
    return repair["recovery"] is not None and repair["recovery"]["value"] >= LOCALISED


def verdict_of(repair: Recovery | WrongToken) -> str:
    if not repair["recovery"]:
        return "inconclusive"
    if recovers_enough(repair) and repair["random_sets"]["beaten"] >= BEATS_RANDOM:
        return "localised"
    return "distributed"


def evidence_of(case: CaseRecord) -> Recovery | WrongToken | None:
    """Return the patching on which a case's verdict rests, if it named any components."""
    if case.get("verdict") not in ("localised", "distributed"):
        return None
    return case.get("wrong_token") or case.get("repair")


def accuracy_with_unrelated_donors(
    model: HookedSudokuTransformer, chosen: Components, problems: Problems, rng: np.random.Generator
) -> UnrelatedDonors | None:
    """Return how often every number and answer is right, with and without the patch at each line.

    Each donor asks about the same digit and cells on an unrelated grid, so it cannot carry the
    answer. None where a component lies in a line, and the model's Naked Singles have too few lines.
    """
    condition = condition_of(model)
    if not len(problems) or (group := at_every_line(model, chosen)) is None:
        return None
    unrelated = hidden_singles(2 * len(problems), seed=rng)[::2]
    donors = as_own_naked_singles(condition, replace(problems, grids=unrelated.grids))
    # Fixed words are left out: a donor was never trained to predict them, so a patch spoils them.
    form = problems.format
    written = N_CELLS + np.flatnonzero(form.written(model.cfg.question_supplied) & form.varies)

    def is_right(logits: Tensor, run: Run) -> Tensor:
        return (logits.argmax(dim=-1) == send(run.pairs.tokens()[:, written], model.device)).all(
            dim=-1
        )

    read = np.tile(written - 1, (len(problems), 1))
    marks = measure(model, Pairs(donors, problems), [group], is_right, read=read)
    before, after = (proportion_interval(float(each.mean()), len(each)) for each in marks)
    return {"n": len(problems), "before": before, "after": after}
