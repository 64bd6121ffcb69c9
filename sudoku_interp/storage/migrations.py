"""Bring the header of a file from an earlier release up to today's meaning."""

from typing import Any

#: For each format: its last version in which a condition could not leave a setting to its recipe,
#: and the key under which it keeps the two. A run keeps them at the top.
_FIXED_READINGS = {
    "checkpoint": (3, "provenance"),
    "run": (4, None),
    "run-state": (2, "settings"),
    "sweep-job": (3, "settings"),
}


def migrate(kind: str, version: int, header: dict[str, Any]) -> None:
    """Change `header` in place. A field that is merely absent takes its default elsewhere."""
    last, key = _FIXED_READINGS.get(kind, (0, None))
    run = header.get(key) if key else header
    if version <= last and run and "condition" in run:
        _leave_readings_to_recipe(run["condition"], run["recipe"])


def _leave_readings_to_recipe(condition: dict[str, Any], recipe: dict[str, Any]) -> None:
    # The condition's scale multiplied the recipe's, and no recipe supplied the question word.
    scale = condition.get("alibi_scale", 1)
    condition["alibi_scale"] = None if scale == 1 else scale * recipe.get("alibi_scale", 1)
    condition["question_supplied"] = condition.get("question_supplied") or None
