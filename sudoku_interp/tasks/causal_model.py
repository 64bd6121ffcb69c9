"""A hypothesis about how an answer is computed, written as named variables."""

import inspect
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, Self

import numpy as np
from jaxtyping import Bool, Int, Shaped

from sudoku_interp.errors import InputError, unknown
from sudoku_interp.sudoku.geometry import COLUMN_OF, ROW_OF, SIZE
from sudoku_interp.sudoku.rules import blockers
from sudoku_interp.tasks.batch import AnyProblems, Problems
from sudoku_interp.tasks.formats import HIDDEN_SINGLE
from sudoku_interp.tasks.roles import Line, Lines, lines_of, queried_cells

Function = Callable[..., Any]
Values = dict[str, Shaped[np.ndarray, "n ..."]]
_INPUTS = ("problems", "lines")


class CausalModel:
    """A hypothesis as named variables, each a function that gives one value for each problem.

    A function's parameters are `problems`, `lines` (each problem's line under study, from 1) or
    earlier variables. It returns an array whose first axis runs over the problems. The last
    variable is the model's output: True for "yes", or a number from 1 to 6 for that word.
    """

    def __init__(self, /, **variables: Function) -> None:
        if not variables:
            raise InputError("a causal model needs at least one variable, which is its output.")
        known = list(_INPUTS)
        for name, function in variables.items():
            if name in _INPUTS:
                raise InputError(f"{name!r} is an input, so a variable needs another name.")
            _check_parameters(f"the variable {name!r}", function, known)
            known.append(name)
        #: The function of each variable, in order.
        self.variables = variables
        self._conditions: tuple[Function, ...] = ()

    @classmethod
    def built_in(cls) -> Self:
        """Return the rule for one line of a Hidden or Naked Single, at empty cells.

        Its variables are the "candidate" digit, the queried cell's "row" and "column" from 1 to 6,
        whether that cell is "blocked", and the "answer".
        """
        rules = cls(
            candidate=_candidate, row=_row, column=_column, blocked=_blocked, answer=_answer
        )
        return rules.where(_is_empty)

    @property
    def output(self) -> str:
        """The name of the last variable."""
        return list(self.variables)[-1]

    def where(self, condition: Function) -> Self:
        """Return the same hypothesis, limited to the cases in which `condition` is True.

        The condition takes parameters as a variable does. A pair is used only if it holds in the
        donor, in the recipient, and in the recipient with the donor's value.
        """
        _check_parameters("the condition", condition, [*_INPUTS, *self.variables])
        limited = copy(self)
        limited._conditions = (*self._conditions, condition)
        return limited

    def values(
        self, problems: AnyProblems, line: Line = 1, given: Mapping[str, Any] | None = None
    ) -> Values:
        """Return each variable's values. Those in `given` are set, and later ones follow them."""
        batch = Problems.of(problems)
        return self._run(batch, lines_of(batch, line), given or {})[0]

    def _run(
        self, problems: Problems, lines: Lines, given: Mapping[str, Any]
    ) -> tuple[Values, Bool[np.ndarray, "n"]]:
        """Return each variable's values, and where all the conditions hold."""
        n = len(problems)
        if strangers := [name for name in given if name not in self.variables]:
            raise unknown("variable", strangers[0], self.variables)
        known: dict[str, Any] = {"problems": problems, "lines": _one_each("lines", lines, n)}
        for name, function in self.variables.items():
            found = given[name] if name in given else _call(function, known)
            known[name] = _one_each(f"the variable {name!r}", found, n)
        _check_output(self.output, known[self.output])
        holds = np.ones(n, dtype=bool)
        for condition in self._conditions:
            found = _one_each("the condition", _call(condition, known), n)
            if found.dtype != bool or found.ndim != 1:
                raise InputError(f"the condition must give one bool a problem, not {_kind(found)}.")
            holds &= found
        return {name: known[name] for name in self.variables}, holds

    def __repr__(self) -> str:
        calls = [
            f"{name}({', '.join(inspect.signature(function).parameters)})"
            for name, function in self.variables.items()
        ]
        return f"<causal model: {'; '.join(calls)}>"


def _check_parameters(what: str, function: Function, known: list[str]) -> None:
    if not callable(function):
        raise InputError(f"{what} must be a function, such as lambda problems: problems.digits.")
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in known and parameter.default is parameter.empty:
            raise InputError(
                f"{what} has the parameter {name!r}, which is neither an input nor an earlier "
                f"variable. Choose from: {', '.join(known)}."
            )


def _call(function: Function, known: Mapping[str, Any]) -> Any:
    wanted = inspect.signature(function).parameters
    return function(**{name: value for name, value in known.items() if name in wanted})


def _kind(values: np.ndarray) -> str:
    return f"{values.dtype} of shape {list(values.shape)}"


def _one_each(what: str, found: Any, n: int) -> Shaped[np.ndarray, "n ..."]:
    """Return a read-only array, so that a later variable's function cannot change it."""
    values = np.array(found)
    if values.shape[:1] != (n,) or values.dtype == object:
        raise InputError(
            f"{what} must be an array with a number, a bool or a word for each of the {n} problems "
            f"that it is given, not {_kind(values)}."
        )
    values.flags.writeable = False
    return values


def _check_output(name: str, values: np.ndarray) -> None:
    are_numerals = values.dtype.kind in "iu" and ((values >= 1) & (values <= SIZE)).all()
    if values.ndim != 1 or not (values.dtype == bool or are_numerals):
        raise InputError(
            f"the last variable, {name!r}, is the model's output. It must give one bool a problem "
            f"(True for yes) or one number from 1 to {SIZE}, but gave {_kind(values)} with the "
            f"values {np.unique(values)[:8].tolist()}."
        )


def _candidate(problems: Problems) -> Int[np.ndarray, "n"]:
    if problems.format.rules.question != HIDDEN_SINGLE.rules.question or not problems.format.lines:
        raise InputError(
            "the built-in causal model needs Hidden or Naked Singles that have lines. For other "
            "problems, write a CausalModel of your own."
        )
    return problems.digits


def _row(problems: Problems, lines: Lines) -> Int[np.ndarray, "n"]:
    return ROW_OF[queried_cells(problems, lines)] + 1


def _column(problems: Problems, lines: Lines) -> Int[np.ndarray, "n"]:
    return COLUMN_OF[queried_cells(problems, lines)] + 1


def _cell(row: np.ndarray, column: np.ndarray) -> Int[np.ndarray, "n"]:
    return SIZE * (row - 1) + column - 1


def _is_empty(problems: Problems, row: np.ndarray, column: np.ndarray) -> Bool[np.ndarray, "n"]:
    return problems.grids[np.arange(len(problems)), _cell(row, column)] == 0


def _blocked(
    problems: Problems, candidate: np.ndarray, row: np.ndarray, column: np.ndarray
) -> Bool[np.ndarray, "n"]:
    return blockers(problems.grids, _cell(row, column), candidate).sum(axis=1) > 0


def _answer(
    problems: Problems, row: np.ndarray, column: np.ndarray, blocked: np.ndarray
) -> Bool[np.ndarray, "n"]:
    return _is_empty(problems, row, column) & np.logical_not(blocked)
