"""Choosing the few components that restore a Hidden Single, and testing them on fresh puzzles."""

from dataclasses import replace

import numpy as np
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.diagnosis.records import Component, Recovery, UnrelatedDonors
from sudoku_interp.diagnosis.shift import Sides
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
from sudoku_interp.methods.activation_patching import patch_twins
from sudoku_interp.methods.cross_task_patching import naked_twins, twin_gap
from sudoku_interp.methods.patch_result import PatchResult
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer, condition_of
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import LINE_ROLES, N_LINES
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


def _repair(result: PatchResult) -> Float[np.ndarray, "patch n"]:
    assert result.leakage is not None
    return result.effect[0] - result.leakage[0]


def _components(sweep: PatchResult) -> list[Site]:
    return [group[0] for group in sweep.groups if not group[0].kind.startswith("resid")]


def choose_components(
    model: HookedSudokuTransformer, sweep: PatchResult, twins: Twins
) -> Components:
    """Start from the sweep's best component, and add whichever helps most."""
    gap = sweep.gap[0].mean()
    alone = dict(zip((g[0] for g in sweep.groups), _repair(sweep).mean(axis=1) / gap, strict=True))
    ranked = sorted(_components(sweep), key=lambda site: -alone[site])[:_SHORTLIST]
    # Whatever passes a repair on repairs too, so of equally good ones the first is the source.
    tied = [site for site in ranked if alone[site] >= alone[ranked[0]] - _TIE]
    chosen: Components = (min(tied, key=lambda site: (site.layer, site.kind == "mlp_out")),)
    best = alone[chosen[0]]
    while len(chosen) < MOST_COMPONENTS and best < _ENOUGH:
        trials = [(*chosen, site) for site in ranked if site not in chosen]
        shares = (
            _repair(patch_twins(model, naked_twins(model, twins), twins, trials)).mean(axis=1) / gap
        )
        if shares.max() < best + _LEAST_GAIN:
            break
        chosen, best = trials[shares.argmax()], shares.max()
    return chosen


def random_sets(chosen: Components, pool: list[Site], rng: np.random.Generator) -> list[Components]:
    """Return other sets of as many components, drawn from the same layers."""
    options = [[site for site in pool if site.layer == like.layer] for like in chosen]
    sets: list[Components] = []
    while len(sets) < RANDOM_SETS:
        group = tuple(sites[rng.integers(len(sites))] for sites in options)
        if len(set(group)) == len(chosen) and set(group) != set(chosen):
            sets.append(group)
    return sets


def _share(values: np.ndarray, gap: np.ndarray, puzzles: np.ndarray) -> Estimate | None:
    return as_estimate(share_interval(values, gap, puzzles)) if is_clear(gap, puzzles) else None


def confirm_components(
    model: HookedSudokuTransformer,
    chosen: Components,
    sweep: PatchResult,
    first_line: Sides,
    every_line: Sides,
    rng: np.random.Generator,
) -> Recovery:
    """Return the recovery on fresh twins: together, alone, in reverse, on all lines, by chance."""
    twins, puzzles = first_line[0], first_line[0].puzzles
    naked, gap = naked_twins(model, twins), twin_gap(model, *first_line)
    result = patch_twins(model, naked, twins, [chosen, *((site,) for site in chosen)])
    assert result.leakage is not None
    repair = _repair(result)
    recovery = _share(repair[0], gap, puzzles) if gap.mean() > 0 else None

    # Ranking needs fewer twins than an interval does. The chosen set is ranked on the same ones.
    few = slice(len(sweep.puzzles))
    controls = random_sets(chosen, _components(sweep), rng)
    random = _repair(patch_twins(model, naked[few], twins[few], controls)).mean(axis=1)
    beaten = float((repair[0, few].mean() > random).mean())

    spread = every_line[0]
    on_all = _repair(patch_twins(model, naked_twins(model, spread), spread, [chosen]))[0]
    reverse = patch_twins(model, twins, naked, [chosen]).effect[0, 0]
    return {
        "n": len(twins),
        "twin_difference": {
            "held_out": float(result.recipient.mean()),
            "within": float((result.recipient[0] + gap).mean()),
            "naked_single": float(result.donor.mean()),
        },
        "gap": as_estimate(mean_interval(gap, puzzles)),
        "components": [
            Component(
                name=str(s),
                kind=s.kind,
                layer=s.layer,
                role=s.role,
                head=s.head,
                alone=_share(alone, gap, puzzles),
            )
            for s, alone in zip(chosen, repair[1:], strict=True)
        ],
        "recovery": recovery,
        "leakage": _share(result.leakage[0, 0], gap, puzzles),
        "recovery_on_all_lines": _share(on_all, twin_gap(model, *every_line), spread.puzzles),
        "loss_in_reverse": _share(-reverse, gap, puzzles),
        "random_sets": {
            "beaten": beaten,
            "recoveries": (random / gap[few].mean()).tolist() if recovery else [],
        },
    }


def verdict_of(repair: Recovery) -> str:
    if not repair["recovery"]:
        return "inconclusive"
    beats_chance = repair["random_sets"]["beaten"] >= BEATS_RANDOM
    return (
        "localised" if repair["recovery"]["value"] >= LOCALISED and beats_chance else "distributed"
    )


def accuracy_with_unrelated_donors(
    model: HookedSudokuTransformer, chosen: Components, problems: Problems, rng: np.random.Generator
) -> UnrelatedDonors | None:
    """Return how often every number and answer is right, with and without the patch at each line.

    Each donor asks about the same digit and cells on an unrelated grid, so it cannot carry the
    answer. None where a component lies in a line, and the model's Naked Singles have too few lines.
    """
    condition = condition_of(model)
    in_lines = [site for site in chosen if site.role in LINE_ROLES]
    if not len(problems) or (in_lines and condition.naked_lines < N_LINES):
        return None
    group = (
        *(site for site in chosen if site not in in_lines),
        *(replace(s, role=f"line{i + 1}.{s.role}") for s in in_lines for i in range(N_LINES)),
    )
    unrelated = hidden_singles(2 * len(problems), seed=rng)[::2]
    donors = Problems.about_cells(
        condition.naked_layout,
        unrelated.grids,
        problems.digits,
        problems.cells[:, : condition.naked_lines],
    )
    # Fixed words are left out: a donor was never trained to predict them, so a patch spoils them.
    varies = np.array([word is None for _, word in problems.format.slots])
    written = N_CELLS + np.flatnonzero(
        problems.format.written(model.cfg.question_supplied) & varies
    )

    def is_right(logits: Tensor, run: Run) -> Tensor:
        return (logits.argmax(dim=-1) == send(run.pairs.tokens()[:, written], model.device)).all(
            dim=-1
        )

    read = np.tile(written - 1, (len(problems), 1))
    marks = measure(model, Pairs(donors, problems), [group], is_right, read=read)
    before, after = (proportion_interval(float(each.mean()), len(each)) for each in marks)
    return {"n": len(problems), "before": before, "after": after}
