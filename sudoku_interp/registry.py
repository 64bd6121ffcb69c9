"""Names for a user's own classes and settings, and the plug-in files that define them.

Stored files hold these names and never code, and opening a file never imports anything.
"""

import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sudoku_interp.errors import InputError, unknown

T = TypeVar("T")


class MissingPluginError(InputError):
    """A name is not registered, perhaps because its plug-in has not been loaded."""


class Registry(dict[str, T]):
    """A dict whose first entries are built in, and cannot be replaced by registering."""

    def __init__(self, what: str, built_in: dict[str, T] | None = None) -> None:
        super().__init__(built_in or {})
        self.what, self.built_in = what, set(self)

    def add(self, name: str, item: T) -> T:
        if name in self.built_in:
            raise InputError(f"{name!r} is the name of a built-in {self.what}. Choose another.")
        self[name] = item
        return item

    def find(self, name: object) -> T:
        if not isinstance(name, str) or name not in self:
            raise MissingPluginError(
                f"{unknown(self.what, name, self)} If a plug-in registers {name!r}, import it "
                "first, or pass --plugin FILE."
            )
        return self[name]


def register(name: str) -> Callable[[T], T]:
    """Return a decorator that gives a name to a subclass of Positions, Split, Task or Result.

    Called on a Condition or a Recipe, as in `register("wide")(recipe)`, it returns a copy with
    that name. Registering a name again replaces it, so a notebook's cell can be run twice.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f'write register("NAME"), with letters, digits, - and _; got {name!r}.')

    def decorate(thing: Any) -> Any:
        method: Any = getattr(thing, "_register", None)
        if getattr(method, "__self__", None) is not thing:
            raise InputError(
                "register takes a subclass of Positions, Split, Task or Result, or an instance of "
                f"Condition or Recipe; got {thing!r}."
            )
        return method(name)

    return decorate


def load_plugin(file: str | os.PathLike[str]) -> None:
    """Run a Python file that the user has named. It may import the modules beside it."""
    path = Path(file).expanduser().resolve()
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"there is no Python file at {path}.")
    name = f"sudoku_interp_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
