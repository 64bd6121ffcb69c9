"""An exploration as HTML, with its data, style and script inside."""

import base64
import html
import json
from importlib.resources import files
from typing import Any

import numpy as np

from sudoku_interp.report.explorer_views import LEVELS, ExplorerData
from sudoku_interp.report.wording import NOTABLE_ATTENTION, and_list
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


def _views(found: ExplorerData, index: int) -> dict[str, dict[str, Any]]:
    """Return each problem that one side can show, with what its menus and board need to know."""
    (layers, heads), grids, roles = found.sizes[index], found.grids, found.roles
    own = np.s_[index, :, :layers, :heads]
    task = to_words(found.truths[0])[1]
    asked = {
        "name": task.replace("_", " ").title() if "task" in roles else "Naked Single",
        "goal": found.goal,
        "heldOut": found.held_out_digits[index],
    }
    views = {
        "asked": asked
        | _view(grids, roles, found.truths, found.replies[index], found.attention[own])
    }
    if found.naked_roles and (naked := found.naked_roles[index]):
        texts = found.naked_truths[index], found.naked_replies[index]
        views["naked"] = _view(grids, naked, *texts, found.naked_attention[own])
        views["naked"] |= {"name": "Naked Single", "goal": -1, "heldOut": None}
    if found.trained_goals and (goal := found.trained_goals[index]) is not None:
        texts = found.trained_truths[index], found.trained_replies[index]
        views["trained"] = _view(grids, roles, *texts, found.trained_attention[own])
        views["trained"] |= {"name": "Nearest trained problem", "goal": goal, "heldOut": None}
    if found.patches and found.patches[index]:
        texts = found.truths, found.patched_replies[index]
        views["patched"] = asked | _view(grids, roles, *texts, found.patched_attention[own])
    return views


def _opening_word(found: ExplorerData, index: int, digit: int, blocked: list[int]) -> int:
    """Return the word before the first wrong one, or a read-out whose cell has a blocker."""
    roles = found.roles
    if (role := (found.focus or {}).get("role")) in roles:
        return roles.index(role)
    wrong = np.flatnonzero(found.replies[index, digit - 1] != found.truths[digit - 1])
    if len(wrong) and not roles[wrong[0]].endswith(".answer"):
        return int(wrong[0]) - 1
    readouts = [at for at, role in enumerate(roles) if role.endswith("readout")]
    missed = [at for at in blocked if at + 1 in wrong]
    return int([*missed, *blocked, *(wrong - 1), *readouts, len(roles) - 3][0])


def _strongest(by_head: np.ndarray) -> list[int]:
    return list(divmod(int(by_head.argmax()), by_head.shape[1]))


def _model(found: ExplorerData, index: int) -> dict[str, Any]:
    (layers, heads), views, focus = found.sizes[index], _views(found, index), found.focus or {}
    own = np.s_[index, :, :layers, :heads]
    patch = found.patches[index] if found.patches else []
    held_out, wrong = found.held_out_digits[index], found.replies[index] != found.truths
    failing = max(held_out or DIGITS, key=lambda d: (wrong[d - 1].any(), d == found.digit))
    others = [digit for digit in DIGITS if digit != failing]
    working = min(others, key=lambda digit: (digit in held_out, wrong[digit - 1].any()))

    marks = views["asked"]["replies"][working - 1]["marks"]
    blocked = [
        at
        for at, (role, mark) in enumerate(zip(found.roles, marks, strict=True))
        if role.endswith("readout") and mark and mark["blockers"]
        if not found.grids[0, mark["queried"]]
    ]
    word = _opening_word(found, index, failing, blocked)
    seen = found.attention[own].astype(float)
    # With a patch, the head to watch is the one whose attention the patch brings back.
    watched = (found.patched_attention[own] - seen)[failing - 1] if patch else seen[working - 1]
    on_blockers = [watched[:, :, at, marks[at]["blockers"]].sum(axis=-1) for at in blocked]
    most = np.max([np.zeros((layers, heads)), *on_blockers], axis=0)
    finder = _strongest(most) if most.max() >= NOTABLE_ATTENTION * LEVELS else None

    choices = [focus.get("head")]
    choices += [[site["layer"], site["head"]] for site in patch if site["head"] is not None]
    if "trained" in views and word not in blocked:
        differs = np.flatnonzero(found.trained_truths[index, 0] != found.truths[0])
        choices.append(_strongest(seen[failing - 1, :, :, word][..., N_CELLS + differs].sum(-1)))
    layer, head = next(filter(None, [*choices, finder, [layers - 1, -1]]))
    beside = next((name for name in ("trained", "naked") if name in views), "asked")
    return {
        "name": found.names[index],
        "layers": layers,
        "heads": heads,
        "views": views,
        "patch": and_list(list(dict.fromkeys(site["name"] for site in patch))),
        "finder": finder,
        "opening": {
            "layer": layer,
            "head": head,
            "role": found.roles[word],
            "leftTask": beside,
            "left": working if beside == "asked" else failing,
            "right": failing,
        },
    }


def explorer_html(found: ExplorerData) -> str:
    data = {
        "models": [_model(found, index) for index in range(len(found.names))],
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
