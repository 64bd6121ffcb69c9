"""The circuit that answers a line, and where the blamed components stand in it."""

from collections.abc import Iterator
from dataclasses import dataclass

from sudoku_interp.diagnosis.components import acting_role, evidence_of
from sudoku_interp.diagnosis.records import Report
from sudoku_interp.engine.sites import Site
from sudoku_interp.report.sentences import Sentence
from sudoku_interp.report.sentences.cause import units_of
from sudoku_interp.report.wording import (
    and_list,
    describe_role,
    describe_site,
    percent,
    rate,
)
from sudoku_interp.tasks.formats import HIDDEN_SINGLE


@dataclass(frozen=True)
class Part:
    """A component of the circuit, or a blamed one that lies outside it and so has no job there."""

    name: str
    layer: int
    job: str | None
    #: Whether patching blames it, or the same head at another word. Otherwise this is empty.
    blame: str
    #: The role that a head looks at, and its attention there within distribution and held out.
    attention: tuple[str, float, float] | None = None
    falls: bool = False


def _blamed(report: Report) -> list[Site]:
    """Return where the worst case's components act."""
    case = report["cases"][0]
    evidence, token = evidence_of(case), case.get("wrong_token")
    roles = HIDDEN_SINGLE.roles
    reader = roles[roles.index(token["role"]) - 1] if token else "readout"
    sites = [
        Site(
            "mlp_out" if part["head"] is None else "z",
            part["layer"],
            acting_role(part["kind"], part["role"], reader),
            part["head"],
        )
        for part in (evidence["components"] if evidence else [])
    ]
    return list(dict.fromkeys(sites))


def _step_name(site: Site) -> str:
    """The circuit is about any one line, so its roles name none."""
    return f"{site.unit} at {site.role.rpartition('.')[2]}"


def parts_of(report: Report) -> list[Part]:
    """Return what the picture of the circuit draws, which is all that its sentences may use."""
    if not (found := report["circuit"]):
        return []
    blamed = _blamed(report)
    heads = [site.unit for site in blamed if site.head is not None]
    parts = []
    for step in found["steps"]:
        attention = None
        if step["reads"] and not report["puzzles"].get("unmatched"):
            attention = describe_role(step["reads"]), step["within"], step["held_out"]
        layer = int(step["name"].removeprefix("L").replace("H", " ").split()[0])
        blame = "blamed at another word" if step["name"].split()[0] in heads else ""
        blame = "blamed" if step["name"] in map(_step_name, blamed) else blame
        falls = bool(attention and step.get("breaks"))
        parts.append(Part(describe_site(step["name"]), layer, step["job"], blame, attention, falls))
    return parts + [
        Part(describe_site(str(site)), site.layer, job=None, blame="blamed")
        for site in blamed
        if _step_name(site) not in (step["name"] for step in found["steps"])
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
    if inside := [part.name for part in parts if part.blame and part.job]:
        yield Sentence(f"The circuit holds {and_list(inside)}.")
    if outside := [part.name for part in parts if not part.job]:
        yield Sentence(f"The circuit does without {and_list(outside)}.")
    yield from _falls(found["case"], parts)


def _falls(case: str, parts: list[Part]) -> Iterator[Sentence]:
    measured = [(part, *part.attention) for part in parts if part.attention]
    falls = [
        f"{part.name} (to {role}, from {rate(within, 0)} to {rate(held_out, 0)})"
        for part, role, within, held_out in sorted(measured, key=lambda each: each[3] - each[2])
        if part.falls
    ]
    if falls:
        count = f"{len(falls)} heads, and most in " if len(falls) > 2 else ""
        yield Sentence(f"On {case}, attention falls in {count}{and_list(falls[:2])}.")
    elif measured:
        yield Sentence(f"On {case}, attention falls clearly in none of its heads at a word.")
