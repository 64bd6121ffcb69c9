"""Which Hidden Singles a model trains on, and which are held out."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Bool

from sudoku_interp.errors import InputError, check_choice, check_int
from sudoku_interp.sudoku.geometry import DIGITS, HOUSES, ROW_OF, SIZE, House
from sudoku_interp.tasks.batch import Problems


@dataclass(frozen=True)
class Scope:
    """The candidate digits, goal rows and houses that Hidden Singles may have."""

    digits: tuple[int, ...] = DIGITS
    rows: tuple[int, ...] = DIGITS
    houses: tuple[House, ...] = HOUSES

    def __post_init__(self) -> None:
        for name in ("digits", "rows", "houses"):
            values = tuple(dict.fromkeys(getattr(self, name)))
            if not values:
                raise InputError(f"a scope needs at least one of its {name}.")
            object.__setattr__(self, name, values)
        for digit in self.digits:
            check_int("digit", digit, 1, SIZE)
        for row in self.rows:
            check_int("row", row, 1, SIZE)
        for house in self.houses:
            check_choice("house", house, HOUSES)

    def contains(self, problems: Problems) -> Bool[np.ndarray, "n"]:
        return (
            np.isin(problems.digits, self.digits)
            & np.isin(ROW_OF[problems.goals] + 1, self.rows)
            & np.isin(problems.houses, [HOUSES.index(house) for house in self.houses])
        )


@dataclass(frozen=True)
class Split:
    """What is held out: nothing, the goal rows or candidate digits in `values`, or columns."""

    kind: Literal["all", "rows", "columns", "digits"] = "all"
    values: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_choice("split", self.kind, ("all", "rows", "columns", "digits"))
        values = {check_int(f"each of the held-out {self.kind}", v, 1, SIZE) for v in self.values}
        object.__setattr__(self, "values", tuple(sorted(values)))
        if self.kind in ("rows", "digits"):
            check_int(f"the number of held-out {self.kind}", len(values), 1, SIZE - 2)
        elif values:
            raise InputError(f"the {self.kind!r} split holds out no rows or digits to choose.")

    @property
    def trained(self) -> Scope:
        if self.kind == "columns":
            return Scope(houses=("row", "box"))
        rest = tuple(value for value in DIGITS if value not in self.values)
        return Scope(rows=rest) if self.kind == "rows" else Scope(digits=rest)

    @property
    def held_out(self) -> Scope | None:
        if self.kind == "all":
            return None
        if self.kind == "columns":
            return Scope(houses=("column",))
        return Scope(rows=self.values) if self.kind == "rows" else Scope(digits=self.values)

    @property
    def held_out_digits(self) -> tuple[int, ...]:
        return self.values if self.kind == "digits" else ()

    def __str__(self) -> str:
        listed = " and ".join(map(str, self.values))
        plural = "s" * (len(self.values) > 1)
        return {
            "all": "nothing",
            "columns": "the column house",
            "rows": f"goal row{plural} {listed}",
            "digits": f"digit{plural} {listed}",
        }[self.kind]
