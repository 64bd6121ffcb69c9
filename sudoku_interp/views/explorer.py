"""The explorer's page: its data, with the script and style that draw it."""

import base64
import html
import json
from importlib.resources import files
from typing import Any

import numpy as np

from sudoku_interp.interp.exploration import LEVELS, Exploration
from sudoku_interp.sudoku.geometry import N_CELLS, PEERS, SIZE
from sudoku_interp.tasks.vocabulary import NUMERAL, to_words

_LINE_OPENERS = ("goal_word", "house_word", "digit_word", "question", "solution_word")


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
