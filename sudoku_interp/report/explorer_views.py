"""What the explorer shows of one model: a problem, its Naked Single, and the problem patched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int, UInt8
from torch import Tensor

from sudoku_interp.engine.edits import Edit, as_changes
from sudoku_interp.engine.runner import Run, as_numpy, in_batches
from sudoku_interp.engine.sites import Site, hook_name, make_sites
from sudoku_interp.engine.statistics import MIN_GAP
from sudoku_interp.errors import InputError
from sudoku_interp.methods.activation_patching import patch_twins
from sudoku_interp.methods.cross_task_patching import at_every_line, naked_twins, twin_gap
from sudoku_interp.methods.patch_result import less_leakage
from sudoku_interp.model.generation import generate
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.record import condition_of, has_condition, held_out_digits, require_seen
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.conditions import as_own_naked_singles
from sudoku_interp.tasks.formats import HIDDEN_SINGLE
from sudoku_interp.tasks.generate import every_hidden_single
from sudoku_interp.tasks.pairs import Pairs, TokenPairs
from sudoku_interp.tasks.twins import Twins, make_twins

#: Attention is stored in this many steps.
LEVELS = 255
#: A head is worth opening on if it regains this share of the gap. Shares this close are a tie.
_TWINS, _WORTH_SHOWING, _TIE = 8, 0.25, 0.05


class View(NamedTuple):
    """A model's replies to some problems, and its attention while it reads them."""

    replies: Int[np.ndarray, "digit text"]
    attention: UInt8[np.ndarray, "digit layer head text key"]


@dataclass(frozen=True, eq=False, repr=False)
class ExplorerData:
    """The views of several models, as an exploration stores them."""

    names: list[str]
    #: Each model's numbers of layers and heads.
    sizes: list[list[int]]
    #: For each model, the digits with which this problem is held out: all six, in a held-out row.
    held_out_digits: list[list[int]]
    roles: list[str]
    #: The goal cell's index in reading order, or -1.
    goal: int
    grids: Int[np.ndarray, "digit 36"]
    truths: Int[np.ndarray, "digit text"]
    #: Greedy replies, cut to the length of the right text.
    replies: Int[np.ndarray, "model digit text"]
    #: Attention while reading the model's own reply, with zeros for heads that a model lacks.
    attention: UInt8[np.ndarray, "model digit layer head text key"]
    #: The digit of the problem as it was given.
    digit: int | None = None
    #: The same for each model's Naked Singles. A model that has none has no roles.
    naked_roles: list[list[str]] | None = None
    naked_truths: Any = None
    naked_replies: Any = None
    naked_attention: Any = None
    #: The same under each model's patch, whose sites are given by layer, head and name.
    patches: list[list[dict[str, Any]]] | None = None
    patched_replies: Any = None
    patched_attention: Any = None
    #: The same for the nearest trained problem, where all six digits are held out. Otherwise a
    #: model's goal cell is None.
    trained_goals: list[int | None] | None = None
    trained_truths: Any = None
    trained_replies: Any = None
    trained_attention: Any = None
    #: The "head" that a diagnosis blames, as its layer and number, and the "role" to look from.
    focus: dict[str, Any] | None = None


def _view(
    model: HookedSudokuTransformer,
    problems: Problems,
    texts: Int[np.ndarray, "digit max_text"],
    edits_of: Callable[[slice], Sequence[Edit]] = lambda at: (),
) -> View:
    replies = texts[:, : len(problems.format)]
    tokens = np.hstack([problems.grids, replies])
    pairs = TokenPairs(tokens, tokens, tokens.shape[1] - 1, {}, problems.format)
    hooks = [hook_name("pattern", layer) for layer in range(model.cfg.n_layers)]

    def work(at: slice) -> list[Tensor]:
        cache = Run(model, pairs[at]).activations(hooks, edits_of(at))
        patterns = torch.stack([cache[hook][:, :, N_CELLS:] for hook in hooks], dim=1)
        return [(patterns.float() * LEVELS).round().to(torch.uint8)]

    return View(replies, as_numpy(in_batches(model, len(pairs), work)[0]))


def plain_view(model: HookedSudokuTransformer, problems: Problems) -> View:
    require_seen(model, problems.format, to_the_end=True)
    return _view(model, problems, generate(model, problems))


def own_naked_singles(model: HookedSudokuTransformer, problems: Problems) -> Problems | None:
    """Return Hidden Singles as the Naked Singles that the model was trained on, if it was."""
    if problems.format != HIDDEN_SINGLE or not has_condition(model):
        return None
    condition = condition_of(model)
    return as_own_naked_singles(condition, problems) if condition.has_subtasks else None


def held_out_with(model: HookedSudokuTransformer, rotations: Problems) -> list[int]:
    """Return the model's held-out digits, or those with which its split holds this problem out."""
    if rotations.format.task != HIDDEN_SINGLE.task or not has_condition(model):
        return held_out_digits(model)
    return rotations.digits[condition_of(model).split.holds_out(rotations)].tolist()


def nearest_trained(model: HookedSudokuTransformer, rotations: Problems) -> Problems | None:
    """Return the trained problem on the same grid that differs least, if no rotation is trained."""
    if len(held_out_with(model, rotations)) < len(rotations):
        return None
    others = every_hidden_single(rotations.grids[:1], steps=bool(rotations.format.lines))
    is_trained = condition_of(model).split.trained.contains(others)
    others = others[is_trained & (others.digits == rotations.digits[0])]
    if not len(others):
        return None
    prompt = slice(rotations.format.position("candidate"))
    nearest = others[
        (others.text != rotations.text[0])[:, prompt].sum(axis=1).argmin(keepdims=True)
    ]
    return Problems.of([nearest.with_digit(digit) for digit in rotations.digits.tolist()])


def patched_view(model: HookedSudokuTransformer, problems: Problems, sites: Sequence[Site]) -> View:
    """Return the greedy replies while the sites take their values from the Naked Singles.

    Fixed words are supplied, since a Naked Single was never trained to predict them.
    """
    donors, group = own_naked_singles(model, problems), at_every_line(model, sites)
    if donors is None or group is None:
        raise InputError(
            "a patch needs a Hidden Single, and a model whose Naked Singles have the same lines."
        )
    pairs = Pairs(donors, problems)
    for site in group:
        site.check(model)
        pairs.check_role(site.role)

    @lru_cache(maxsize=1)
    def patches(start: int, stop: int) -> list[Edit]:
        run = Run(model, pairs[start:stop], {site.hook for site in group}, whole=True)
        return list(run.patches(group)[0].values())

    def edits_of(at: slice) -> list[Edit]:
        return patches(at.start, at.stop)

    written = np.flatnonzero(problems.format.generated & problems.format.varies)
    texts = generate(model, problems, lambda at, _: as_changes(edits_of(at)), written=written)
    return _view(model, problems, texts, edits_of)


def head_that_matters(model: HookedSudokuTransformer) -> list[Site]:
    """Return the head whose output in a Naked Single best restores held-out digits, if one does."""
    held_out, sites = condition_of(model).split.held_out_digits, make_sites(model, "readout", "z")
    if not held_out or at_every_line(model, sites) is None:
        return []
    base = make_twins(_TWINS)
    turns = np.resize(held_out, _TWINS) - base.blocked.digits
    twins = Twins(base.blocked.rotate(turns), base.free.rotate(turns), base.line)
    if (gap := twin_gap(model, twins).mean()) < MIN_GAP:
        return []
    sweep = patch_twins(model, naked_twins(model, twins), twins, sites)
    shares = less_leakage(sweep).mean(axis=1) / gap
    # Of heads that do equally well, the earliest is the source.
    return (
        [sites[(shares >= shares.max() - _TIE).argmax()]] if shares.max() >= _WORTH_SHOWING else []
    )
