"""The problems that an edit is fitted on."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.record import condition_of
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks import generate
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import HIDDEN_SINGLE, N_LINES, Format
from sudoku_interp.tasks.vocabulary import MAX_TEXT


def _prompt(form: Format) -> Int[np.ndarray, "2"]:
    return N_CELLS + np.array([form.position("candidate"), form.position("question")])


def _position_ids(
    model: HookedSudokuTransformer, problems: Problems, length: int
) -> Int[Tensor, "n max_text"]:
    ids = model.drawn_ids(send(problems.grids, model.device), length)
    if ids is None:
        ids = model.positions.ids(1, MAX_TEXT, model.device).expand(len(problems), -1)
    return ids


class FittingProblems:
    """Rows of held-out Hidden Singles, the same with trained digits, and then the two subtasks."""

    def __init__(self, model: HookedSudokuTransformer, n: int, rng: np.random.Generator) -> None:
        self.n = n
        self.condition = condition_of(model)
        self.device = model.device
        split = self.condition.split
        layout = self.condition.naked_layout
        pairs = generate.hidden_singles(2 * n, seed=rng, pool="validation")
        base = pairs[2 * np.arange(n) + rng.integers(2, size=n)]
        self.held_out, self.trained = (
            base.rotate(rng.permutation(np.resize(digits, n)) - base.digits)
            for digits in (split.values, split.trained.digits)
        )
        lines = self.condition.naked_lines
        sets = [
            self.held_out,
            self.trained,
            generate.full_houses(n // 2, seed=rng, pool="validation"),
            generate.naked_singles(n // 2, lines=lines, layout=layout, seed=rng, pool="validation"),
        ]
        self.tokens = model.to_tokens(sets)  # type: ignore[arg-type]

        def before(flags: list[np.ndarray]) -> np.ndarray:
            """The tokens that come just before a flagged one, given the flags of each set."""
            cut = [np.pad(each[1:], (N_CELLS, MAX_TEXT))[: self.tokens.shape[1]] for each in flags]
            return np.repeat(cut, list(map(len, sets)), axis=0)

        self.writes = before([s.format.written(model.cfg.question_supplied) for s in sets])
        self.answers = before([s.format.verdicts for s in sets])
        ends = np.repeat([N_CELLS + len(s.format) - 1 for s in sets], list(map(len, sets)))
        #: Tokens that anything depends on.
        self.counts = np.arange(self.tokens.shape[1]) < ends[:, None]
        self.prompt = _prompt(HIDDEN_SINGLE)
        self.readouts = N_CELLS + HIDDEN_SINGLE.line_positions("readout")
        self.naked_rows = np.arange(len(self.tokens))[-len(sets[-1]) :]

        self.ids = torch.cat([_position_ids(model, s, len(s.format)) for s in sets])
        self._naked_ids = _position_ids(model, base, len(sets[-1].format))

    def naked(self, hidden: Problems) -> Iterator[tuple[Tensor, Tensor, Int[np.ndarray, "at"]]]:
        """Tokens and ids of Naked Singles that mirror some rows, and the positions to take.

        In turn they give the prompt and each read-out once. One-line Naked Singles take five runs.
        """
        lines = self.condition.naked_lines
        done = 0
        while done < N_LINES:
            first = min(done, N_LINES - lines)
            window: Problems = replace(
                hidden, cells=hidden.cells[:, first : first + lines]
            ).as_naked_singles(self.condition.naked_layout)
            at = N_CELLS + window.format.line_positions("readout")[done - first :]
            at = at if done else np.r_[_prompt(window.format), at]
            yield send(window.tokens, self.device), self._naked_ids[:, : len(window.format)], at
            done = first + lines
