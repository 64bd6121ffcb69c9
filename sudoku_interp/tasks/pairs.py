"""Donors and recipients, with their tokens matched by role."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.errors import InputError, check_int, listed, unknown
from sudoku_interp.sudoku.geometry import N_CELLS, Grids
from sudoku_interp.sudoku.puzzles import Puzzles, puzzle_ids, puzzle_keys, scrambled
from sudoku_interp.tasks import roles
from sudoku_interp.tasks.batch import AnyProblems, Problems
from sudoku_interp.tasks.formats import LINE_ROLES, Format
from sudoku_interp.tasks.roles import Line, Lines, Role
from sudoku_interp.tasks.vocabulary import MAX_TEXT, NO, YES

Tokens = Int[np.ndarray, "n pos"]
#: Problems, with the line under study in each.
Side = tuple[Problems, Lines]


@cache
def _counterparts(mine: tuple[str, ...], theirs: tuple[str, ...]) -> Int[np.ndarray, "pos"]:
    """Return where each token of one text stands in another, or -1, given the roles of both."""
    text = [N_CELLS + theirs.index(role) if role in theirs else -1 for role in mine]
    return np.array([*range(N_CELLS), *text])


class Pairs:
    """Each recipient takes activations from its donor, and is measured at the read-out of `line`.

    Cells are matched with the same cell, and words with the word of the same role. Where
    `donor_line` differs from `line`, those two lines are matched and no others are.
    """

    #: Whether the two sides differ in their next token, which the default metric then compares.
    differ_next = False
    #: The sides that give tokens their roles, and the tokens that may be matched, where other
    #: pairs have settled them.
    _settled_sides: Sequence[Side] = ()
    _matchable: Bool[np.ndarray, "n pos"] | None = None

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

    @staticmethod
    def from_tokens(
        donor: Any,
        recipient: Any,
        readout: int | Sequence[int],
        roles: Mapping[str, int | Sequence[int]] | None = None,
    ) -> Pairs:
        """Return pairs of any two token arrays or tensors of one shape, matched by position.

        Positions count from the first cell, as in `to_tokens`. `readout` is where to measure, in
        all pairs or in each. `roles` names positions. Besides those, there are "all", "cells",
        "text", "readout", "r1c1" to "r6c6", and "position36" and so on for the words. If the two
        sides go on with different tokens, other than a yes and a no, the default metric compares
        those.
        """
        return TokenPairs(donor, recipient, readout, roles or {})

    def tokens(self, new_words: Sequence[str] | None = None) -> Tokens:
        """Return the recipients' tokens: for a model with these new words, or with the task's."""
        return self.recipient.tokens if new_words is None else self.recipient.tokens_for(new_words)

    @property
    def format(self) -> Format | None:
        """The recipients' format. Pairs made from any tokens have none."""
        return self.recipient.format

    @property
    def grids(self) -> Grids:
        """The recipients' grids."""
        return self.recipient.grids

    @property
    def puzzles(self) -> Puzzles:
        return puzzle_ids(self.grids)

    @property
    def order(self) -> Int[np.ndarray, "n"]:
        """An order of the pairs that depends on their content alone, for a method that draws."""
        rows = np.column_stack([self.reversed().tokens(), self.readout, self.tokens()])
        return np.lexsort([*rows.T, scrambled(puzzle_keys(self.grids))])

    @property
    def answers(self) -> Bool[np.ndarray, "n"]:
        """Whether the right answer at each recipient's read-out is yes."""
        if not self.recipient.format.lines:
            return self.recipient.answers
        return self.recipient.line_answers[np.arange(len(self)), self.line - 1]

    def positions(self, role: str) -> Int[np.ndarray, "n"]:
        """Return where the one token with this role stands in each recipient."""
        counts = (mask := self.tokens_with(role)).sum(axis=1)
        if (counts != 1).any():
            raise InputError(
                f"this needs exactly one token with the role {role!r} in each problem, but these "
                f"have from {counts.min()} to {counts.max()}."
            )
        return mask.argmax(axis=1)

    def with_donor(self, donor: Problems) -> Pairs:
        """Other donors, while each cell keeps the role that it has now."""
        return Pairs(donor, self.recipient, self.line, self.donor_line)._with_sides(self._sides)

    def _with_sides(self, sides: Sequence[Side]) -> Pairs:
        """Return these pairs, in which a token has a role if it has it in any of `sides`."""
        pairs = copy(self)
        pairs._settled_sides = sides
        return pairs

    def _with_own_kind(self, donor: Problems) -> Pairs:
        """Return donors of the recipients' format, which patch the tokens that are patched now."""
        pairs = Pairs(donor, self.recipient, self.line)._with_sides(self._sides)
        pairs._matchable = self.source >= 0
        return pairs

    def __len__(self) -> int:
        return len(self.line)

    def __getitem__(self, index: slice | np.ndarray) -> Pairs:
        some = Pairs(
            self.donor[index], self.recipient[index], self.line[index], self.donor_line[index]
        )
        some._settled_sides = self._some_sides(index)
        if self._matchable is not None:
            some._matchable = self._matchable[index]
        return some

    def _some_sides(self, index: slice | np.ndarray) -> list[Side]:
        return [(side[index], lines[index]) for side, lines in self._settled_sides]

    def __repr__(self) -> str:
        return f"<{len(self)} pairs from {self.donor.format} into {self.recipient.format}>"

    def reversed(self) -> Pairs:
        return Pairs(self.recipient, self.donor, self.donor_line, self.line)

    @property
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

    @property
    def source(self) -> Int[np.ndarray, "n pos"]:
        """For each recipient token, the position of its counterpart in the donor, or -1."""
        mine = self.recipient.format
        theirs = self.donor.format
        source = np.tile(_counterparts(mine.roles, theirs.roles), (len(self), 1))
        moved = np.flatnonzero(self.line != self.donor_line)
        for role in LINE_ROLES if mine.lines and len(moved) else ():
            source[moved[:, None], N_CELLS + mine.line_positions(role)] = -1
            source[moved, roles.text_positions(mine, self.line[moved], role)] = (
                roles.text_positions(theirs, self.donor_line[moved], role)
            )
        return source if self._matchable is None else np.where(self._matchable, source, -1)

    @property
    def _sides(self) -> Sequence[Side]:
        """The problems that give tokens their roles: the recipients, and as a rule the donors."""
        return self._settled_sides or [(self.recipient, self.line), (self.donor, self.donor_line)]

    def _as_recipients(
        self, mask: Bool[np.ndarray, "n their_pos"], side: Side
    ) -> Bool[np.ndarray, "n pos"]:
        """Return the recipients' tokens whose counterparts in `side` are in `mask`."""
        problems, lines = side
        source = Pairs(problems, self.recipient, self.line, lines).source
        return np.take_along_axis(mask, source, axis=1) & (source >= 0)

    @property
    def same_layout(self) -> bool:
        """Whether every token up to the last read-out stands where its counterpart does."""
        source = self.source[:, : self.readout.max() + 1]
        return bool((source == np.arange(source.shape[1])).all())

    def tokens_with(self, role: str) -> Bool[np.ndarray, "n pos"]:
        if rule := roles.role_rule(role):
            return np.any([self._as_recipients(rule(*side), side) for side in self._sides], axis=0)
        if role not in roles.CELL_ROLES:
            return roles.role_mask(self.recipient.format, self.line, role)
        # A cell that is the blocker on either side counts as the blocker, and so on.
        first = np.min([roles.cell_roles(*side) for side in self._sides], axis=0)
        mask = self.tokens_with("cells")
        mask[:, :N_CELLS] = first == roles.CELL_ROLES.index(role)
        return mask

    def where(self, role: str) -> Bool[np.ndarray, "n pos"]:
        """The recipient tokens with this role that have a counterpart."""
        return self.tokens_with(role) & (self.source >= 0)

    def check_role(self, role: str, needs_donor: bool = True) -> None:
        if not (mask := self.tokens_with(role)).any():
            raise InputError(
                f"no token has the role {role!r} here, so nothing would be patched or read."
            )
        for at in (slice(1), slice(-1, None)) if isinstance(role, Role) else ():
            if (self[at].tokens_with(role) != mask[at]).any():
                raise InputError(
                    f"the role {role!r} gives a problem other tokens alone than in a batch, so a "
                    "result would depend on the batches. Compute each row from its own problem."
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
    def separate_roles(self) -> list[str]:
        """Roles that give each token up to the read-out exactly one. The read-out's is the last."""
        form = self.recipient.format
        prompt = form.roles[: form.position("line1.row_word" if form.lines else "solution")]
        line = (roles.EARLIER, *LINE_ROLES[: LINE_ROLES.index("readout") + 1])
        return [*roles.CELL_ROLES, *prompt, *(line if form.lines else ())]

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


def _as_tokens(name: str, given: Any) -> Tokens:
    tokens = np.atleast_2d(given.tolist() if hasattr(given, "tolist") else given)
    fits = tokens.ndim == 2 and N_CELLS < tokens.shape[1] <= N_CELLS + MAX_TEXT and len(tokens)
    if not fits or tokens.dtype.kind not in "iu":
        raise InputError(
            f"the {name} must be token ids of shape [batch, {N_CELLS} cells + 1 to {MAX_TEXT} "
            f"words]; got {tokens.dtype} of shape {list(tokens.shape)}."
        )
    return tokens.astype(np.int64)


class TokenPairs(Pairs):
    """Here `donor` and `recipient` are arrays of tokens. A format names their words."""

    donor: Any
    recipient: Any

    def __init__(
        self,
        donor: Any,
        recipient: Any,
        readout: Any,
        named: Mapping[str, Any],
        form: Format | None = None,
    ) -> None:
        self._format = form
        self.donor, self.recipient = _as_tokens("donor", donor), _as_tokens("recipient", recipient)
        n, length = self.recipient.shape
        if self.donor.shape != (n, length):
            raise InputError(
                f"the donor has shape {self.donor.shape}, and the recipient {(n, length)}."
            )
        read = [check_int("readout", at, N_CELLS, length - 1) for at in listed(readout)]
        if len(read) not in (1, n):
            raise InputError(f"give one readout, or one for each of {n} pairs; got {len(read)}.")
        self._readout = np.resize(read, n)
        self.line = np.ones(n, dtype=int)
        self._names = [*roles.PLACES, *(f"position{at}" for at in range(N_CELLS, length))]
        self._roles: dict[str, Any] = {
            **dict(zip(roles.GROUP_ROLES, np.s_[:, :N_CELLS, N_CELLS:], strict=True)),
            **{name: at for at, name in enumerate(self._names)},
        }
        if form:
            self._names[N_CELLS:] = form.roles
            self._roles |= {name: at for at, name in enumerate(self._names)}
        if self.readout.max() + 1 < length:
            theirs, own = (
                side[np.arange(n), self.readout + 1] for side in (self.donor, self.recipient)
            )
            self.differ_next = bool(
                (theirs != own).all() and not np.isin([theirs, own], (YES, NO)).all()
            )
        for name, places in named.items():
            if name == "readout" and listed(places) != read:
                raise InputError(f"the role 'readout' must stand at the readout, {readout}.")
            self._roles[name] = [check_int(name, at, 0, length - 1) for at in listed(places)]
        self._named = list(named)

    def tokens(self, new_words: Sequence[str] | None = None) -> Tokens:
        return self.recipient

    @property
    def format(self) -> Format | None:
        return self._format

    @property
    def readout(self) -> Int[np.ndarray, "n"]:
        return self._readout

    @property
    def answers(self) -> Bool[np.ndarray, "n"]:
        raise InputError("pairs made from tokens have no solver's answers. Give problems instead.")

    @property
    def grids(self) -> Grids:
        return self.recipient[:, :N_CELLS]

    def __getitem__(self, index: slice | np.ndarray) -> Pairs:
        some = copy(self)
        for name in ("donor", "recipient", "_readout", "line"):
            setattr(some, name, getattr(self, name)[index])
        some._settled_sides = self._some_sides(index)
        return some

    def __repr__(self) -> str:
        return f"<{len(self)} pairs of {self.recipient.shape[1]} tokens>"

    def with_donor(self, donor: Any) -> Pairs:
        other = copy(self)
        other.donor = _as_tokens("donor", donor)
        return other

    def reversed(self) -> Pairs:
        other = copy(self)
        other.donor, other.recipient = self.recipient, self.donor
        other._settled_sides = self._settled_sides[::-1]
        return other

    @property
    def _sides(self) -> Sequence[Side]:
        if not self._settled_sides:
            raise InputError(
                "this needs to know the problems, and these pairs are only tokens. Name positions "
                "with Pairs.from_tokens(..., roles=), and read them with activations."
            )
        return self._settled_sides

    def _as_recipients(
        self, mask: Bool[np.ndarray, "n pos"], side: Side
    ) -> Bool[np.ndarray, "n pos"]:
        return mask

    def readouts(self, all_lines: bool = False) -> Int[np.ndarray, "n read"]:
        if all_lines:
            raise InputError("pairs made from tokens have no lines, so leave out all_lines.")
        return self.readout[:, None]

    @property
    def source(self) -> Int[np.ndarray, "n pos"]:
        return np.indices(self.recipient.shape)[1]

    def tokens_with(self, role: str) -> Bool[np.ndarray, "n pos"]:
        is_by_content = role in (*roles.CELL_ROLES, *roles.PEER_ROLES) and role not in self._roles
        if is_by_content or isinstance(role, Role):
            return super().tokens_with(role)
        if role == "readout":
            return self.source == self.readout[:, None]
        if role not in self._roles:
            known = [*self._named, "readout", *roles.GROUP_ROLES, "r1c1", self._names[N_CELLS]]
            raise unknown("role for these tokens:", role, known)
        mask = np.zeros(self.recipient.shape, dtype=bool)
        mask[:, self._roles[role]] = True
        return mask

    @property
    def shared_roles(self) -> list[str]:
        return self._named or self._names[N_CELLS : self.readout.max() + 1]

    @property
    def separate_roles(self) -> list[str]:
        return [*self._names[: self.readout.max()], "readout"]

    @property
    def token_roles(self) -> list[str]:
        return list(self._names)

    @property
    def unmatched(self) -> list[str]:
        return []
