"""Finding tokens by what they are, so that no probe holds a position.

One line of each problem is under study. A cell's role is relative to that line, and so is a bare
line role such as "readout"; "line2.readout" names a line outright.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.errors import InputError, check_int, unknown
from sudoku_interp.sudoku.geometry import N_CELLS, PEERS, cell_at
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import LINE_ROLES, Format

#: A cell has the first of these that fits it.
CELL_ROLES = ("queried_cell", "goal_cell", "blocker", "other_copies", "other_peers", "other_cells")
#: Cells by place, whatever their part in the problem.
PLACES = tuple("r{}c{}".format(*cell_at(cell)) for cell in range(N_CELLS))
GROUP_ROLES = ("all", "cells", "text")
#: Every token of the lines before the one under study.
EARLIER = "earlier_lines"
#: Every token of every line but that one, and every `<PAD>` of a layout.
OTHER_LINES, PADS = "other_lines", "pad"

Line = int | Sequence[int] | Int[np.ndarray, "n"]
Lines = Int[np.ndarray, "n"]


def lines_of(problems: Problems, line: Line) -> Lines:
    """The line under study in each problem, counting from 1."""
    given = np.asarray(line)
    if given.shape not in ((), (len(problems),)):
        raise InputError(
            f"give one line, or one for each of {len(problems)} problems; got {given.size}."
        )
    for value in set(given.ravel().tolist()):
        check_int("line", value, 1, problems.cells.shape[1])
    return np.broadcast_to(given, len(problems)).copy()


def queried_cells(problems: Problems, lines: Lines) -> Int[np.ndarray, "n"]:
    return problems.cells[np.arange(len(problems)), lines - 1]


def cell_roles(problems: Problems, lines: Lines) -> Int[np.ndarray, "n 36"]:
    """Each cell's index into `CELL_ROLES`."""
    queried, cells = queried_cells(problems, lines), np.arange(N_CELLS)
    copies, peers = problems.grids == problems.digits[:, None], PEERS[queried]
    fits = [
        cells == queried[:, None],
        cells == problems.goals[:, None],
        copies & peers,
        copies,
        peers,
    ]
    return np.argmax([*fits, np.ones_like(peers)], axis=0)


def role_names(form: Format) -> tuple[str, ...]:
    in_lines = (*LINE_ROLES, EARLIER, OTHER_LINES) if form.lines else ()
    return (*GROUP_ROLES, *CELL_ROLES, *in_lines, *[PADS] * bool(form.pads), *form.roles)


def text_positions(form: Format, lines: Lines, role: str) -> Int[np.ndarray, "n"]:
    """Where a text role stands in each whole sequence."""
    if role in LINE_ROLES and form.lines:
        return N_CELLS + form.line_positions(role)[lines - 1]
    if role not in form.roles:
        raise unknown(f"role for a {form.task}:", role, role_names(form))
    return np.full(len(lines), N_CELLS + form.position(role))


def role_mask(
    form: Format, lines: Lines, cells: Int[np.ndarray, "n 36"] | None, role: str
) -> Bool[np.ndarray, "n pos"]:
    """Return the tokens that have a role. A role of `CELL_ROLES` needs each cell's, as `cells`."""
    mask = np.zeros((len(lines), N_CELLS + len(form)), dtype=bool)
    if role in GROUP_ROLES:
        mask[:, :N_CELLS], mask[:, N_CELLS:] = role != "text", role != "cells"
    elif role == EARLIER and form.lines:
        first, at = N_CELLS + form.position("line1.row_word"), np.arange(mask.shape[1])
        mask = (at >= first) & (at < text_positions(form, lines, "row_word")[:, None])
    elif role == OTHER_LINES and form.lines:
        for part in LINE_ROLES:
            mask[:, N_CELLS + form.line_positions(part)] = (
                np.arange(form.lines) != lines[:, None] - 1
            )
    elif role == PADS and form.pads:
        mask[:, N_CELLS:] = [word == "<PAD>" for _, word in form.slots]
    elif role in PLACES:
        mask[:, PLACES.index(role)] = True
    elif role in CELL_ROLES:
        mask[:, :N_CELLS] = cells == CELL_ROLES.index(role)
    else:
        mask[np.arange(len(lines)), text_positions(form, lines, role)] = True
    return mask


def readout_role(form: Format) -> str:
    """The token after which the model first commits to a yes or no about the line under study."""
    return "readout" if form.lines else "solution_word"
