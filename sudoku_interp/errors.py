"""The error raised for bad input, the checks that word it, and helpers that tidy input."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

import numpy as np

#: All but the line feed, and the marks that turn the direction of writing.
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class InputError(ValueError):
    """Something that the caller supplied cannot be used. The message names the cause."""

    def __str__(self) -> str:
        return printable(super().__str__())


def printable(text: str) -> str:
    """Return a text with its control characters spelled out, so that no terminal obeys them."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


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


def check_type(what: str, value: object, kind: type, advice: str = "") -> None:
    if not isinstance(value, kind):
        raise InputError(
            f"{what} must be {kind.__name__}, not {type(value).__name__}. {advice}".strip()
        )


def listed(value: Any) -> list[Any]:
    """Return the items of a collection. A string or a lone value stands for a list of one."""
    is_one = (
        isinstance(value, str) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0
    )
    return [value] if is_one else list(value)


def plain(value: Any) -> Any:
    """Return a NumPy number or string as Python's own, which JSON can hold."""
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value
