"""Which components a failure is traced to, and what they do wrong."""

from collections.abc import Iterator

from sudoku_interp.diagnosis.components import BEATS_RANDOM, LOCALISED, MOST_COMPONENTS, evidence_of
from sudoku_interp.diagnosis.mechanism import favourite
from sudoku_interp.diagnosis.records import (
    CaseRecord,
    HeadShift,
    Mechanism,
    Recovery,
    Report,
    Symptom,
    WrongToken,
)
from sudoku_interp.engine.statistics import Estimate
from sudoku_interp.report.sentences import Sentence
from sudoku_interp.report.wording import (
    HYPOTHESES,
    NOTABLE_ATTENTION,
    and_list,
    bounds,
    describe_component,
    describe_role,
    logits,
    name_unit,
    percent,
    rate,
)


def units_of(case: CaseRecord) -> list[str]:
    """Return the heads and MLPs on which a case's verdict rests."""
    evidence = evidence_of(case)
    return list(dict.fromkeys(map(name_unit, evidence["components"]))) if evidence else []


def _agree(one: CaseRecord, other: CaseRecord) -> bool:
    """Return whether two cases have one verdict, and the same head or MLP comes first in both."""
    return one.get("verdict") == other.get("verdict") and units_of(one)[:1] == units_of(other)[:1]


def _name_head(head: HeadShift | Symptom) -> str:
    return f"L{head['layer']}H{head['head']}"


def verdict(report: Report, case: CaseRecord) -> Iterator[Sentence]:
    """Name the cause of the worst case, or say how another case compares with that."""
    worst = report["cases"][0]
    units = units_of(case)
    is_localised = case.get("verdict") == "localised"
    if case is not worst:
        yield Sentence(_comparison(case, worst), 4)
    elif not units:
        yield Sentence("Patching could not trace that to any component.", 0)
    elif token := case.get("wrong_token"):
        parts = [describe_component(token["components"][0])] if len(units) == 1 else units
        way = "comes through" if is_localised else "comes partly through"
        yield Sentence(f"The wrong token {way} {and_list(parts)}.", 0)
        if not is_localised:
            yield Sentence("The cause is distributed.", 0)
    else:
        mechanism = report.get("mechanism")
        yield Sentence(_cause(units, is_localised), 0)
        if how := _how(case, mechanism, is_alone=is_localised and len(units) == 1):
            yield Sentence(how, 1)
        if mechanism and mechanism["symptom"]:
            name = _name_head(mechanism["symptom"])
            yield Sentence(f"{name} then misses the blocking digit, which is only a symptom.", 3)


def _comparison(case: CaseRecord, worst: CaseRecord) -> str:
    name = case["name"].capitalize()
    units = units_of(case)
    if case.get("verdict") != "localised":
        return f"{name}'s cause is distributed." if units else f"{name}'s cause was not found."
    if _agree(case, worst):
        return f"{name} has the same cause."
    return f"{name} is traced to {and_list(units)}."


def _cause(units: list[str], is_localised: bool) -> str:
    if not is_localised:
        return "The cause is distributed."
    if len(units) > 1:
        return f"The cause is in {and_list(units)}."
    return f"The cause is {units[0] if units[0].endswith('MLP') else f'head {units[0]}'}."


def _how(case: CaseRecord, mechanism: Mechanism | None, is_alone: bool) -> str | None:
    """Say where the head looks, if it misses the digit, and otherwise which hypothesis holds."""
    verdicts = {row["hypothesis"]: row["verdict"] for row in case.get("hypotheses") or []}
    if mechanism and mechanism["prompts"] and verdicts.get("addressing") != "refuted":
        naked, hidden = mechanism["prompts"]
        head = "it" if is_alone else mechanism["head"]
        subject = f"From {describe_role(mechanism['role'])}, {head}"
        place = favourite(hidden)
        # A prompt ends with its digit.
        digit = len(naked["words"]) - 1
        if naked["attention"][-1] >= max(NOTABLE_ATTENTION, 2 * hidden["attention"][-1]):
            target = hidden["words"][place] if isinstance(place, int) else place
            if place == digit == favourite(naked):
                return (
                    f"{subject} looks most at word {digit}: the digit in Naked Singles (the "
                    f"subtask), but {target} in Hidden Singles."
                )
            if place != len(hidden["words"]) - 1:
                target = f"word {place}, {target}," if isinstance(place, int) else target
                return (
                    f"{subject} reads the digit in a Naked Single (the subtask), but looks most "
                    f"at {target} in a Hidden Single."
                )
    supported = [HYPOTHESES[name] for name, found in verdicts.items() if found == "supported"]
    return f"{supported[0][0].upper()}{supported[0][1:]}." if supported else None


def _confirmation(
    report: Report, case: CaseRecord, found: Recovery | WrongToken, effect: str
) -> Iterator[Sentence]:
    """Say what the search chose, and what patching that does on fresh puzzles."""
    parts = and_list([describe_component(part) for part in found["components"]])
    units = and_list(list(dict.fromkeys(map(name_unit, found["components"]))))
    is_main_evidence = case is report["cases"][0] and found is evidence_of(case)
    yield Sentence(f"The search chose {parts}.")
    yield Sentence(f"Patching {units} {effect}.", 0 if is_main_evidence else None)
    if random := found.get("random_sets"):
        yield Sentence(
            f"That was measured on {found['n']} fresh pairs, and beats {rate(random['beaten'], 0)} "
            f"of {len(random['recoveries'])} random sets of components from the same layers."
        )
    if found is evidence_of(case) and case["verdict"] == "distributed":
        yield Sentence(
            f"It misses the rule for a localised failure: {LOCALISED:.0%} from at most "
            f"{MOST_COMPONENTS} components, beating {BEATS_RANDOM:.0%} of random sets."
        )


def _share_of(share: Estimate, whole: str) -> str:
    return f"{rate(share['value'], 0)} (95% interval: {bounds(share)}) of {whole}"


def wrong_token(report: Report, case: CaseRecord) -> Iterator[Sentence]:
    """Say how much of a wrong token the chosen components carry into a trained problem."""
    found = case.get("wrong_token")
    if not found:
        return
    written = and_list(sorted(found["written"]), "or")
    yield Sentence(f"At {describe_role(found['role'])}, the model wrongly writes {written}.")
    if not found["recovery"]:
        yield Sentence("Those problems differ too little from trained ones to take shares.")
        return
    changed = and_list([describe_role(role) for role in found["changed"]]) or "its prompt"
    share = _share_of(found["recovery"], "the error")
    effect = f"into a trained problem, which differs in {changed}, reproduces {share}"
    yield Sentence(f"The error is {logits(found['gap'])} logits.")
    yield from _confirmation(report, case, found, effect)
    reproduced = rate(found["reproduced"], 0)
    yield Sentence(f"Once patched, {reproduced} of the trained problems write the wrong token.")


def patching(report: Report, case: CaseRecord) -> Iterator[Sentence]:
    """Say how much of the gap closes when the chosen components come from a Naked Single."""
    found = case.get("repair")
    if not found:
        return
    gap = f"The gap in the twin difference is {logits(found['gap'])} logits"
    if not found["recovery"]:
        yield Sentence(f"{gap}, which is too little to take shares of.")
        return
    owner = f"{case['name']}'s" if case["digit"] else "the"
    share = _share_of(found["recovery"], f"{owner} {found['gap']['value']:.0f}-logit gap")
    yield Sentence(f"{gap}.")
    yield from _confirmation(report, case, found, f"from a Naked Single closes {share}")
    if on_all_lines := found["recovery_on_all_lines"]:
        yield Sentence(f"Over all five lines, the patch closes {percent(on_all_lines)}.")
    if unrelated := found.get("with_strangers"):
        yield Sentence(
            "With Naked Singles on unrelated grids, which cannot carry the answer, it takes the "
            "share of replies with every number and answer right from "
            f"{rate(unrelated['before']['value'], 0)} to {percent(unrelated['after'])}."
        )
    if found is not evidence_of(case):
        yield Sentence("But that gap is in the yes or no, and most mistakes lie elsewhere.")


def loses_attention(head: HeadShift) -> bool:
    return head["loss"]["clear"] and head["loss"]["change"]["value"] < 0


def _loss(head: HeadShift) -> Sentence:
    loss = head["loss"]
    points = f"{-100 * loss['change']['high']:.0f} to {-100 * loss['change']['low']:.0f} points"
    return Sentence(
        f"From the read-out, {_name_head(head)}'s mean attention to the blocker falls from "
        f"{rate(loss['within'], 0)} within distribution to {rate(loss['held_out'], 0)} "
        f"(by {points})."
    )


def attention(report: Report, case: CaseRecord) -> Iterator[Sentence]:
    """Say which head loses the blocker on held-out problems, and if the patch brings it back."""
    shift = case.get("attention")
    if not shift or report["puzzles"].get("unmatched"):
        return
    finder = shift["blocker"]
    mechanism = report.get("mechanism") if case is report["cases"][0] else None
    if not case["digit"]:
        yield Sentence(
            f"Attention was compared on {shift['n']} held-out twins, and as many trained ones with "
            "the same line, as many copies of the digit, and the blocker in the same houses."
        )
    if loses_attention(finder):
        yield _loss(finder)
        if finder["gain"]["clear"] and finder["gain"]["change"]["value"] > 0:
            yield Sentence(f"It goes most to {describe_role(finder['gain']['to'])} instead.")
    else:
        yield Sentence("From the read-out, no head's attention to the blocker clearly falls.")
    if mechanism and mechanism["symptom"]:
        patched = rate(mechanism["symptom"]["patched"], 0)
        yield Sentence(f"With {and_list(units_of(case))} patched, the blocker gets {patched}.")


def hypotheses(report: Report, case: CaseRecord) -> Iterator[Sentence]:
    """Say which explanations the evidence supports, leaves open and refutes."""
    rows = case.get("hypotheses")
    if not rows:
        return
    shares: dict[str, list[str]] = {"supported": [], "unclear": [], "refuted": []}
    for row in rows:
        if row["share"]:
            shares[row["verdict"]].append(f"{row['hypothesis']} at {percent(row['share'])}")
    if not any(shares.values()):
        yield Sentence("The gap is too small to test an explanation on.")
        return
    supported = and_list(shares["supported"]) or "no one explanation"
    yield Sentence(f"The evidence supports {supported}.")
    if shares["unclear"]:
        yield Sentence(f"It leaves open {and_list(shares['unclear'])}.")
    if refuted := [row["hypothesis"] for row in rows if row["verdict"] == "refuted"]:
        yield Sentence(f"Under half is explained by {and_list(refuted)}.")
