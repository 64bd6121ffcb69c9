"""Write docs/reference.md from the signatures and docstrings of the public interface."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import sudoku_interp as si

PAGE = Path(__file__).with_suffix(".md")
OPENING = """# Reference

This page lists every name that `import sudoku_interp as si` provides. `make reference` writes it
from the docstrings, and `help(si.NAME)` adds the types."""
SECTIONS = {
    "sudoku": "Grids",
    "tasks": "Problems and pairs",
    "model": "Models",
    "storage": "Shipped models",
    "engine": "Sites and interventions",
    "methods": "Methods and their results",
    "circuits": "Circuits and subspaces",
    "extras": "Further tools",
    "diagnosis": "Hypotheses",
    "report": "The report and the explorer",
    "training": "Training",
    "sweeps": "Sweeps",
}
CONSTANTS = {"CONDITIONS": "tasks", "RECIPES": "training"}


def call(name: str, function: Any) -> str:
    """Return a signature without its types, and with only the defaults that are plain values."""
    parts = []
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(each.kind.name, "")
        is_plain = isinstance(each.default, str | float | int | tuple | None)
        default = "" if each.default is each.empty else f"={each.default!r}" if is_plain else "=..."
        parts += [stars + each.name + default] * (each.name not in ("self", "cls"))
    return f"{name}({', '.join(parts)})"


def members(kind: type) -> Iterator[str]:
    """Yield a line for each public method or property that a class defines and documents."""
    for name, member in vars(kind).items():
        is_property = isinstance(member, property | cached_property)
        member = getattr(member, "__func__", member)
        if not name.startswith("_") and (is_property or callable(member)) and member.__doc__:
            summary = " ".join(inspect.cleandoc(member.__doc__).split("\n\n")[0].split())
            yield f"- `.{name if is_property else call(name, member)}`: {summary}"


def entry(name: str, value: Any) -> str:
    if not callable(value):
        return f"### `{name}`\n\nA mapping with these keys: {', '.join(f'`{k}`' for k in value)}."
    is_class = inspect.isclass(value)
    is_made_by_us = is_class and issubclass(value, si.Result | si.Diagnosis | Exception)
    heading = f"### `{name if is_made_by_us else call(name, value)}`"
    parts = [
        heading,
        inspect.cleandoc(value.__doc__),
        "\n".join(members(value) if is_class else ()),
    ]
    return "\n\n".join(filter(None, parts))


def page() -> str:
    sections = defaultdict(list)
    for name in sorted(si.__all__, key=str.lower):
        value = getattr(si, name)
        package = CONSTANTS.get(name) or value.__module__.split(".")[1]
        sections[SECTIONS.get(package, "Other names")].append(entry(name, value))
    titles = [title for title in (*SECTIONS.values(), "Other names") if title in sections]
    return "\n\n".join([OPENING, *(x for t in titles for x in (f"## {t}", *sections[t]))]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
