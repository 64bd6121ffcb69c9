"""Finding tokens by what they are, so that no probe holds a position.

One line of each problem is under study. A cell's role is relative to that line, and so is a bare
line role such as "readout"; "line2.readout" names a line outright.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.errors import InputError, check_int, unknown
from sudoku_interp.sudoku.geometry import HOUSEMATES, HOUSES, N_CELLS, PEERS, cell_at
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import HIDDEN_SINGLE, LINE_ROLES, Format

#: A cell has the first of these that fits it.
CELL_ROLES = ("queried_cell", "goal_cell", "blocker", "other_copies", "other_peers", "other_cells")
#: Cells by place, whatever their part in the problem.
PLACES = tuple("r{}c{}".format(*cell_at(cell)) for cell in range(N_CELLS))
#: The queried cell's peers in each of its houses. They overlap each other and `CELL_ROLES`.
PEER_ROLES = tuple(f"{house}_peers" for house in HOUSES)
GROUP_ROLES = ("all", "cells", "text")
#: Every token of the lines before the one under study.
EARLIER = "earlier_lines"
#: Every token of every line but that one, and every `<PAD>` of a layout.
OTHER_LINES, PADS = "other_lines", "pad"

Line = int | Sequence[int] | Int[np.ndarray, "n"]
Lines = Int[np.ndarray, "n"]


class Role(str):
    """A role of your own, which goes wherever a role's name does.

    `function(problems, lines)` gets some `Problems` and the line under study in each, counting from
    1. It returns bools of shape [problem, 36] for cells, or [problem, token] for all tokens. One
    row without the first axis serves every problem. In pairs and twins, a token has the role if it
    has it on either side. A saved result keeps only the name.
    """

    function: Callable[[Problems, Lines], Any]

    def __new__(cls, name: str, function: Callable[[Problems, Lines], Any]) -> Self:
        if not isinstance(name, str) or not name or not callable(function):
            raise InputError(
                f"a Role takes a name and a function of (problems, lines), not {name!r:.40} and "
                f"{function!r:.40}."
            )
        _require_own_name(name, HIDDEN_SINGLE)
        role = super().__new__(cls, name)
        role.function = function
        return role

    def __getnewargs__(self) -> tuple[Any, ...]:
        return str(self), self.function

    def __eq__(self, other: object) -> bool:
        """A role equals its name, but not another function's role of that name."""
        if isinstance(other, Role) and other.function != self.function:
            return False
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def mask(self, problems: Problems, lines: Lines) -> Bool[np.ndarray, "n pos"]:
        _require_own_name(self, problems.format)
        found = np.asarray(self.function(problems, lines.copy()))
        n = len(problems)
        length = N_CELLS + len(problems.format)
        shapes = ((n, N_CELLS), (n, length), (N_CELLS,), (length,))
        if found.dtype != bool or found.shape not in shapes:
            raise InputError(
                f"the role {self!r} was given {n} problems, and must return bools of shape "
                f"[{n}, {N_CELLS}] or [{n}, {length}], not {found.dtype} of shape "
                f"{list(found.shape)}. Compute them from the problems that the function gets."
            )
        return _over_all_tokens(found, problems)


def _require_own_name(name: str, form: Format) -> None:
    if name in PLACES or name in role_names(form):
        raise InputError(f"{name!r} is the name of a built-in role. Choose another.")


def _over_all_tokens(first: np.ndarray, problems: Problems) -> Bool[np.ndarray, "n pos"]:
    mask = np.zeros((len(problems), N_CELLS + len(problems.format)), dtype=bool)
    mask[:, : first.shape[-1]] = first
    return mask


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


def _peers(house: int, problems: Problems, lines: Lines) -> Bool[np.ndarray, "n pos"]:
    mates = HOUSEMATES[house, queried_cells(problems, lines)]
    return _over_all_tokens((mates[..., None] == np.arange(N_CELLS)).any(axis=1), problems)


def role_rule(role: str) -> Callable[[Problems, Lines], Bool[np.ndarray, "n pos"]] | None:
    """Return the function that finds a role's tokens, for the peers and for a user's own role."""
    if isinstance(role, Role):
        return role.mask
    return partial(_peers, PEER_ROLES.index(role)) if role in PEER_ROLES else None


def role_names(form: Format) -> tuple[str, ...]:
    in_lines = (*LINE_ROLES, EARLIER, OTHER_LINES) if form.lines else ()
    pads = [PADS] * bool(form.pads)
    return (*GROUP_ROLES, *CELL_ROLES, *PEER_ROLES, *in_lines, *pads, *form.roles)


def text_positions(form: Format, lines: Lines, role: str) -> Int[np.ndarray, "n"]:
    """Where a text role stands in each whole sequence."""
    if role in LINE_ROLES and form.lines:
        return N_CELLS + form.line_positions(role)[lines - 1]
    if role not in form.roles:
        error = unknown(f"role for a {form.task}:", role, role_names(form))
        raise InputError(f"{error} For a role of your own, give the Role and not its name.")
    return np.full(len(lines), N_CELLS + form.position(role))


def role_mask(form: Format, lines: Lines, role: str) -> Bool[np.ndarray, "n pos"]:
    """Return the tokens of a role that the format and the line settle, whatever the problem is."""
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
    else:
        mask[np.arange(len(lines)), text_positions(form, lines, role)] = True
    return mask


def readout_role(form: Format) -> str:
    """The token after which the model first commits to a yes or no about the line under study."""
    return "readout" if form.lines else "solution_word"
