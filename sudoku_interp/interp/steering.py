"""Stopping heads from attending to some tokens, or to any others."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from sudoku_interp.errors import InputError, check_choice
from sudoku_interp.interp.engine import logit_difference, pick
from sudoku_interp.interp.hooks import changing
from sudoku_interp.interp.pairs import Pairs
from sudoku_interp.interp.patch_result import PatchResult
from sudoku_interp.interp.sites import Site, Sweep, as_groups, make_sites
from sudoku_interp.interp.transfer import Reference, twin_gap
from sudoku_interp.interp.twins import Twins
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.memory import chunks
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems

Roles = str | Sequence[str]


def both_twins(twins: Twins) -> Pairs:
    """Blocked, then free. A cell has the same role in both, so no edit by role gives one away."""
    sides = [twins.blocked, twins.free]
    return Pairs(Problems.of(sides[::-1]), Problems.of(sides), np.tile(twins.line, 2))


def _hidden(
    pairs: Pairs, role: str, targets: list[str], force: bool
) -> Bool[np.ndarray, "n query key"]:
    """What tokens of `role` may no longer see. One that would be left blind is left alone."""
    length = pairs.readout.max() + 1
    order = np.arange(length)
    visible = (order < N_CELLS) | (order <= order[:, None])
    chosen = np.any([pairs.tokens_with(target) for target in targets], axis=0)[:, None, :length]
    hidden = (chosen != force) & visible & pairs.tokens_with(role)[:, :length, None]
    return hidden & (visible & ~hidden).any(axis=2, keepdims=True)


def _mask(hidden: Tensor, head: int | None, x: Tensor) -> Tensor:
    heads = torch.arange(x.shape[1], device=x.device)[:, None, None]
    return x.masked_fill(hidden[:, None] & ((heads == head) | (head is None)), -torch.inf)


@torch.no_grad()
def steered(
    model: HookedSudokuTransformer,
    twins: Twins,
    groups: Sequence[Sequence[Site]],
    to: Roles,
    force: bool,
) -> Float[np.ndarray, "group n"]:
    """The twin difference with each group of heads steered."""
    model.require_eval("a probe")
    pairs, targets = both_twins(twins), [to] if isinstance(to, str) else list(to)
    asking = {site.role for group in groups for site in group}
    for role in (*targets, *sorted(asking)):
        pairs.check_role(role, needs_donor=False)
    hidden = {role: _hidden(pairs, role, targets, force) for role in asking}
    for role in sorted(asking):
        if not hidden[role].any():
            raise InputError(f"attention from {role} to {to} cannot be changed, or there is none.")

    tokens, columns = pairs.recipient.tokens[:, : pairs.readout.max() + 1], []
    for at in chunks(model, len(pairs)):
        sent, read = send(tokens[at], model.device), send(pairs.readouts()[at], model.device)
        masks, found = {role: send(mask[at], model.device) for role, mask in hidden.items()}, []
        for group in groups:
            changes = [
                (f"blocks.{s.layer}.attn.hook_attn_scores", partial(_mask, masks[s.role], s.head))
                for s in group
            ]
            with changing(model, changes):
                found.append(logit_difference(pick(model(sent), read))[:, 0])
        columns.append(torch.stack(found).float().cpu())
    return np.subtract(*np.split(torch.cat(columns, dim=1).numpy(), 2, axis=1))


def _sweep(
    model: HookedSudokuTransformer,
    twins: Twins,
    to: Roles,
    heads: Site | Sweep | None,
    gap: Float[np.ndarray, "n"] | None,
) -> PatchResult:
    groups = as_groups(model, make_sites(model, "readout", "pattern") if heads is None else heads)
    for site in {site for group in groups for site in group}:
        check_choice("kind of site for attention", site.kind, ("pattern",))
    values = steered(model, twins, [(), *groups], to, force=gap is not None)
    plain, named = values[:1], to if isinstance(to, str) else " and ".join(to)
    full = -plain if gap is None else gap[None]
    return PatchResult(
        directions=[f"no attention to {named}" if gap is None else f"all attention to {named}"],
        sites=[[asdict(site) for site in group] for group in groups],
        metric="twin difference",
        recipient=plain,
        donor=plain + full,
        gap=full,
        effect=(values[1:] - plain)[None],
        leakage=None,
        puzzles=twins.puzzles,
        notes=[],
    )


def knock_out(
    model: HookedSudokuTransformer, twins: Twins, to: Roles, heads: Site | Sweep | None = None
) -> PatchResult:
    """Stop each head in turn from attending to the tokens with the roles in `to`.

    `heads` are "pattern" sites, by default every head at the read-out; a list within it acts as
    one. `recovery` is the share of the twin difference that is lost.
    """
    return _sweep(model, twins, to, heads, None)


def force_attention(
    model: HookedSudokuTransformer,
    twins: Twins,
    to: Roles,
    heads: Site | Sweep | None = None,
    *,
    reference: Reference = None,
) -> PatchResult:
    """Let each head in turn attend only to the roles in `to`: the same tokens in both twins.

    `recovery` is a share of the gap to `reference`, which by default is the trained digits.
    """
    return _sweep(model, twins, to, heads, twin_gap(model, twins, reference))
