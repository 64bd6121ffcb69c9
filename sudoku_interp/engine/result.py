"""What every method returns: labelled data that draws itself, saves and loads."""

from dataclasses import dataclass, fields
from importlib import import_module
from inspect import signature
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sudoku_interp.engine.grouping import taking_labels
from sudoku_interp.errors import InputError, printable
from sudoku_interp.plotting.style import figure_html
from sudoku_interp.registry import Registry
from sudoku_interp.storage.files import PathLike, read_arrays, refuse_overwrite, write_arrays
from sudoku_interp.storage.migrations import result_fields

_USERS: Registry[Any] = Registry("result")


class Result:
    """A subclass is a dataclass whose fields are arrays or JSON values. It defines `to_frame`.

    Its name and its fields' names are stored in its files, so your own must be registered.

    Every `to_frame` also takes `by`, with one label for each example in the order in which they
    were given. It then repeats the table for each label, in the column `group`. That needs an axis
    called "n" in every array's annotation, as in `Float[np.ndarray, "patch n"]`.
    """

    #: Arrays that `to_frame` does not read, and that grouping may therefore leave whole.
    _not_in_table: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "to_frame" in vars(cls) and "by" not in signature(cls.to_frame).parameters:
            cls.to_frame = taking_labels(cls.to_frame)  # type: ignore[method-assign]

    @property
    def _kept_examples(self) -> np.ndarray | None:
        """Which of the given examples the arrays hold, if the method may leave some out."""
        return None

    def to_frame(self) -> pd.DataFrame:
        """Return the result as a table."""
        raise NotImplementedError

    def plot(self, *, ax: Axes | None = None) -> Figure:
        """Return a figure of the result, drawn on `ax` if that is given.

        A picture of several panels takes the place that `ax` has in its figure.
        """
        raise NotImplementedError

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one safetensors file, which `load` opens."""
        refuse_overwrite(path, overwrite)
        kind = type(self)
        if "_name" not in vars(kind) and _built_in(kind.__name__) is not kind:
            raise InputError(
                f"{kind.__name__} is not registered, so its file could not be opened again. "
                'Put @sudoku_interp.register("NAME") above the class.'
            )
        values = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        values |= {k: v.detach().cpu().numpy() for k, v in values.items() if isinstance(v, Tensor)}
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        plain = {name: value for name, value in values.items() if name not in arrays}
        header = {"kind": vars(kind).get("_name", kind.__name__), "fields": plain}
        write_arrays(path, "result", header, arrays)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Return the result that a file holds."""
        header, arrays = read_arrays(path, "result")
        try:
            kind = _built_in(header["kind"]) or _USERS.find(header["kind"])
            if not issubclass(kind, cls):
                raise InputError(f"{path} holds a {kind.__name__}, not a {cls.__name__}.")
            result: Self = kind(**result_fields(header["kind"], header["fields"] | arrays))
        except (KeyError, TypeError) as error:
            raise InputError(f"{path} holds a damaged or unknown result ({error!r}).") from None
        return result

    @classmethod
    def _register(cls, name: str) -> type[Self]:
        if _built_in(name):
            raise InputError(f"{name!r} is the name of a built-in result. Choose another.")
        if "__dataclass_fields__" not in vars(cls):
            dataclass(frozen=True, eq=False, repr=False)(cls)
        cls._name = name  # type: ignore[attr-defined]
        return _USERS.add(name, cls)

    def __repr__(self) -> str:
        return printable(f"{type(self).__name__}\n{self.to_frame()}")

    def _repr_html_(self) -> str:
        if type(self).plot is Result.plot:
            return self.to_frame().to_html()
        return figure_html(self.plot(), type(self).__name__)


def _built_in(name: str) -> Any:
    """Each of our results is a public name, and looking it up there imports its module."""
    kind = getattr(import_module("sudoku_interp"), name, None)
    return kind if isinstance(kind, type) and issubclass(kind, Result) else None
