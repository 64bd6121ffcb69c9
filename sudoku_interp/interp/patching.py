"""Activation patching by role, on any pairs and on twins."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import chain

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.errors import InputError
from sudoku_interp.interp.edits import Edit, position_first
from sudoku_interp.interp.engine import Baseline, ReadLogits, activations, logit_difference, pick
from sudoku_interp.interp.pairs import Pairs
from sudoku_interp.interp.patch_result import PatchResult
from sudoku_interp.interp.sites import Site, Sweep, as_groups, make_sites
from sudoku_interp.interp.statistics import puzzle_ids
from sudoku_interp.interp.twins import Twins
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.memory import chunks
from sudoku_interp.tasks.batch import Problems

#: Takes the read-out logits of some of the pairs, and those pairs; gives one number a pair.
Metric = Callable[[Float[Tensor, "batch *line d_vocab"], Pairs], Float[Tensor, "batch"]]

PATTERN_NOTE = (
    "A pattern patch copies the donor's attention on the tokens that both sides have, gives none "
    "to tokens that only the recipient has, and rescales it to sum to 1."
)


def metric_name(metric: Metric | None) -> str:
    return "logit difference" if metric is None else getattr(metric, "__name__", "metric")


def score_each(
    metric: Metric | None,
    runs: Iterable[Float[Tensor, "variant batch read d_vocab"]],
    pairs: Pairs,
) -> Float[Tensor, "variants batch"]:
    if metric is None:
        return torch.cat([logit_difference(logits).mean(dim=-1) for logits in runs])
    return torch.stack([score(metric, logits, pairs) for some in runs for logits in some])


def score(metric: Metric | None, logits: ReadLogits, pairs: Pairs) -> Float[Tensor, "batch"]:
    if metric is None:
        return logit_difference(logits).mean(dim=1)
    value = metric(logits.squeeze(1), pairs)
    if not isinstance(value, Tensor) or value.shape != (len(pairs),):
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"a metric must return a tensor of shape [{len(pairs)}], not {found}.")
    return value


class Patcher:
    """One batch of pairs, ready to be patched at any of `sites`."""

    def __init__(
        self,
        model: HookedSudokuTransformer,
        pairs: Pairs,
        sites: set[Site],
        read: Int[np.ndarray, "batch read"],
        also: Iterable[str] = (),
    ) -> None:
        kinds, length = {site.hook: site.kind for site in sites}, int(read.max()) + 1
        self.baseline = Baseline(model, pairs.recipient.tokens, read, [*kinds, *also])
        source = pairs.source[:, :length]
        donor_read = np.take_along_axis(source, read, axis=1).clip(min=0)
        logits, cache = activations(model, pairs.donor.tokens[:, : source.max() + 1], kinds)
        #: Meaningful at the positions in `read` that have a counterpart.
        self.donor_logits = pick(logits, send(donor_read, model.device))

        index, values, differs = send(source, model.device), {}, {}
        for hook, kind in kinds.items():
            values[hook] = _aligned(kind, cache.pop(hook), index)
            unequal = values[hook] != position_first(kind, self.baseline.cache[hook])
            differs[hook] = unequal.flatten(2).any(dim=2).cpu().numpy()
        masks = {role: pairs.where(role)[:, :length] for role in {site.role for site in sites}}
        self.edits = {s: Edit(s, masks[s.role], values[s.hook], differs[s.hook]) for s in sites}

    def run(
        self, groups: Sequence[Sequence[Site]]
    ) -> Iterator[Float[Tensor, "group batch read d_vocab"]]:
        return self.baseline.rerun([[self.edits[site] for site in group] for group in groups])


def _aligned(kind: str, donor: Tensor, source: Int[Tensor, "batch pos"]) -> Tensor:
    """The donor's values, laid out at the recipient's positions."""
    each, safe = torch.arange(len(source), device=source.device)[:, None], source.clamp(min=0)
    value = position_first(kind, donor)[each, safe]
    if kind != "pattern":
        return value
    value = value.take_along_dim(safe[:, None, None], dim=3) * (source >= 0)[:, None, None]
    return value / value.sum(dim=3, keepdim=True).clamp(min=torch.finfo(value.dtype).tiny)


def _measure(
    model: HookedSudokuTransformer,
    pairs: Pairs,
    groups: list[tuple[Site, ...]],
    metric: Metric | None,
    all_lines: bool = False,
) -> Float[np.ndarray, "2+group n"]:
    """The metric for the recipients, for the donors, and for the recipients under each patch."""
    sites = {site for group in groups for site in group}
    for role in sorted({site.role for site in sites}):
        pairs.check_role(role)

    columns = []
    for at in chunks(model, len(pairs)):
        some = pairs[at]
        patcher = Patcher(model, some, sites, some.readouts(all_lines))
        sides = torch.stack([patcher.baseline.logits, patcher.donor_logits])
        columns.append(score_each(metric, chain([sides], patcher.run(groups)), some).float().cpu())
        del patcher
    return torch.cat(columns, dim=1).numpy()


def _describe(pairs: Pairs, groups: list[tuple[Site, ...]]) -> dict[str, list]:
    sides = {"recipient": pairs.unmatched, "donor": pairs.reversed().unmatched}
    notes = [f"Only the {side} has: {', '.join(roles)}." for side, roles in sides.items() if roles]
    if notes and any(site.kind == "pattern" for group in groups for site in group):
        notes.append(PATTERN_NOTE)
    return {"sites": [[asdict(site) for site in group] for group in groups], "notes": notes}


def patch(
    model: HookedSudokuTransformer,
    pairs: Pairs,
    sites: Site | Sweep | None = None,
    *,
    metric: Metric | None = None,
    all_lines: bool = False,
) -> PatchResult:
    """Patch each site in turn from donors into recipients. A list within `sites` is patched as one.

    By default the sites are the stream, heads, MLPs, Q, K, V and patterns at every shared text
    role, and the metric is the logit difference, no minus yes. `all_lines` measures at every
    line's read-out, and the default metric is then their mean.
    """
    groups = as_groups(model, make_sites(model, pairs.shared_roles) if sites is None else sites)
    values = _measure(model, pairs, groups, metric, all_lines)
    recipient, donor, patched = values[None, 0], values[None, 1], values[None, 2:]
    return PatchResult(
        directions=["donor into recipient"],
        metric=metric_name(metric),
        recipient=recipient,
        donor=donor,
        gap=donor - recipient,
        effect=patched - recipient[:, None],
        leakage=None,
        puzzles=puzzle_ids(pairs.recipient.grids),
        **_describe(pairs, groups),
    )


def twin_pairs(donor: Twins, recipient: Twins) -> Pairs:
    """Each recipient twin (blocked, then free) with each donor twin (blocked, then free)."""
    if len(donor) != len(recipient):
        raise InputError(f"cannot pair {len(donor)} donor twins with {len(recipient)} recipients.")
    return Pairs(
        Problems.of([donor.blocked, donor.free] * 2),
        Problems.of([recipient.blocked] * 2 + [recipient.free] * 2),
        np.tile(recipient.line, 4),
        np.tile(donor.line, 4),
    )


def patch_twins(
    model: HookedSudokuTransformer,
    donor: Twins,
    recipient: Twins,
    sites: Site | Sweep | None = None,
    *,
    gap: Float[np.ndarray, "n"] | None = None,
    direction: str = "donor into recipient",
) -> PatchResult:
    """Patch twins into twins, and split the change in the twin difference by whose grid it follows.

    The part that follows the donor's grid is leakage: the patch carried the answer itself. `gap` is
    what counts as full recovery; by default, the donor's twin difference minus the recipient's.
    """
    pairs = twin_pairs(donor, recipient)
    groups = as_groups(model, make_sites(model, pairs.shared_roles) if sites is None else sites)
    values = _measure(model, pairs, groups, None).reshape(-1, 2, 2, len(donor))
    matched = values[:, 0, 0] - values[:, 1, 1]
    follows_donor = (values[2:, :, 0] - values[2:, :, 1]).mean(axis=1)
    return PatchResult(
        directions=[direction],
        metric="twin difference",
        recipient=matched[None, 0],
        donor=matched[None, 1],
        gap=(matched[1] - matched[0] if gap is None else gap)[None],
        effect=(matched[2:] - matched[0])[None],
        leakage=follows_donor[None],
        puzzles=recipient.puzzles,
        **_describe(pairs, groups),
    )


def twin_difference(model: HookedSudokuTransformer, twins: Twins) -> Float[np.ndarray, "n"]:
    """No minus yes at the read-out, with the blocker minus without: what the model knows of it."""
    both = Problems.of([twins.blocked, twins.free])
    read = Pairs(both, both, np.tile(twins.line, 2)).readout
    tokens, found = both.tokens[:, : read.max() + 1], []
    for at in chunks(model, len(both)):
        logits, _ = activations(model, tokens[at], [])
        found.append(logit_difference(logits[np.arange(len(logits)), read[at]]))
    blocked, free = torch.cat(found).float().cpu().numpy().reshape(2, -1)
    return blocked - free
