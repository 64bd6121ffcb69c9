"""Cached values that are computed again once the arrays that they come from have been edited."""

import zlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

T = TypeVar("T")


class derived(Generic[T]):
    """Like `cached_property`, for a class whose `_arrays()` returns all that the value rests on."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, owner: Any, kind: type | None = None) -> T:
        if owner is None:
            return self  # type: ignore[return-value]
        content = [zlib.crc32(np.ascontiguousarray(array).data) for array in owner._arrays()]
        key = f"_derived_{self.compute.__name__}"
        if (known := vars(owner).get(key)) is None or known[0] != content:
            vars(owner)[key] = known = content, self.compute(owner)
        # A copy, so that an edit of the value reaches no later result either.
        return known[1].copy()
