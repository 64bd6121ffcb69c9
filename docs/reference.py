"""Write docs/reference.md from the signatures and docstrings of the public interface."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import sudoku_interp as si

PAGE = Path(__file__).with_suffix(".md")
OPENING = """# Reference

This page lists every name that `import sudoku_interp as si` provides, grouped by task.
`make reference` writes it from the docstrings, and `help(si.NAME)` adds the types."""
MOST_NEEDED = {
    "load a model": "HookedSudokuTransformer",
    "write or draw problems": "Grid HiddenSingle hidden_singles make_twins Pairs",
    "name a place in the model": "Site make_sites",
    "read or change it": "activations run Zero",
    "see where heads look": "attention_patterns explore",
    "patch activations": "patch patch_naked_into_hidden",
    "ablate heads under each digit": "digit_rotation",
    "score or diagnose a model": "evaluate localise",
    "train one model or many": "train sweep",
}
SECTIONS = {
    "Load a model": """HookedSudokuTransformer shipped_models shipped_snapshots SudokuConfig
        planted_model allow_unseen_formats memory_budget InputError""",
    "Make problems": """Grid read_grids draw_board HiddenSingle NakedSingle FullHouse Reply
        hidden_singles naked_singles full_houses Problems Scope audit_shortcuts""",
    "Pair problems": "make_twins Twins twin_difference Pairs make_minimal_pairs token_difference",
    "Read or change an activation": """Site make_sites Role activations run Zero Mean Resample
        Replace Add Intervention""",
    "See where heads look": """attention_patterns AttentionResult figure_2 RotatedAttention explore
        Exploration knock_out force_attention split_attention SplitResult match_digits
        MatchResult""",
    "Patch and ablate": """patch patch_naked_into_hidden patch_layouts patch_twins PatchResult
        digit_rotation RotationResult cross_contexts ContextResult""",
    "Decode the stream": """logit_lens logit_attribution LensResult linear_probe ProbeResult
        train_features Features top_examples ExampleResult""",
    "Find a circuit": """trace_edges run_edges EdgeResult trace_circuit CircuitResult patch_paths
        attribute_paths PathResult""",
    "Test a causal model": """CausalModel interchange InterchangeResult make_counterfactuals
        Counterfactuals find_subspace SubspaceResult""",
    "Score, diagnose and compare models": """evaluate Evaluation localise Diagnosis
        weigh_hypotheses HypothesisResult map_models ModelsResult compare_models
        ComparisonResult""",
    "Train or edit a model": """train CONDITIONS Condition RECIPES Recipe sweep SweepResult
        fine_tune repair""",
    "Add parts of your own": "register Positions Split Task task_problems Result verify",
}
#: The bases that are not public, and whose members a user needs all the same.
SHOWN_BASES = ("RecordedNetwork", "Problem")
#: The classes whose fields a user sets or reads. Those of the others may change.
SHOWN_FIELDS = ("Condition", "Recipe", "PatchResult", "CircuitResult", "SweepResult")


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


def fields(kind: type) -> Iterator[str]:
    """Yield a line for each field that has a `#:` comment above it."""
    for comment, name in re.findall(r"((?:    #: .*\n)+)    ([a-z]\w*):", inspect.getsource(kind)):
        yield f"- `.{name}`: {' '.join(comment.replace('#:', '').split())}"


def members(kind: type) -> Iterator[str]:
    """Yield a list item for each public method or property that a class documents."""
    for name, member in vars(kind).items():
        is_property = isinstance(member, property | cached_property)
        member = getattr(member, "__func__", member)
        if not name.startswith("_") and (is_property or callable(member)) and member.__doc__:
            text = textwrap.indent(inspect.cleandoc(member.__doc__), "  ").lstrip()
            yield f"- `.{name if is_property else call(name, member)}`: {text}"


def entry(name: str) -> str:
    value = getattr(si, name)
    if not callable(value):
        return f"### `{name}`\n\nA mapping with these keys: {', '.join(f'`{k}`' for k in value)}."
    is_class = inspect.isclass(value)
    is_made_by_us = is_class and issubclass(value, si.Result | si.Diagnosis | Exception)
    signature = [] if is_made_by_us else [f"`{call(name, value)}`"]
    parts = [f"### `{name}`", *signature, inspect.cleandoc(value.__doc__)]
    if is_class:
        kinds = [value, *(base for base in value.__mro__ if base.__name__ in SHOWN_BASES)]
        items = [*fields(value)] if name in SHOWN_FIELDS else []
        if items := items + [item for kind in kinds for item in members(kind)]:
            parts += ["Its members include:", "\n".join(items)]
    return "\n\n".join(parts)


def most_needed() -> str:
    rows = ["| to | use |", "|---|---|"]
    for task, names in MOST_NEEDED.items():
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names.split())
        rows.append(f"| {task} | {links} |")
    return "\n".join(rows)


def page() -> str:
    parts = [OPENING, "## The names that most work needs", most_needed()]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *map(entry, names.split())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
