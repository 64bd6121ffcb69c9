"""Dataclasses whose fields pydantic checks, with faults worded as our `InputError`."""

from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, TypeVar, dataclass_transform

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass

from sudoku_interp.errors import InputError, listed, plain

T = TypeVar("T")

Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Amount = Annotated[float, Field(ge=0)]
#: Makes a tuple of any collection, or of a lone value.
AS_TUPLE = BeforeValidator(lambda given: tuple(map(plain, listed(given))))
#: Leaves out the repeats in a tuple.
DISTINCT = AfterValidator(lambda values: tuple(dict.fromkeys(values)))

#: What a value should be, for the faults that pydantic words for programmers.
_WANTED = {
    "int_type": "be a whole number",
    "float_type": "be a number",
    "bool_type": "be True or False",
}
_CONFIG = ConfigDict(
    strict=True,
    extra="forbid",
    allow_inf_nan=False,
    arbitrary_types_allowed=True,
)


@dataclass_transform(frozen_default=True)
def checked(*, frozen: bool = True, repr: bool = True) -> Callable[[type[T]], type[T]]:
    """Return a decorator that makes a dataclass whose annotations are enforced.

    Nothing is converted, so "3" is no number, except that NumPy's values become Python's.
    """

    def decorate(kind: Any) -> Any:
        kind = dataclass(kind, config=_CONFIG, frozen=frozen, repr=repr)
        validate = kind.__init__

        @wraps(validate)
        def __init__(self: Any, *values: Any, **named: Any) -> None:
            try:
                validate(self, *map(plain, values), **{k: plain(v) for k, v in named.items()})
            except ValidationError as error:
                raise _in_our_words(kind, error) from None

        kind.__init__ = __init__
        return kind

    return decorate


def _in_our_words(kind: Any, error: ValidationError) -> Exception:
    """Return the first fault. A wrong call is a `TypeError`, as it is with any other class."""
    fault = error.errors()[0]
    if raised := fault.get("ctx", {}).get("error"):
        return raised
    name, *within = fault["loc"]
    if "argument" in fault["type"] or (fault["type"] == "missing" and not within):
        return TypeError(f"{kind.__name__}: {fault['msg'].lower()}: {name}.")
    if isinstance(name, int):
        name = list(kind.__dataclass_fields__)[name]
    if fault["type"] == "missing":
        return InputError(f"{name} has too few values: {fault['input']!r}.")
    subject = f"each of {name}" if within else name
    in_pydantic_s_words = fault["msg"].partition(" should ")[2].partition(" after validation")[0]
    wanted = _WANTED.get(fault["type"], in_pydantic_s_words)
    return InputError(f"{subject} must {wanted}, not {fault['input']!r}.")
