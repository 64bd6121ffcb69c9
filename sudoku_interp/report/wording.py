"""The words for roles, components and numbers that every part of a report shares."""

from sudoku_interp.diagnosis.records import Component
from sudoku_interp.engine.statistics import Estimate

#: A head is said to look at a token from this share of its attention.
NOTABLE_ATTENTION = 0.2
ROLES = {
    "sos": "the start token",
    "task": "the task's name",
    "goal_word": "the word goal_cell",
    "goal_row_word": 'the goal\'s word "row"',
    "goal_row": "the goal's row number",
    "goal_column_word": 'the goal\'s word "column"',
    "goal_column": "the goal's column number",
    "house_word": "the word house_type",
    "house": "the house's name",
    "digit_word": 'the word "digit"',
    "candidate": "the prompt's digit",
    "question": "the question word",
    "row_word": "the line's first word",
    "row": "the line's row number",
    "column_word": 'the line\'s word "column"',
    "readout": "the read-out",
    "answer": "the line's yes or no",
    "solution_word": "the word solution",
    "solution": "the final answer",
    "eos": "the end token",
    "other_lines": "earlier lines",
    "earlier_lines": "earlier lines",
    "cells": "the grid",
    "blocker": "the blocker",
    "queried_cell": "the queried cell",
    "goal_cell": "the goal cell",
    "other_copies": "other copies of the digit",
    "other_peers": "the queried cell's other peers",
    "other_cells": "unrelated cells",
}
PARTS = {"z": "output", "q": "query", "k": "key", "v": "value", "pattern": "attention pattern"}
#: Where the digit is held on each of its routes from the prompt to the read-out.
ROUTES = {
    "candidate": "the digit's own token",
    "question": "a copy at the question word",
    "lines": "a copy in each line",
}
#: What each hypothesis says.
HYPOTHESES = {
    "addressing": "the heads that could read the digit look at it too little in a Hidden Single",
    "transport": "the heads look at the digit, but what they read there is wrong",
    "matching": "Hidden Singles find the blocker with other heads than Naked Singles do",
    "context": "the task's words select a route that knows only the trained digits",
}


def rate(share: float, places: int = 1) -> str:
    """Return a percentage that reads 100 only if it is."""
    value = round(100 * share, places) + 0
    return f"{min(value, 100 - 10**-places) if share < 1 - 1e-9 else value:.{places}f}%"


def bounds(estimate: Estimate, places: int = 0) -> str:
    """Return an interval in percent, such as "79 to 87"."""
    high = round(100 * estimate["high"], places) + 0
    return f"{rate(estimate['low'], places)[:-1]} to {high:.{places}f}"


def percent(estimate: Estimate, places: int = 0) -> str:
    """Return an estimate such as "83% (79 to 87)"."""
    return f"{rate(estimate['value'], places)} ({bounds(estimate, places)})"


def tenths(value: float) -> str:
    """Return a number to one place, with no sign if that reads zero."""
    return f"{round(value, 1) + 0:.1f}"


def logits(estimate: Estimate) -> str:
    """Return an estimate such as "9.8 (9.1 to 10.4)"."""
    return "{} ({} to {})".format(
        *map(tenths, (estimate["value"], estimate["low"], estimate["high"]))
    )


def and_list(items: list[str], word: str = "and") -> str:
    return f" {word} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def describe_role(role: str) -> str:
    """Return words such as "the prompt's digit", or "line 2's row number"."""
    line, _, part = role.rpartition(".")
    if line:
        words = "column number" if part == "readout" else ROLES[part].removeprefix("the line's ")
        return f"line {line.removeprefix('line')}'s {words}"
    return ROLES.get(role, f"the {role} token")


def describe_site(name: str) -> str:
    """Return a site's name, such as "L2H0 at readout", with its role in words."""
    unit, _, role = name.rpartition(" at ")
    return f"{unit} at {describe_role(role)}"


def name_unit(part: Component) -> str:
    """Return "L1H3", or "layer 1's MLP"."""
    if part["head"] is None:
        return f"layer {part['layer']}'s MLP"
    return f"L{part['layer']}H{part['head']}"


def describe_component(part: Component) -> str:
    """Return words such as "L1H3's key at the prompt's digit"."""
    kind = "" if part["head"] is None else f"'s {PARTS[part['kind']]}"
    return f"{name_unit(part)}{kind} at {describe_role(part['role'])}"
