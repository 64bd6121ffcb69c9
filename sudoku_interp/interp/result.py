"""What every probe returns: labelled data that draws itself, saves and loads."""

from __future__ import annotations

from dataclasses import dataclass, fields
from importlib import import_module
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from sudoku_interp.errors import InputError
from sudoku_interp.storage.files import PathLike, read_arrays, refuse_overwrite, write_arrays

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A subclass's fields are arrays or JSON values. Their names are part of the file format."""

    def to_frame(self) -> pd.DataFrame:
        raise NotImplementedError

    def plot(self) -> Figure:
        raise NotImplementedError

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one safetensors file, which `load` opens."""
        refuse_overwrite(path, overwrite)
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        plain = {name: value for name, value in values.items() if name not in arrays}
        write_arrays(path, "result", {"kind": type(self).__name__, "fields": plain}, arrays)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        header, arrays = read_arrays(path, "result")
        try:
            # Every kind is a public name, and looking it up there imports its module.
            kind = getattr(import_module("sudoku_interp"), header["kind"])
            if not issubclass(kind, cls):
                raise InputError(f"{path} holds a {kind.__name__}, not a {cls.__name__}.")
            result: Self = kind(**header["fields"], **arrays)
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"{path} holds a damaged or unknown result ({error!r}).") from None
        return result

    def __repr__(self) -> str:
        return f"{type(self).__name__}\n{self.to_frame()}"

    def _repr_html_(self) -> str:
        from sudoku_interp.views.style import figure_html

        return figure_html(self.plot(), type(self).__name__)
