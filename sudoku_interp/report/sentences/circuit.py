"""The circuit that answers a line, and where the blamed components stand in it."""

from collections.abc import Iterator
from dataclasses import dataclass

from sudoku_interp.diagnosis.components import evidence_of
from sudoku_interp.diagnosis.records import CircuitStep, Component, Report
from sudoku_interp.report.sentences import Sentence
from sudoku_interp.report.sentences.cause import units_of
from sudoku_interp.report.wording import (
    and_list,
    describe_component,
    describe_role,
    describe_site,
    percent,
    rate,
)


@dataclass(frozen=True)
class Part:
    """A component of the circuit, or a blamed one that lies outside it and so has no job there."""

    name: str
    layer: int
    job: str | None
    is_blamed: bool
    #: The role that a head looks at, and its attention there within distribution and held out.
    attention: tuple[str, float, float] | None = None
    falls: bool = False


def _is_step(component: Component, step: CircuitStep) -> bool:
    """A head's key or value acts wherever that head attends from."""
    unit, _, role = step["name"].rpartition(" at ")
    own = "{} MLP" if component["head"] is None else f"{{}}H{component['head']}"
    return unit == own.format(f"L{component['layer']}") and (
        component["kind"] in ("k", "v") or component["role"].rpartition(".")[2] == role
    )


def parts_of(report: Report) -> list[Part]:
    """Return what the picture of the circuit draws, which is all that its sentences may use."""
    if not (found := report["circuit"]):
        return []
    evidence = evidence_of(report["cases"][0])
    blamed = evidence["components"] if evidence else []
    parts = []
    for step in found["steps"]:
        attention = None
        if step["reads"] and not report["puzzles"].get("unmatched"):
            attention = describe_role(step["reads"]), step["within"], step["held_out"]
        layer = int(step["name"].removeprefix("L").replace("H", " ").split()[0])
        is_blamed = any(_is_step(component, step) for component in blamed)
        falls = bool(attention and step.get("breaks"))
        parts.append(
            Part(describe_site(step["name"]), layer, step["job"], is_blamed, attention, falls)
        )
    return parts + [
        Part(describe_component(component), component["layer"], job=None, is_blamed=True)
        for component in blamed
        if not any(_is_step(component, step) for step in found["steps"])
    ]


def circuit(report: Report) -> Iterator[Sentence]:
    """Say how faithful the circuit is, whether it holds the blamed components, and what falls."""
    if not (found := report["circuit"]):
        return
    parts = parts_of(report)
    kept = percent(found["faithfulness"]) if found["faithfulness"] else "an unclear share"
    yield Sentence(
        f"Within distribution, {len(found['steps'])} components keep {kept} of the twin difference."
    )
    if finders := [part.name for part in parts if part.job == "finds the blocker"]:
        yield Sentence(f"The blocker is found by {and_list(finders)}.")
    if token := report["cases"][0].get("wrong_token"):
        where = describe_role(token["role"])
        yield Sentence(f"This circuit gives a line's yes or no, and the mistake is at {where}.")
    if units := units_of(report["cases"][0]):
        yield Sentence(f"Patching blames {and_list(units)}.")
    if inside := [part.name for part in parts if part.is_blamed and part.job]:
        yield Sentence(f"The circuit holds {and_list(inside)}.")
    if outside := [part.name for part in parts if not part.job]:
        yield Sentence(f"The circuit does without {and_list(outside)}.")
    yield from _falls(found["case"], parts)


def _falls(case: str, parts: list[Part]) -> Iterator[Sentence]:
    measured = [(part, *part.attention) for part in parts if part.attention]
    falls = [
        f"{part.name} (to {role}, from {rate(within, 0)} to {rate(held_out, 0)})"
        for part, role, within, held_out in measured
        if part.falls
    ]
    if len(falls) > 3:
        falls[2:] = [f"{len(falls) - 2} more heads"]
    if falls:
        yield Sentence(f"On {case}, attention falls in {and_list(falls)}.")
    elif measured:
        yield Sentence(f"On {case}, attention falls clearly in none of its heads at a word.")
