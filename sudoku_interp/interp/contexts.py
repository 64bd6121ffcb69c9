"""Position or context: the same question, moved, behind different words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from sudoku_interp.errors import InputError, check_int
from sudoku_interp.interp import statistics
from sudoku_interp.interp.engine import logit_difference, pick
from sudoku_interp.interp.evaluation import condition_of
from sudoku_interp.interp.hooks import changing
from sudoku_interp.interp.result import Result
from sudoku_interp.interp.subjects import Subjects
from sudoku_interp.interp.twins import Twins
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.memory import chunks
from sudoku_interp.sudoku.geometry import DIGITS, N_CELLS, SIZE
from sudoku_interp.tasks.formats import HIDDEN_SINGLE
from sudoku_interp.tasks.vocabulary import PAD, word_id

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: Where the digit and the lines stand: as in a Hidden Single, or as in an unpadded Naked Single.
PLACES = ("late", "early")
#: What stands between `<SOS>` and the word "digit".
WORDS = ("present", "swapped", "pads", "masked")
_OPENING = HIDDEN_SINGLE.position("digit_word") - 1


@dataclass(frozen=True, eq=False, repr=False)
class ContextResult(Result):
    digits: list[int]
    held_out_digits: list[int]
    places: list[str]
    words: list[str]
    twin_difference: Float[np.ndarray, "digit place words n"]
    puzzles: statistics.Puzzles

    def to_frame(self) -> pd.DataFrame:
        """A row for each digit, place and opening: the twin difference, with a 95% interval."""
        labels = list(product(self.digits, self.places, self.words))
        frame = pd.DataFrame(labels, columns=["digit", "place", "words"])
        frame.insert(1, "held_out", frame["digit"].isin(self.held_out_digits))
        bounds = statistics.mean_interval(self.twin_difference, self.puzzles).reshape(3, -1)
        frame["twin_difference"], frame["low"], frame["high"] = bounds
        return frame

    def plot(self) -> Figure:
        from sudoku_interp.views.causes import plot_contexts

        return plot_contexts(self)


@torch.no_grad()
def in_context(
    model: HookedSudokuTransformer, twins: Twins, place: str, words: str
) -> Float[np.ndarray, "n"]:
    """The twin difference. Moved early, the opening words share the position of `<SOS>`."""
    model.require_eval("a probe")
    if twins.blocked.format != HIDDEN_SINGLE:
        raise InputError("these twins must be Hidden Singles; their other forms are made here.")
    subjects = Subjects.of(twins)
    read = subjects.positions()
    tokens = subjects.problems.tokens[:, : read.max() + 1]
    opening = np.arange(_OPENING) + N_CELLS + 1
    if words == "swapped":
        tokens[:, N_CELLS + HIDDEN_SINGLE.position("task")] = word_id("full_house")
    elif words == "pads":
        tokens[:, opening] = PAD
    order = np.arange(tokens.shape[1] - N_CELLS)
    ids = model.positions.ids(1, len(order), model.device)
    if place == "early":
        ids = ids[:, send((order - _OPENING).clip(min=0), model.device)]
    hidden = send(np.isin(np.arange(tokens.shape[1]), opening), model.device)
    hide = partial(torch.masked_fill, mask=hidden, value=-torch.inf)
    layers = range(model.cfg.n_layers if words == "masked" else 0)
    found = []
    with changing(model, [(f"blocks.{n}.attn.hook_attn_scores", hide) for n in layers]):
        for at in chunks(model, len(tokens)):
            logits = model(send(tokens[at], model.device), ids)
            found.append(logit_difference(pick(logits, send(read[at, None], model.device)))[:, 0])
    return subjects.paired(torch.cat(found).float().cpu().numpy())


def cross_contexts(
    model: HookedSudokuTransformer, twins: Twins, digits: Sequence[int] = DIGITS
) -> ContextResult:
    """Cross where a Hidden Single's digit and lines stand with the eight words before them.

    The words are present, swapped for a Full House's, replaced by `<PAD>`, or masked. Early and
    masked is the unpadded Naked Single; late with pads is the padded one.
    """
    chosen = [check_int("digit", digit, 1, SIZE) for digit in digits]
    if not chosen:
        raise InputError("no digits were given.")
    values = [
        in_context(model, twins.with_digit(digit), place, words)
        for digit, place, words in product(chosen, PLACES, WORDS)
    ]
    return ContextResult(
        digits=chosen,
        held_out_digits=list(condition_of(model).split.held_out_digits),
        places=list(PLACES),
        words=list(WORDS),
        twin_difference=np.reshape(values, (len(chosen), len(PLACES), len(WORDS), -1)),
        puzzles=twins.puzzles,
    )
