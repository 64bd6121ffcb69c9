"""An exploration as HTML, with its data, style and script inside."""

import base64
import html
import json
from importlib.resources import files
from typing import Any

import numpy as np

from sudoku_interp.report.explorer_views import LEVELS, ExplorerData
from sudoku_interp.sudoku.geometry import DIGITS, N_CELLS, PEERS, SIZE
from sudoku_interp.tasks.vocabulary import NUMERAL, to_words

_LINE_OPENERS = ("goal_word", "house_word", "digit_word", "question", "solution_word")


def _marks(roles: list[str], reply: np.ndarray, grid: np.ndarray, digit: int) -> list[Any]:
    """A line's queried cell is the one that the model wrote, even where that is the wrong one."""
    marks: list[dict[str, Any] | None] = []
    for role in roles:
        line, cell = role.rpartition(".")[0], None
        if line:
            row, column = (reply[roles.index(f"{line}.{part}")] for part in ("row", "readout"))
            if min(row, column) > NUMERAL and max(row, column) <= NUMERAL + SIZE:
                cell = int((row - NUMERAL - 1) * SIZE + column - NUMERAL - 1)
        blockers = [] if cell is None else np.flatnonzero(PEERS[cell] & (grid == digit)).tolist()
        marks.append(None if cell is None else {"queried": cell, "blockers": blockers})
    return marks


def _view(
    grids: np.ndarray, roles: list[str], truths: np.ndarray, replies: np.ndarray, seen: np.ndarray
) -> dict[str, Any]:
    length = len(roles)
    seen = seen[..., :length, : N_CELLS + length]
    return {
        "roles": roles,
        "opensLine": [role in _LINE_OPENERS or role.endswith(".row_word") for role in roles],
        "truths": [to_words(truth[:length]) for truth in truths],
        "replies": [
            {"words": to_words(reply[:length]), "marks": _marks(roles, reply, grid, digit)}
            for digit, reply, grid in zip(DIGITS, replies, grids, strict=True)
        ],
        "shape": seen.shape,
        "attention": base64.b64encode(seen.tobytes()).decode(),
    }


def _model(found: ExplorerData, index: int) -> dict[str, Any]:
    (layers, heads), grids, roles = found.sizes[index], found.grids, found.roles
    own = np.s_[index, :, :layers, :heads]
    views = {"asked": _view(grids, roles, found.truths, found.replies[index], found.attention[own])}
    if found.naked_roles and (naked := found.naked_roles[index]):
        texts = found.naked_truths[index], found.naked_replies[index]
        views["naked"] = _view(grids, naked, *texts, found.naked_attention[own])
    patch = found.patches[index] if found.patches else []
    if patch:
        reply = found.patched_replies[index]
        views["patched"] = _view(grids, roles, found.truths, reply, found.patched_attention[own])
    held_out, wrong = found.held_out_digits[index], found.replies[index] != found.truths
    failing = max(held_out or DIGITS, key=lambda d: (wrong[d - 1].any(), d == found.digit))
    others = [digit for digit in DIGITS if digit != failing and digit not in held_out]
    working = min(others, key=lambda digit: wrong[digit - 1].any())
    marks = views["asked"]["replies"][working - 1]["marks"]
    readouts = [at for at, role in enumerate(roles) if role.endswith("readout")]
    blocked = [at for at in readouts if (marks[at] or {}).get("blockers")]
    token = [*(np.flatnonzero(wrong[failing - 1]) - 1), *blocked, *readouts, len(marks) - 3][0]
    seen = found.attention[own][working - 1].astype(float)
    if patch and token in blocked:
        # The head to watch is the one whose attention the patch brings back.
        seen = found.patched_attention[own][failing - 1] - found.attention[own][failing - 1] * 1.0
        blocked = [token]
    on_blockers = np.zeros((layers, heads))
    for at in blocked:
        on_blockers += seen[:, :, at, marks[at]["blockers"]].sum(axis=-1)
    finder = list(divmod(int(on_blockers.argmax()), heads)) if blocked else None
    patched = [[site["layer"], site["head"]] for site in patch if site["head"] is not None]
    layer, head = [*patched, finder or [layers - 1, -1]][0]
    return {
        "name": found.names[index],
        "layers": layers,
        "heads": heads,
        "heldOut": held_out,
        "views": views,
        "patch": " and ".join(dict.fromkeys(site["name"] for site in patch)),
        "finder": finder,
        "opening": {
            **{"layer": layer, "head": head, "role": roles[token], "right": failing},
            **({"left": failing, "leftTask": 1} if "naked" in views else {"left": working}),
        },
    }


def explorer_html(found: ExplorerData) -> str:
    data = {
        "models": [_model(found, index) for index in range(len(found.names))],
        "goal": found.goal,
        "grids": found.grids.tolist(),
        "levels": LEVELS,
    }
    css, script = ((files(__package__) / f"explorer.{k}").read_text("utf-8") for k in ("css", "js"))
    return (
        f'<div class="si-explorer" data-source="{html.escape(json.dumps(data))}">'
        "The explorer needs scripts. In Jupyter, trust this notebook.</div>"
        f"<style>{css}</style><script>{script}</script>"
    )


def explorer_page(found: ExplorerData) -> str:
    return (
        '<!doctype html><html lang="en" style="color-scheme: light dark"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<link rel="icon" href="data:,"><title>sudoku-interp explorer</title>'
        f"<body>{explorer_html(found)}</body></html>"
    )
