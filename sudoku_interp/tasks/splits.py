"""Which Hidden Singles a model trains on, and which are held out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Self, TypeVar

import numpy as np
from jaxtyping import Bool
from pydantic import Field

from sudoku_interp.errors import InputError, check_choice, check_int, listed, plain
from sudoku_interp.fields import AS_TUPLE, DISTINCT, checked
from sudoku_interp.registry import Registry
from sudoku_interp.sudoku.geometry import DIGITS, HOUSES, ROW_OF, SIZE, House
from sudoku_interp.tasks.batch import Problems

_KINDS = ("all", "rows", "columns", "digits")
T = TypeVar("T")
_Some = Annotated[tuple[T, ...], Field(min_length=1), AS_TUPLE, DISTINCT]
_OneToSix = Annotated[int, Field(ge=1, le=SIZE)]


@checked()
class Scope:
    """The candidate digits, goal rows and houses that Hidden Singles may have."""

    digits: _Some[_OneToSix] = DIGITS
    rows: _Some[_OneToSix] = DIGITS
    houses: _Some[House] = HOUSES
    #: A further test, which takes problems and returns one bool for each.
    where: Callable[[Problems], Bool[np.ndarray, "n"]] | None = field(default=None, repr=False)

    def contains(self, problems: Problems) -> Bool[np.ndarray, "n"]:
        return (
            np.isin(problems.digits, self.digits)
            & np.isin(ROW_OF[problems.goals] + 1, self.rows)
            & np.isin(problems.houses, [HOUSES.index(house) for house in self.houses])
            & (self.where(problems) if self.where else True)
        )


@dataclass(frozen=True)
class Split:
    """What is held out: nothing, the goal rows or candidate digits in `values`, or columns.

    For another split, register a subclass that defines `holds_out`. Its `kind` is its name.
    """

    kind: str = "all"
    values: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if name := vars(type(self)).get("_name"):
            if self.kind not in ("all", name):
                raise InputError(f"the kind of this split is {name!r}, so leave out {self.kind!r}.")
            object.__setattr__(self, "kind", name)
            object.__setattr__(self, "values", tuple(map(plain, listed(self.values))))
            return
        check_choice("split", self.kind, _KINDS)
        values = {
            check_int(f"each of the held-out {self.kind}", v, 1, SIZE) for v in listed(self.values)
        }
        object.__setattr__(self, "values", tuple(sorted(values)))
        if self.kind in ("rows", "digits"):
            check_int(f"the number of held-out {self.kind}", len(values), 1, SIZE - 2)
        elif values:
            raise InputError(f"the {self.kind!r} split holds out no rows or digits to choose.")

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "Split":
        return SPLITS.find(stored["kind"])(**stored)

    def require_registered(self) -> None:
        if type(self) is not Split and "_name" not in vars(type(self)):
            raise InputError(
                f"{type(self).__name__} is not registered, so a checkpoint could not say what it "
                'holds out. Put @sudoku_interp.register("NAME") above the class.'
            )

    @classmethod
    def _register(cls, name: str) -> type[Self]:
        if cls.holds_out is Split.holds_out and cls.held_out is Split.held_out:
            raise InputError(f"the split {name!r} must define holds_out.")
        if "__init__" in vars(cls) and "__dataclass_fields__" not in vars(cls):
            raise InputError(f"the split {name!r} must keep its settings in dataclass fields.")
        SPLITS.add(name, cls)
        cls._name = name  # type: ignore[attr-defined]
        return cls

    def holds_out(self, problems: Problems) -> Bool[np.ndarray, "n"]:
        """Return whether each of these Hidden Singles is kept out of training."""
        return self.held_out.contains(problems) if self.held_out else np.zeros(len(problems), bool)

    def _is_held_out(self, wanted: bool, problems: Problems) -> Bool[np.ndarray, "n"]:
        found = np.asarray(self.holds_out(problems))
        if found.shape != (len(problems),) or found.dtype != bool:
            raise InputError(
                f"holds_out of the split {self.kind!r} must return one bool a problem."
            )
        return found == wanted

    @property
    def trained(self) -> Scope:
        if (type(self).holds_out, type(self).held_out) != (Split.holds_out, Split.held_out):
            return Scope(where=partial(self._is_held_out, False))
        if self.kind == "columns":
            return Scope(houses=("row", "box"))
        rest = tuple(value for value in DIGITS if value not in self.values)
        return Scope(rows=rest) if self.kind == "rows" else Scope(digits=rest)

    @property
    def held_out(self) -> Scope | None:
        if type(self).holds_out is not Split.holds_out:
            return Scope(where=partial(self._is_held_out, True))
        if self.kind == "all":
            return None
        if self.kind == "columns":
            return Scope(houses=("column",))
        return Scope(rows=self.values) if self.kind == "rows" else Scope(digits=self.values)

    @property
    def held_out_digits(self) -> tuple[int, ...]:
        return self.values if self.kind == "digits" else ()

    def __str__(self) -> str:
        named = " and ".join(map(str, self.values))
        plural = "s" * (len(self.values) > 1)
        return {
            "all": "nothing",
            "columns": "the column house",
            "rows": f"goal row{plural} {named}",
            "digits": f"digit{plural} {named}",
        }.get(self.kind, self.kind)


SPLITS = Registry("split", dict.fromkeys(_KINDS, Split))
