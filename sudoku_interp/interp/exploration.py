"""One problem under every rotation, as each of some models answers it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int, UInt8

from sudoku_interp.errors import InputError
from sudoku_interp.interp.engine import activations
from sudoku_interp.interp.evaluation import condition_of
from sudoku_interp.interp.result import Result
from sudoku_interp.interp.sites import hook_name
from sudoku_interp.model.generation import generate
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.storage.files import PathLike, refuse_overwrite, write_bytes
from sudoku_interp.sudoku.geometry import DIGITS, N_CELLS
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.problems import Problem
from sudoku_interp.tasks.vocabulary import PAD, to_words

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: Attention is stored in this many steps.
LEVELS = 255
Models = (
    HookedSudokuTransformer
    | Sequence[HookedSudokuTransformer]
    | Mapping[str, HookedSudokuTransformer]
)


@dataclass(frozen=True, eq=False, repr=False)
class Exploration(Result):
    """In a notebook this is the explorer. It needs no kernel and no network."""

    names: list[str]
    #: Each model's numbers of layers and heads, and its held-out digits.
    sizes: list[list[int]]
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

    def to_frame(self) -> pd.DataFrame:
        """Each model's reply for each candidate digit."""
        return pd.DataFrame(
            {
                "model": name,
                "digit": digit,
                "held_out": digit in held_out,
                "correct": bool((reply == truth).all()),
                "reply": " ".join(to_words(reply[: np.flatnonzero(reply != PAD).max() + 1])),
            }
            for name, held_out, own in zip(
                self.names, self.held_out_digits, self.replies, strict=True
            )
            for digit, reply, truth in zip(DIGITS, own, self.truths, strict=True)
        )

    def plot(self) -> Figure:
        raise InputError("the explorer is interactive: use save_html, or figure_2 for a picture.")

    def save_html(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the explorer as a page of its own."""
        from sudoku_interp.views.explorer import explorer_page

        refuse_overwrite(path, overwrite)
        write_bytes(path, explorer_page(self).encode())

    def _repr_html_(self) -> str:
        from sudoku_interp.views.explorer import explorer_html

        return explorer_html(self)


def _named(models: Models) -> list[tuple[str, HookedSudokuTransformer]]:
    if isinstance(models, Mapping):
        named = [(str(name), model) for name, model in models.items()]
    else:
        listed: Any = models if isinstance(models, list | tuple) else [models]
        sources = [getattr(model, "provenance", None) for model in listed]
        named = [(str(sources[i] or f"model {i + 1}"), model) for i, model in enumerate(listed)]
    if not named or not all(isinstance(model, HookedSudokuTransformer) for _, model in named):
        raise InputError("give a loaded model, or a list or dict of them.")
    return named


def explore(models: Models, problem: Problem) -> Exploration:
    """An explorer: pick a model, layer, head and digit, and click a token to see where it looks."""
    named, one = _named(models), Problems.of(problem)
    if len(one) != 1:
        raise InputError(f"the explorer shows one problem, not {len(one)}.")
    rotations, length = Problems.of([one.with_digit(digit) for digit in DIGITS]), len(one.format)
    sizes = [[model.cfg.n_layers, model.cfg.n_heads] for _, model in named]
    shape = (len(named), len(DIGITS), *np.max(sizes, axis=0), length, N_CELLS + length)
    attention, replies = np.zeros(shape, dtype=np.uint8), []
    for index, ((_, model), (layers, heads)) in enumerate(zip(named, sizes, strict=True)):
        replies.append(generate(model, rotations)[:, :length])
        hooks = [hook_name("pattern", layer) for layer in range(layers)]
        _, cache = activations(model, np.hstack([rotations.grids, replies[-1]]), hooks)
        patterns = torch.stack([cache[hook][:, :, N_CELLS:] for hook in hooks], dim=1)
        attention[index, :, :layers, :heads] = (patterns.float() * LEVELS).round().cpu().numpy()
    return Exploration(
        names=[name for name, _ in named],
        sizes=sizes,
        held_out_digits=[list(condition_of(model).split.held_out_digits) for _, model in named],
        roles=list(one.format.roles),
        goal=int(one.goals[0]),
        grids=rotations.grids,
        truths=rotations.text,
        replies=np.stack(replies),
        attention=attention,
    )
