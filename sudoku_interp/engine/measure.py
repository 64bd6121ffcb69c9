"""Running problems under interventions: `run`, `activations`, and the sweep behind the methods."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import overload

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.engine.edits import position_first
from sudoku_interp.engine.interventions import Intervention, Scene
from sudoku_interp.engine.metrics import Metric, Scorer
from sudoku_interp.engine.runner import Run, as_numpy, in_runs
from sudoku_interp.engine.sites import KEY_KINDS, Site
from sudoku_interp.errors import InputError, check_type, listed
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.tasks.batch import AnyProblems
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.problems_or_twins import Subjects
from sudoku_interp.tasks.roles import Line
from sudoku_interp.tasks.twins import Twins

#: A bare site stands for patching it from the donor.
Item = Site | Intervention
#: What a sweep takes: each entry is an item, or several that act together.
Sweep = Sequence[Item | Sequence[Item]]
Group = tuple[Item, ...]
#: Takes the logits of some variants and their run. Returns a tensor of shape [variant, batch, ...].
Score = Callable[[Float[Tensor, "variant batch read d_vocab"], Run], Tensor]


def site_of(item: Item) -> Site:
    if not isinstance(item, Site | Intervention):
        raise InputError(f"expected a Site or an intervention, not {item!r:.60}.")
    return item if isinstance(item, Site) else item.site


def as_groups(sweep: Item | Sweep) -> list[Group]:
    groups = [tuple(listed(entry)) for entry in listed(sweep)]
    if not groups or not all(groups):
        raise InputError("a sweep needs at least one site, and so does each group in it.")
    return groups


def measure(
    model: HookedSudokuTransformer,
    pairs: Pairs,
    groups: Sequence[Group],
    score: Score,
    *,
    read: Int[np.ndarray, "n read"] | None = None,
    with_donors: bool = False,
    ids: Int[Tensor, "#n text"] | None = None,
) -> Float[np.ndarray, "row n ..."]:
    """Return the score of the recipients as they are, and then under each group of items.

    If `with_donors`, the donors' own score comes second.
    """
    check_model(model)
    items = [item for group in groups for item in group]
    for site in set(map(site_of, items)):
        site.check(model)
    patched = {item for item in items if isinstance(item, Site)}
    for role, needs_donor in sorted(
        {(site_of(item).role, isinstance(item, Site)) for item in items}
    ):
        pairs.check_role(role, needs_donor)
    scene = Scene(model, pairs, [item for item in items if isinstance(item, Intervention)])
    # A user's values and functions are laid out over whole sequences.
    whole = any(item._sees_every_token for item in scene.interventions)

    def work(run: Run, at: slice) -> list[Tensor]:
        patches, donors = run.patches(patched) if patched or with_donors else ({}, run.logits)
        variants = [
            [
                patches[item] if isinstance(item, Site) else item._edit(scene, run, at)
                for item in group
            ]
            for group in groups
        ]
        plain = torch.stack([run.logits, donors][: 1 + with_donors])
        scores = []
        broken = []
        for logits in chain([plain], run.rerun(variants)):
            scores.append(score(logits, run))
            broken.append(logits.isnan().flatten(2).any(dim=2))
        return [torch.cat(found).transpose(0, 1) for found in (scores, broken)]

    hooks = {site.hook for site in patched}
    scores, broken = in_runs(
        model, pairs, work, hooks, read=read, whole=whole, ids=ids, only_read=not whole
    )
    if len(rows := broken.any(dim=0).nonzero()):
        index = int(rows[0]) - 1 - with_donors
        under = f"under {', '.join(map(str, groups[index]))}" if index >= 0 else "as it is"
        raise InputError(f"{under}, the model's logits are not numbers (NaN).")
    return as_numpy(scores.transpose(0, 1).contiguous())


def run(
    model: HookedSudokuTransformer,
    problems: AnyProblems | Twins | Pairs,
    interventions: Sequence[Intervention] = (),
    *,
    line: Line | None = None,
    metric: Metric | None = None,
) -> Float[np.ndarray, "n"]:
    """Return no minus yes at each problem's read-out, under all the interventions together.

    The model reads the correct text up to the read-out of `line`, which is 1 by default. `metric`
    takes the logits there and those problems, and returns one number for each. For twins, the
    result is the blocked one's value minus the free one's. Of pairs, the recipients are run.
    """
    subjects = Subjects.of(problems, line)
    group = tuple(listed(interventions))
    for item in group:
        check_type("each intervention", item, Intervention, "For a site, try Zero(site) or patch.")
    score = Scorer(metric, of_problems=not isinstance(problems, Pairs))
    return subjects.paired(measure(model, subjects.pairs, [group] if group else [], score)[-1])


@overload
def activations(
    model: HookedSudokuTransformer,
    problems: AnyProblems | Twins | Pairs,
    site: Site,
    *,
    line: Line | None = None,
) -> Float[Tensor, "problem ..."]: ...


@overload
def activations(
    model: HookedSudokuTransformer,
    problems: AnyProblems | Twins | Pairs,
    site: Sequence[Site],
    *,
    line: Line | None = None,
) -> dict[Site, Float[Tensor, "problem ..."]]: ...


def activations(
    model: HookedSudokuTransformer,
    problems: AnyProblems | Twins | Pairs,
    site: Site | Sequence[Site],
    *,
    line: Line | None = None,
) -> Float[Tensor, "problem ..."] | dict[Site, Float[Tensor, "problem ..."]]:
    """Return a site's activation in each problem, on the model's device.

    A list of sites gives a dict by site, from one pass. The shape is [problem, ...] if the role is
    one token in every problem. Otherwise it is [problem, token, ...], with NaN where a problem has
    fewer tokens than the rest. One head, neuron or direction has no axis of its own, and a subspace
    gives its coordinates. Twins give all the blocked problems, and then the free ones.
    """
    pairs = Subjects.of(problems, line).pairs
    check_model(model)
    if not (sites := listed(site)):
        raise InputError("activations needs at least one site.")
    for each in sites:
        check_type("site", each, Site)
        each.check(model)
    last = pairs.readouts()
    for role in sorted({each.role for each in sites}):
        pairs.check_role(role, needs_donor=False)
        last = np.maximum(last, pairs.tokens_with(role).nonzero()[1].max())
    scene = Scene(model, pairs)

    def work(run: Run, at: slice) -> list[Tensor]:
        cache = run.activations({each.hook for each in sites})
        return [
            scene.gather(each, run.where(each.role), position_first(each.kind, cache[each.hook]))
            for each in sites
        ]

    # A pattern has a column for every token. Any other site needs no token after its own.
    whole = any(each.kind in KEY_KINDS for each in sites)
    found = [x.to(model.device) for x in in_runs(model, pairs, work, read=last, whole=whole)]
    return found[0] if isinstance(site, Site) else dict(zip(sites, found, strict=True))
