"""One problem under every rotation, as each of some models answers it."""

import base64
import html
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int, UInt8
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sudoku_interp.engine.result import Result
from sudoku_interp.engine.runner import Run, as_numpy, in_batches
from sudoku_interp.engine.sites import hook_name
from sudoku_interp.errors import InputError
from sudoku_interp.model.generation import generate
from sudoku_interp.model.hooked import HookedSudokuTransformer, condition_of
from sudoku_interp.storage.files import PathLike, refuse_overwrite, write_bytes
from sudoku_interp.sudoku.geometry import DIGITS, N_CELLS, PEERS, SIZE
from sudoku_interp.tasks.batch import Problem, Problems
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.vocabulary import NUMERAL, PAD, to_words

#: Attention is stored in this many steps.
LEVELS = 255
Models = (
    HookedSudokuTransformer
    | Sequence[HookedSudokuTransformer]
    | Mapping[str, HookedSudokuTransformer]
)
_LINE_OPENERS = ("goal_word", "house_word", "digit_word", "question", "solution_word")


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

    def plot(self, *, ax: Axes | None = None) -> Figure:
        raise InputError("the explorer is interactive: use save_html, or figure_2 for a picture.")

    def save_html(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the explorer as a page of its own."""
        refuse_overwrite(path, overwrite)
        write_bytes(path, explorer_page(self).encode())

    def _repr_html_(self) -> str:
        return explorer_html(self)


def _named(models: Models) -> list[tuple[str, HookedSudokuTransformer]]:
    if isinstance(models, Mapping):
        named = [(str(name), model) for name, model in models.items()]
    else:
        listed: Any = models if isinstance(models, list | tuple) else [models]
        sources = [getattr(model, "provenance", None) for model in listed]
        named = [(str(sources[i] or f"model {i + 1}"), model) for i, model in enumerate(listed)]
    if not named or not all(
        isinstance(getattr(model, "_orig_mod", model), HookedSudokuTransformer)
        for _, model in named
    ):
        raise InputError("give a loaded model, or a list or dict of them.")
    return named


def _attention(model: HookedSudokuTransformer, tokens: np.ndarray) -> np.ndarray:
    pairs = Pairs.from_tokens(tokens, tokens, tokens.shape[1] - 1)
    hooks = [hook_name("pattern", layer) for layer in range(model.cfg.n_layers)]

    def work(at: slice) -> list[Tensor]:
        cache = Run(model, pairs[at]).quickly((), hooks)[1]
        return [torch.stack([cache[hook][:, :, N_CELLS:] for hook in hooks], dim=1)]

    return (as_numpy(in_batches(model, len(pairs), work)[0]) * LEVELS).round()


def explore(models: Models, problem: Problem) -> Exploration:
    """Return a page on which you pick a head and a digit, and see where each token attends."""
    named, one = _named(models), Problems.of(problem)
    if len(one) != 1:
        raise InputError(f"the explorer shows one problem, not {len(one)}.")
    if one.format.rules.new_words:
        raise InputError(
            "the explorer shows the built-in tasks. For yours, see attention_patterns."
        )
    rotations, length = Problems.of([one.with_digit(digit) for digit in DIGITS]), len(one.format)
    sizes = [[model.cfg.n_layers, model.cfg.n_heads] for _, model in named]
    shape = (len(named), len(DIGITS), *np.max(sizes, axis=0), length, N_CELLS + length)
    attention, replies = np.zeros(shape, dtype=np.uint8), []
    for index, ((_, model), (layers, heads)) in enumerate(zip(named, sizes, strict=True)):
        replies.append(generate(model, rotations)[:, :length])
        attention[index, :, :layers, :heads] = _attention(
            model, np.hstack([rotations.grids, replies[-1]])
        )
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


def _reply(found: Exploration, model: int, digit: int) -> dict[str, Any]:
    """A line's queried cell is the one that the model wrote, even where that is the wrong one."""
    reply, grid = found.replies[model, digit - 1], found.grids[digit - 1]
    marks: list[dict[str, Any] | None] = []
    for role in found.roles:
        line, cell = role.rpartition(".")[0], None
        if line:
            row, column = (
                reply[found.roles.index(f"{line}.{part}")] for part in ("row", "readout")
            )
            if min(row, column) > NUMERAL:
                cell = int((row - NUMERAL - 1) * SIZE + column - NUMERAL - 1)
        blockers = [] if cell is None else np.flatnonzero(PEERS[cell] & (grid == digit)).tolist()
        marks.append(None if cell is None else {"queried": cell, "blockers": blockers})
    return {"words": to_words(reply), "marks": marks}


def _opening(found: Exploration) -> dict[str, int]:
    """The first model's first wrong token, in the layer that attends most to its blockers."""
    held_out, wrong = found.held_out_digits[0], found.replies[0] != found.truths
    digits = range(1, SIZE + 1)
    right = max(held_out or digits, key=lambda digit: wrong[digit - 1].any())
    others = [digit for digit in digits if digit != right and digit not in held_out]
    left = min(others, key=lambda digit: wrong[digit - 1].any())
    marks = _reply(found, 0, left)["marks"]
    readouts = [at for at, role in enumerate(found.roles) if role.endswith("readout")]
    blocked = [at for at in readouts if (marks[at] or {}).get("blockers")]
    choices = [*(np.flatnonzero(wrong[right - 1]) - 1), *blocked, *readouts, len(marks) - 3]
    token = int(choices[0])
    judged = blocked[0] if blocked else token
    cells = (marks[judged] or {}).get("blockers") or list(range(N_CELLS))
    by_layer = found.attention[0, left - 1, :, :, judged][..., cells].max(axis=(1, 2))
    return {"left": left, "right": right, "token": token, "layer": int(by_layer.argmax())}


def explorer_html(found: Exploration) -> str:
    models = [
        {
            "name": name,
            "layers": found.sizes[index][0],
            "heads": found.sizes[index][1],
            "heldOut": found.held_out_digits[index],
            "replies": [_reply(found, index, digit) for digit in range(1, SIZE + 1)],
        }
        for index, name in enumerate(found.names)
    ]
    data = {
        "models": models,
        "roles": found.roles,
        "opensLine": [r in _LINE_OPENERS or r.endswith(".row_word") for r in found.roles],
        "goal": found.goal,
        "grids": found.grids.tolist(),
        "truths": [to_words(truth) for truth in found.truths],
        "shape": found.attention.shape,
        "levels": LEVELS,
        "attention": base64.b64encode(found.attention.tobytes()).decode(),
        "opening": _opening(found),
    }
    css, script = ((files(__package__) / f"explorer.{k}").read_text("utf-8") for k in ("css", "js"))
    return (
        f'<div class="si-explorer" data-source="{html.escape(json.dumps(data))}">'
        "The explorer needs scripts. In Jupyter, trust this notebook.</div>"
        f"<style>{css}</style><script>{script}</script>"
    )


def explorer_page(found: Exploration) -> str:
    return (
        '<!doctype html><html lang="en" style="color-scheme: light dark"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<link rel="icon" href="data:,"><title>sudoku-interp explorer</title>'
        f"<body>{explorer_html(found)}</body></html>"
    )
