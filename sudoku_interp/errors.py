"""The error raised for bad input, and the checks that word it."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real


class InputError(ValueError):
    """Something that the caller supplied cannot be used. The message names the cause."""


def unknown(what: str, value: object, choices: Iterable[object]) -> InputError:
    """An error for a name that is not among `choices`, suggesting the nearest one."""
    names = [str(choice) for choice in choices]
    message = f"unknown {what} {value!r}."
    begun = [name for name in names if str(value) and name.startswith(str(value))]
    if nearest := sorted(begun, key=len) or get_close_matches(str(value), names, n=1, cutoff=0.5):
        message += f" Did you mean {nearest[0]!r}?"
    if len(names) <= 40:
        message += f" Choose from: {', '.join(names)}."
    return InputError(message)


def check_choice(what: str, value: object, choices: Iterable[object]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise unknown(what, value, allowed)


def check_int(what: str, value: object, low: int, high: int | None = None) -> int:
    """Return `value` as an int if it is a whole number from `low` to `high`."""
    span = f"of {low} or more" if high is None else f"from {low} to {high}"
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= low and (high is None or number <= high):
            return number
        value = number
    raise InputError(f"{what} must be a whole number {span}, not {value!r}.")


def check_float(what: str, value: object, low: float, high: float | None = None) -> None:
    span = f"of {low} or more" if high is None else f"from {low} to {high}"
    if not (isinstance(value, Real) and low <= float(value) <= (1e30 if high is None else high)):
        raise InputError(f"{what} must be a number {span}, not {value!r}.")
