"""Donors and recipients, with their tokens matched by role."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.errors import InputError
from sudoku_interp.interp import roles
from sudoku_interp.interp.roles import Line
from sudoku_interp.model.hooked import AnyProblems
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import LINE_ROLES


class Pairs:
    """Each recipient takes activations from its donor, and is measured at the read-out of `line`.

    Cells are matched with the same cell, and words with the word of the same role. Where
    `donor_line` differs from `line`, those two lines are matched and no others are.
    """

    def __init__(
        self,
        donor: AnyProblems,
        recipient: AnyProblems,
        line: Line = 1,
        donor_line: Line | None = None,
    ) -> None:
        self.donor, self.recipient = Problems.of(donor), Problems.of(recipient)
        if len(self.donor) != len(self.recipient) or not len(self.donor):
            raise InputError(
                f"cannot pair {len(self.donor)} donors with {len(self.recipient)} recipients."
            )
        if bool(self.donor.format.lines) != bool(self.recipient.format.lines):
            raise InputError("a direct answer has no lines to align with a stepwise problem's.")
        self.line = roles.lines_of(self.recipient, line)
        self.donor_line = roles.lines_of(self.donor, line if donor_line is None else donor_line)

        self._roles_from = self.donor

    def with_donor(self, donor: Problems) -> Pairs:
        """Other donors, while each cell keeps the role that it has now."""
        pairs = Pairs(donor, self.recipient, self.line, self.donor_line)
        pairs._roles_from = self._roles_from
        return pairs

    def __len__(self) -> int:
        return len(self.line)

    def __getitem__(self, index: slice | np.ndarray) -> Pairs:
        some = Pairs(
            self.donor[index], self.recipient[index], self.line[index], self.donor_line[index]
        )
        some._roles_from = self._roles_from[index]
        return some

    def __repr__(self) -> str:
        return f"<{len(self)} pairs from {self.donor.format} into {self.recipient.format}>"

    def reversed(self) -> Pairs:
        return Pairs(self.recipient, self.donor, self.donor_line, self.line)

    @cached_property
    def readout(self) -> Int[np.ndarray, "n"]:
        form = self.recipient.format
        return roles.text_positions(form, self.line, roles.readout_role(form))

    def readouts(self, all_lines: bool = False) -> Int[np.ndarray, "n read"]:
        """Where each recipient is measured: at its line's read-out, or at every line's."""
        form = self.recipient.format
        if not all_lines or not form.lines:
            return self.readout[:, None]
        every = N_CELLS + form.line_positions("readout")
        if (self.source[:, every] < 0).any():
            raise InputError("all_lines needs donors with the same lines as their recipients.")
        return np.tile(every, (len(self), 1))

    @cached_property
    def source(self) -> Int[np.ndarray, "n pos"]:
        """For each recipient token, the position of its counterpart in the donor, or -1."""
        mine, theirs = self.recipient.format, self.donor.format
        text = [
            N_CELLS + theirs.position(role) if role in theirs.roles else -1 for role in mine.roles
        ]
        source = np.tile([*range(N_CELLS), *text], (len(self), 1))
        moved = np.flatnonzero(self.line != self.donor_line)
        for role in LINE_ROLES if mine.lines else ():
            source[moved[:, None], N_CELLS + mine.line_positions(role)] = -1
            source[moved, roles.text_positions(mine, self.line[moved], role)] = (
                roles.text_positions(theirs, self.donor_line[moved], role)
            )
        return source

    @cached_property
    def _cell_roles(self) -> Int[np.ndarray, "n 36"]:
        # A cell that is the blocker on either side counts as the blocker, and so on.
        return np.minimum(
            roles.cell_roles(self.recipient, self.line),
            roles.cell_roles(self._roles_from, self.donor_line),
        )

    def tokens_with(self, role: str) -> Bool[np.ndarray, "n pos"]:
        return roles.role_mask(self.recipient.format, self.line, self._cell_roles, role)

    def where(self, role: str) -> Bool[np.ndarray, "n pos"]:
        """The recipient tokens with this role that have a counterpart."""
        return self.tokens_with(role) & (self.source >= 0)

    def check_role(self, role: str, needs_donor: bool = True) -> None:
        if not self.tokens_with(role).any():
            raise InputError(
                f"no token of these pairs has the role {role!r}, so nothing would be patched."
            )
        if needs_donor and not self.where(role).any():
            raise InputError(
                f"the role {role!r} has no counterpart in the donor. Shared roles: "
                f"{', '.join(self.shared_roles)}."
            )

    @property
    def shared_roles(self) -> list[str]:
        """The prompt's roles that both sides have, then those of the line up to its read-out."""
        mine, theirs = self.recipient.format, self.donor.format
        end = mine.position("line1.row_word" if mine.lines else "solution")
        line = LINE_ROLES[: LINE_ROLES.index("readout") + 1] if mine.lines else ()
        return [*(role for role in mine.roles[:end] if role in theirs.roles), *line]

    @property
    def token_roles(self) -> list[str]:
        """A role for each single token that both sides have: "r1c1" to "r6c6", then the words."""
        matched = np.flatnonzero((self.source >= 0).any(axis=0))
        names = (*roles.PLACES, *self.recipient.format.roles)
        return [names[position] for position in matched]

    @property
    def unmatched(self) -> list[str]:
        """The roles of recipient tokens, up to the read-out, with no counterpart in the donor."""
        alone = (self.source < 0) & (np.arange(self.source.shape[1]) <= self.readout[:, None])
        return [
            self.recipient.format.roles[at - N_CELLS] for at in np.flatnonzero(alone.any(axis=0))
        ]
