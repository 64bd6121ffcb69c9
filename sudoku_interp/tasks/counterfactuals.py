"""Balanced pairs for interchange interventions, labelled by a causal model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int, Shaped

from sudoku_interp.errors import InputError, check_choice, check_type
from sudoku_interp.sudoku.puzzles import puzzle_keys
from sudoku_interp.tasks.batch import AnyProblems, Problems
from sudoku_interp.tasks.causal_model import CausalModel, Values
from sudoku_interp.tasks.generate import Seed, how_many, make_rng
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.roles import Line, Lines, lines_of

Indices = Int[np.ndarray, "n"]
#: Bools, with True for yes, or numbers from 1 to 6.
Answers = Shaped[np.ndarray, "n"]
#: How many random pairs may be drawn for each one that is wanted, to find every kind among them.
_DRAWS = 200
#: The most pairs that are drawn at once, and the most that a causal model labels at once.
_ROUND = 1_000_000
_CHUNK = 4096
#: A kind of pair that is not among this many is taken to be impossible.
_ENOUGH = 20_000


@dataclass(frozen=True, eq=False, repr=False)
class Counterfactuals:
    """Pairs, with what each recipient would answer if it had its donor's value of a variable."""

    variable: str
    pairs: Pairs
    #: The donor's value of the variable. A bool is 0 or 1.
    values: Shaped[np.ndarray, "n ..."]
    #: The causal model's output with the donor's value, and with the recipient's own.
    answers: Answers
    own_answers: Answers

    def __len__(self) -> int:
        return len(self.pairs)

    def decisive(self, rules: CausalModel) -> Self:
        """Return the pairs whose new answer is neither the recipient's own nor the donor's.

        `rules` are those that made the pairs. Rank sites on these, since on the others a site that
        only carries the donor's answer looks as if it carried the variable.
        """
        check_type("rules", rules, CausalModel)
        donors = rules.values(self.pairs.donor, self.pairs.donor_line)[rules.output]
        if not (some := (self.answers != self.own_answers) & (self.answers != donors)).any():
            raise InputError(
                f"no pair is decisive, since {self.variable!r} gives the donor's own answer "
                "wherever it changes one."
            )
        parts = self.values[some], self.answers[some], self.own_answers[some]
        return type(self)(self.variable, self.pairs[some], *parts)

    def __repr__(self) -> str:
        return f"<counterfactuals for {self.variable}: {repr(self.pairs)[1:]}"


@dataclass(frozen=True)
class Pool:
    """Problems to draw from, with a causal model's values in each."""

    problems: Problems
    lines: Lines
    values: Values
    answers: Answers
    #: Whether the causal model's conditions hold.
    usable: Bool[np.ndarray, "n"]
    puzzles: Int[np.ndarray, "n"]

    @classmethod
    def of(cls, rules: CausalModel, problems: AnyProblems, line: Line) -> Self:
        check_type("rules", rules, CausalModel)
        if not len(batch := Problems.of(problems)):
            raise InputError("no problems were given.")
        lines = lines_of(batch, line)
        values, usable = rules._run(batch, lines, {})
        answers = values[rules.output]
        some = np.arange(len(batch))[:32][::-1]
        if (rules.values(batch[some], lines[some])[rules.output] != answers[some]).any():
            raise InputError(
                "this causal model's output for a problem depends on chance or on the other "
                "problems. Compute each value from its own problem alone."
            )
        return cls(batch, lines, values, answers, usable, puzzle_keys(batch.grids))

    def __getitem__(self, at: Indices) -> Self:
        values = {name: each[at] for name, each in self.values.items()}
        rest = self.answers[at], self.usable[at], self.puzzles[at]
        return type(self)(self.problems[at], self.lines[at], values, *rest)


class Drawn(NamedTuple):
    """Each pair's place in the two pools, and its answer with the donor's value."""

    recipients: Indices
    donors: Indices
    answers: Answers


def make_counterfactuals(
    variable: str,
    problems: AnyProblems,
    n: int = 512,
    *,
    donors: AnyProblems | None = None,
    line: Line = 1,
    seed: Seed = 0,
    rules: CausalModel | None = None,
    donor_line: Line | None = None,
) -> Counterfactuals:
    """Return `n` pairs in which one of `problems` takes a variable's value from a donor.

    The variable is one of `rules`. By default those are `CausalModel.built_in()`, with "candidate",
    "row", "column" and "blocked". Donors come from `donors`, or else from `problems`, and are on
    other puzzles. The answer changes in half of the pairs, so doing nothing scores 50%. Copying the
    donor's answer scores 50% too, as far as the variable allows; for "blocked" it scores 100%.
    """
    rules = CausalModel.built_in() if rules is None else rules
    own, theirs = make_pools(rules, problems, donors, line, donor_line)
    drawn = draw_balanced(rules, variable, own, theirs, how_many(n), make_rng(seed))
    values = theirs.values[variable][drawn.donors]
    return Counterfactuals(
        variable,
        pair_up(own, theirs, drawn.recipients, drawn.donors),
        values.astype(int) if values.dtype.kind in "biu" else values,
        drawn.answers,
        own.answers[drawn.recipients],
    )


def make_pools(
    rules: CausalModel,
    problems: AnyProblems,
    donors: AnyProblems | None,
    line: Line,
    donor_line: Line | None,
) -> tuple[Pool, Pool]:
    """Return the pool of recipients and that of donors."""
    own = Pool.of(rules, problems, line)
    if donors is None and donor_line is None:
        return own, own
    donors = problems if donors is None else donors
    return own, Pool.of(rules, donors, line if donor_line is None else donor_line)


def pair_up(own: Pool, theirs: Pool, recipients: Indices, donors: Indices) -> Pairs:
    sides = theirs.problems[donors], own.problems[recipients]
    return Pairs(*sides, own.lines[recipients], theirs.lines[donors])


def draw_balanced(
    rules: CausalModel, variable: str, own: Pool, theirs: Pool, n: int, rng: np.random.Generator
) -> Drawn:
    """Return `n` pairs that take turns among the groups of `_kinds`, and between their two halves.

    A group in which one half is impossible is filled from the other. Rare pairs are repeated.
    """
    check_choice("variable", variable, rules.variables)
    n_groups = 4 if own.answers.dtype == bool else 2
    wanted = -(-n // (2 * n_groups))
    found: list[list[np.ndarray]] = [[] for _ in range(2 * n_groups)]
    counts = np.zeros((n_groups, 2), dtype=int)
    for chunk, (recipients, donors) in enumerate(_random_pairs(own, theirs, n, rng), 1):
        drawn = _labelled(rules, variable, own, theirs, recipients, donors)
        kinds = _kinds(drawn.answers, own.answers[drawn.recipients], theirs.answers[drawn.donors])
        rows = np.column_stack(drawn)
        for kind in np.flatnonzero(counts < 2 * wanted):
            found[kind].append(rows[kinds == kind])
        counts += np.bincount(kinds, minlength=counts.size).reshape(counts.shape)
        is_full = counts.min(axis=1) >= wanted
        if chunk * _CHUNK >= _ENOUGH:
            is_full |= (counts.min(axis=1) == 0) & (counts.max(axis=1) >= 2 * wanted)
        if is_full.all():
            break
    if not counts.any(axis=1).all():
        raise InputError(
            f"these problems are too few or too alike to balance the answers for {variable!r}. "
            f"They need several puzzles and several values of it. The output {rules.output!r} must "
            "depend on it through its parameters, and a donor's value must change some answers "
            "and keep others."
        )
    groups = []
    for group in range(n_groups):
        halves = [np.concatenate(found[2 * group + half]) for half in np.flatnonzero(counts[group])]
        groups.append(_in_turns(halves, 2 * wanted))
    recipients, donors, answers = _in_turns(groups, n).T
    return Drawn(recipients, donors, answers.astype(own.answers.dtype))


def _random_pairs(
    own: Pool, theirs: Pool, n: int, rng: np.random.Generator
) -> Iterator[tuple[Indices, Indices]]:
    """Yield chunks of pairs whose two sides meet the conditions, and are on different puzzles."""
    draws = _DRAWS * (n + 8)
    for done in range(0, draws, _ROUND):
        size = min(_ROUND, draws - done)
        recipients = rng.integers(len(own.problems), size=size)
        donors = rng.integers(len(theirs.problems), size=size)
        usable = own.puzzles[recipients] != theirs.puzzles[donors]
        kept = np.flatnonzero(usable & own.usable[recipients] & theirs.usable[donors])
        for start in range(0, len(kept), _CHUNK):
            chunk = kept[start : start + _CHUNK]
            yield recipients[chunk], donors[chunk]


def _labelled(
    rules: CausalModel, variable: str, own: Pool, theirs: Pool, recipients: Indices, donors: Indices
) -> Drawn:
    """Return the pairs that still meet the conditions with the donor's value, and their answers."""
    given = {variable: theirs.values[variable][donors]}
    values, holds = rules._run(own.problems[recipients], own.lines[recipients], given)
    return Drawn(recipients[holds], donors[holds], values[rules.output][holds])


def _kinds(new: Answers, own: Answers, donors: Answers) -> Indices:
    """Return twice each pair's group, plus its half.

    The group says whether the answer changes, and for a yes or no which way. The halves differ in
    whether the new answer is also the donor's own.
    """
    if new.dtype == bool:
        return 2 * (new + 2 * own) + donors
    return 2 * (new != own) + (new == donors)


def _in_turns(parts: list[Int[np.ndarray, "_ 3"]], n: int) -> Int[np.ndarray, "n 3"]:
    """Return `n` rows, from each part in turn. A part that runs out starts again."""
    each = -(-n // len(parts))
    return np.stack([np.resize(part, (each, 3)) for part in parts], axis=1).reshape(-1, 3)[:n]
