"""A user's Python files that travel with a job: probes, plug-ins, and the modules they import."""

import ast
from pathlib import Path

from sudoku_interp.errors import InputError


def parse(path: Path) -> ast.Module:
    if not path.is_file():
        raise InputError(f"there is no file at {path}.")
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not Python: {error}.") from None


def beside(path: Path) -> dict[str, Path]:
    """Return every Python file in the same folder, by name. Any of them may be imported."""
    return {each.name: each for each in path.parent.glob("*.py") if each.is_file()}


def imported_by(path: Path) -> list[Path]:
    """Return the files beside this one that it imports, directly or through each other."""
    found, near = [path], beside(path)
    for file in found:
        for node in ast.walk(parse(file)):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
            found += {near[key] for name in names if (key := f"{name}.py") in near} - set(found)
    return found[1:]
