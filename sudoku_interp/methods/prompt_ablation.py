"""Position or context: the same question, moved, behind different words."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sudoku_interp.engine import statistics
from sudoku_interp.engine.grouping import by_group
from sudoku_interp.engine.measure import measure
from sudoku_interp.engine.metrics import Scorer
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.sites import Site
from sudoku_interp.errors import InputError, check_int, listed
from sudoku_interp.methods.attention_knockout import Knockout
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.model.record import held_out_digits, require_seen
from sudoku_interp.plotting import style
from sudoku_interp.sudoku.geometry import DIGITS, N_CELLS, SIZE
from sudoku_interp.tasks.formats import HIDDEN_SINGLE
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.problems_or_twins import blocked_minus_free, both_twins
from sudoku_interp.tasks.twins import Twins, check_twins
from sudoku_interp.tasks.vocabulary import PAD, word_id

#: Where the digit and the lines stand: as in a Hidden Single, or as in an unpadded Naked Single.
PLACES = ("late", "early")
#: What stands between `<SOS>` and the word "digit".
WORDS = ("present", "swapped", "pads", "masked")
_OPENING = HIDDEN_SINGLE.position("digit_word") - 1


@dataclass(frozen=True, eq=False, repr=False)
class ContextResult(Result):
    """The twin difference with the digit early or late, and the task words kept or changed."""

    digits: list[int]
    held_out_digits: list[int]
    places: list[str]
    words: list[str]
    twin_difference: Float[np.ndarray, "digit place words n"]
    puzzles: statistics.Puzzles

    def to_frame(self, *, by: Any = None) -> pd.DataFrame:
        """A row for each digit, place and opening: the twin difference, with a 95% interval."""
        if by is not None:
            return by_group(self, by)
        labels = list(product(self.digits, self.places, self.words))
        frame = pd.DataFrame(labels, columns=["digit", "place", "words"])
        frame.insert(1, "held_out", frame["digit"].isin(self.held_out_digits))
        bounds = statistics.mean_interval(self.twin_difference, self.puzzles).reshape(3, -1)
        frame["twin_difference"], frame["low"], frame["high"] = bounds
        return frame

    def plot(self, *, ax: Axes | None = None) -> Figure:
        return plot_contexts(self, ax)


def in_context(
    model: HookedSudokuTransformer, twins: Twins, place: str, words: str
) -> Float[np.ndarray, "n"]:
    """Return the twin difference. Moved early, the opening words share the position of `<SOS>`."""
    if twins.blocked.format != HIDDEN_SINGLE:
        raise InputError("these twins must be Hidden Singles; their other forms are made here.")
    require_seen(model, HIDDEN_SINGLE)
    both = both_twins(twins)
    tokens = both.tokens()
    opening = np.arange(_OPENING) + N_CELLS + 1
    if words == "swapped":
        tokens[:, N_CELLS + HIDDEN_SINGLE.position("task")] = word_id("full_house")
    elif words == "pads":
        tokens[:, opening] = PAD
    order = np.arange(len(HIDDEN_SINGLE))
    ids = None
    if place == "early":
        ids = model.position_ids(send(tokens, model.device))
        ids = ids[:, (order - _OPENING).clip(min=0).tolist()]
    pairs = Pairs.from_tokens(tokens, tokens, both.readout.tolist(), {"opening": opening.tolist()})
    masks = tuple(Knockout(Site("attn_scores", n), "opening") for n in range(model.cfg.n_layers))
    values = measure(model, pairs, [masks] * (words == "masked"), Scorer(None), ids=ids)
    return blocked_minus_free(values[-1])


def cross_contexts(
    model: HookedSudokuTransformer, twins: Twins, digits: Sequence[int] = DIGITS
) -> ContextResult:
    """Return the twin difference for each position of the digit and each context before it.

    The words are present, swapped for a Full House's, replaced by `<PAD>`, or masked. Early and
    masked is the unpadded Naked Single; late with pads is the padded one.
    """
    check_model(model)
    check_twins(twins)
    chosen = [check_int("digit", digit, 1, SIZE) for digit in listed(digits)]
    if not chosen:
        raise InputError("no digits were given.")
    values = [
        in_context(model, twins.with_digit(digit), place, words)
        for digit, place, words in product(chosen, PLACES, WORDS)
    ]
    return ContextResult(
        digits=chosen,
        held_out_digits=held_out_digits(model),
        places=list(PLACES),
        words=list(WORDS),
        twin_difference=np.reshape(values, (len(chosen), len(PLACES), len(WORDS), -1)),
        puzzles=twins.puzzles,
    )


def plot_contexts(result: ContextResult, ax: Axes | None = None) -> Figure:
    means = result.twin_difference.mean(axis=-1)
    limit = max(np.abs(means).max(), 1.0)
    figure = style.new_figure(7, 1.6 + 0.35 * len(result.digits), ax)
    titles = {"late": "placed as in a Hidden Single", "early": "placed as in a Naked Single"}
    for index, axes in enumerate(figure.subplots(1, len(result.places))):
        rows = style.digit_labels(result.digits, result.held_out_digits)
        colours = {"cmap": style.SIGNED, "vmin": -limit, "vmax": limit}
        style.heat_map(axes, means[:, index], rows, result.words, **colours)
        style.write_numbers(axes, means[:, index], limit, 1)
        axes.set_title(titles[result.places[index]], size=10)
        axes.set_ylabel("" if index else "digit (* held out)")
    figure.suptitle("Twin difference in logits, by what becomes of the task words", size=11)
    return style.whole(figure)
