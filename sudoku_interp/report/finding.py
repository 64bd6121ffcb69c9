"""A report's numbers as plain sentences."""

from typing import Literal

from sudoku_interp.diagnosis import cases, components
from sudoku_interp.diagnosis.records import (
    AttentionShift,
    CaseRecord,
    CircuitRecord,
    EditRecord,
    HeadShift,
    Hypothesis,
    Recovery,
    Report,
    WrongToken,
)
from sudoku_interp.engine.statistics import accuracy_interval
from sudoku_interp.model.scoring import Scores
from sudoku_interp.report.wording import (
    and_list,
    describe_component,
    describe_role,
    percent,
    rate,
)
from sudoku_interp.tasks.conditions import HELD_OUT, USUAL_HELD_OUT, USUAL_WITHIN, WITHIN


def write_finding(report: Report) -> list[str]:
    """Accuracy; attention, patching and cause for each case that falls; the circuit; the edit."""
    paragraphs = [_accuracy(report) + _mistakes(report["cases"])]
    for case in report["cases"] if report["verdict"] != "not learned" else []:
        if case["falls"] and (shift := case.get("attention")):
            paragraphs.append(f"Attention, {case['name']}: {_attention(shift)}")
        if case["falls"] and (recovery := case.get("repair")):
            paragraphs.append(f"Patching, {case['name']}: {_repair(recovery, case)}")
        if token := case.get("wrong_token"):
            paragraphs.append(f"Wrong token, {case['name']}: {_wrong_token(token)}")
        if rows := case.get("hypotheses"):
            paragraphs.append(f"Cause, {case['name']}: {_cause(rows)}")
    if circuit := report["circuit"]:
        paragraphs.append(f"Circuit: {_circuit(circuit)}")
    if edit := report["edit"]:
        paragraphs.append(f"Edit: {_edit(edit, report['accuracy'])}")
    reasons: dict[str, list[str]] = {}
    for entry in report["skipped"]:
        reasons.setdefault(entry["reason"], []).append(entry["probe"])
    return paragraphs + [
        f"Skipped {and_list(probes)}: {reason}." for reason, probes in reasons.items()
    ]


def _held_out(entries: list[CaseRecord], measure: Literal["final_answer", "whole_sequence"]) -> str:
    rates = [f"{percent(score, 1)} on {c['name']}" for c in entries if (score := c[measure])]
    return f". Held out, it gets {and_list(rates)}." if rates else "."


def _accuracy(report: Report) -> str:
    scores, verdict = report["accuracy"], report["verdict"]
    if USUAL_WITHIN not in scores:
        return "These grids hold no problem within the model's distribution, so nothing to compare."
    text = "No strict Hidden Singles were scored. "
    if WITHIN in scores:
        inside = percent(accuracy_interval(scores[WITHIN], "final_answer"), 1)
        text = (
            "On strict Hidden Singles, where every known shortcut scores 50%, the model gets "
            f"{inside} of final answers right within distribution"
            f"{_held_out(report['cases'], 'final_answer')} "
        )
    inside = percent(accuracy_interval(scores[USUAL_WITHIN], "whole_sequence"), 1)
    text += f"Of the usual Hidden Singles it gets {inside} wholly right within distribution"
    text += _held_out(report["cases"], "whole_sequence")
    if verdict == "not learned":
        return (
            f"{text} It has not learned the task, so there is no failure to generalise to localise."
        )
    if verdict == "nothing held out":
        return f"{text} Nothing was held out of its training, so no failure was found."
    if verdict == "no failure":
        points = f"{cases.FAILING_DROP * 100:.0f} points"
        return f"{text} No failure found: a failure is a fall of {points} or more."
    falling = [case for case in report["cases"] if case["falls"]]
    if not falling:
        return f"{text} There are too few problems here to say whether it fails."
    text += f" Accuracy falls on {and_list([case['name'] for case in falling])}"
    naked = [rate(case["naked_singles"]) for case in falling if case["naked_singles"] is not None]
    naked = naked[:1] if len(set(naked)) == 1 else naked
    if not naked:
        return f"{text}."
    if all(case["fails"] for case in falling):
        return f"{text}, though Naked Singles there are at {and_list(naked)}."
    return (
        f"{text}. Naked Singles there are at {and_list(naked)}: where that is under "
        f"{cases.SOUND_NAKED_SINGLES:.0%}, the fault is not in the transfer alone."
    )


def _mistakes(entries: list[CaseRecord]) -> str:
    """The commonest first mistake, over the cases that share it."""
    tallies: dict[str, list[tuple[str, int, int]]] = {}
    for case in entries:
        if (found := case.get("mistakes")) and found["wrong"]:
            kind, count = next(iter(found["by_kind"].items()))
            tallies.setdefault(kind, []).append((case["name"], count, found["wrong"]))
    text = ""
    for kind, rows in tallies.items():
        names, counts, totals = zip(*rows, strict=True)
        where = f" on {and_list(list(names))}" if len(tallies) > 1 else ""
        text += f" Of {sum(totals)} wrong replies{where}, {sum(counts)} first go wrong at {kind}."
    return text


def _loss(head: HeadShift, say_where: bool = False) -> str | None:
    loss, gain = head["loss"], head["gain"]
    if not loss["clear"] or loss["change"]["value"] > 0:
        return None
    text = (
        f"L{head['layer']}H{head['head']}'s attention to {describe_role(loss['to'])} falls from "
        f"{loss['within']:.0%} to {loss['held_out']:.0%} "
        f"(by {-100 * loss['change']['high']:.0f} to {-100 * loss['change']['low']:.0f} points)"
    )
    turns = say_where and gain["clear"] and gain["change"]["value"] > 0
    return f"{text}, and goes most to {describe_role(gain['to'])}." if turns else f"{text}."


def _attention(shift: AttentionShift) -> str:
    first = _loss(shift["blocker"], say_where=True) or "no head clearly loses sight of the blocker."
    return " ".join(filter(None, [f"from the read-out, {first}", *map(_loss, shift["others"][:1])]))


def _cause(rows: list[Hypothesis]) -> str:
    def having(verdict: str) -> str:
        named = (row for row in rows if row["verdict"] == verdict)
        return and_list(
            [f"{row['hypothesis']} at {percent(share)}" for row in named if (share := row["share"])]
        )

    if not any(row["share"] for row in rows):
        return "the gap is too small to test a hypothesis on."
    text = f"the evidence supports {having('supported') or 'no one hypothesis'}."
    text += f" It leaves open {having('unclear')}." if having("unclear") else ""
    refuted = and_list([row["hypothesis"] for row in rows if row["verdict"] == "refuted"])
    return text + (f" Under half is explained by {refuted}." if refuted else "")


def _circuit(circuit: CircuitRecord) -> str:
    steps, kept = circuit["steps"], circuit["faithfulness"]
    text = f"within distribution, {len(steps)} components keep "
    text += f"{percent(kept) if kept else 'an unclear share'} of the twin difference."
    if finders := [step["name"] for step in steps if step["job"] == "finds the blocker"]:
        text += f" The blocker is found by {and_list(finders)}."
    broken = [
        f"{step['name']} (to {describe_role(step['reads'])}, {step['within']:.0%} to "
        f"{step['held_out']:.0%})"
        for step in steps
        if step.get("breaks") and step["reads"]
    ]
    if not broken:
        return f"{text} On {circuit['case']}, each of its heads still looks at what it reads."
    return f"{text} On {circuit['case']}, attention falls first in {and_list(broken[:2])}."


def _edit(edit: EditRecord, before: Scores) -> str:
    if not edit["edits"]:
        return "none was found that gains on held-out digits without a loss elsewhere."

    is_strict = {WITHIN, HELD_OUT} <= before.keys()
    within, held_out = (WITHIN, HELD_OUT) if is_strict else (USUAL_WITHIN, USUAL_HELD_OUT)
    measure = "final_answer" if is_strict else "whole_sequence"

    def change(name: str) -> str:
        after = accuracy_interval(edit["accuracy"][name], measure)
        return f"from {rate(before[name][measure])} to {percent(after, 1)}"

    return (
        f"one edit of the weights ({'; '.join(edit['edits'])}) takes held-out "
        f"{'strict final answers' if is_strict else 'whole sequences'} {change(held_out)}, "
        f"and those within distribution {change(within)}."
        + (f" It was fitted on {edit['n']} puzzles." if "n" in edit else "")
    )


def _wrong_token(token: WrongToken) -> str:
    text = f"at {describe_role(token['role'])}, "
    if not token["recovery"]:
        return f"{text}the held-out problems differ too little from trained ones to take shares."
    random, parts = token["random_sets"], list(map(describe_component, token["components"]))
    return (
        f"{text}patching {and_list(parts)} into the nearest trained problem reproduces "
        f"{percent(token['recovery'])} of the error on {token['n']} fresh pairs. That beats "
        f"{random['beaten']:.0%} of {len(random['recoveries'])} random sets, and "
        f"{token['reproduced']:.0%} of the trained problems then write the wrong token."
    )


def _repair(repair: Recovery, case: CaseRecord) -> str:
    gap, verdict = repair["gap"], case["verdict"]
    if not repair["recovery"]:
        return (
            f"the gap in what the model knows of the blocker is {gap['value']:.1f} logits "
            f"({gap['low']:.1f} to {gap['high']:.1f}), too little to take shares of. Inconclusive."
        )
    random, parts = repair["random_sets"], list(map(describe_component, repair["components"]))
    text = (
        f"patching {and_list(parts)} from a Naked Single "
        f"recovers {percent(repair['recovery'])} of the {gap['value']:.1f}-logit gap on "
        f"{repair['n']} fresh twins, leakage aside, and beats {random['beaten']:.0%} of "
        f"{len(random['recoveries'])} random sets."
    )
    if repair["recovery_on_all_lines"]:
        text += f" Over all five lines it recovers {percent(repair['recovery_on_all_lines'])}."
    if unrelated := repair["with_strangers"]:
        text += (
            " With donors on unrelated grids, the share with every number and answer right "
            f"goes from {unrelated['before']['value']:.0%} to {percent(unrelated['after'])}."
        )
    if verdict == "not localised" or case.get("wrong_token"):
        return f"{text} But that gap is in the yes or no, and most mistakes lie elsewhere."
    if verdict == "localised":
        return f"{text} The failure is localised."
    return (
        f"{text} That misses the rule ({components.LOCALISED:.0%} from at most "
        f"{components.MOST_COMPONENTS} components, beating {components.BEATS_RANDOM:.0%} of random "
        "sets), so the failure counts as distributed."
    )
