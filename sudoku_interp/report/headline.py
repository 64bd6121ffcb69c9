"""The few sentences with which a report opens: what fails, why, and how sure that is."""

from sudoku_interp.diagnosis.cases import FAILING_DROP
from sudoku_interp.diagnosis.records import (
    CaseRecord,
    Mechanism,
    PromptAttention,
    Recovery,
    Report,
    WrongToken,
)
from sudoku_interp.engine.statistics import Estimate
from sudoku_interp.model.scoring import Scores
from sudoku_interp.report.wording import (
    HYPOTHESES,
    and_list,
    bounds,
    describe_component,
    describe_role,
    name_unit,
    rate,
)
from sudoku_interp.tasks.conditions import USUAL_WITHIN, WITHIN

MOST_WORDS = 90
#: A head reads the digit if it gives it this share of its attention.
_READS = 0.2

#: A sentence, and its rank. Where there are too many words, the highest rank is left out first.
Sentence = tuple[int, str]


def write_headline(report: Report) -> str:
    sentences = [(rank, text) for rank, text in _sentences(report) if text]
    while len(" ".join(text for _, text in sentences).split()) > MOST_WORDS:
        sentences.remove(max(reversed(sentences), key=lambda sentence: sentence[0]))
    return " ".join(text for _, text in sentences)


def evidence_of(case: CaseRecord) -> Recovery | WrongToken | None:
    """Return the patching on which a case's verdict rests, if it named any components."""
    if case.get("verdict") not in ("localised", "distributed"):
        return None
    return case.get("wrong_token") or case.get("repair")


def units_of(case: CaseRecord) -> list[str]:
    evidence = evidence_of(case)
    return list(dict.fromkeys(map(name_unit, evidence["components"]))) if evidence else []


def agree(one: CaseRecord, other: CaseRecord) -> bool:
    """Return whether two cases have one verdict, and the same head or MLP comes first in both."""
    return one.get("verdict") == other.get("verdict") and units_of(one)[:1] == units_of(other)[:1]


def _sentences(report: Report) -> list[Sentence]:
    scores, cases, verdict = report["accuracy"], report["cases"], report["verdict"]
    if USUAL_WITHIN not in scores:
        return [(0, "These Sudoku grids hold no problem like those that the model trained on.")]
    falling = [case for case in cases if case["falls"]]
    is_strict = WITHIN in scores and all(case["final_answer"] for case in falling or cases)
    like = "on trained digits" if report["model"]["split"] == "digits" else "like those in training"
    whole = rate(scores[USUAL_WITHIN]["whole_sequence"], 0)
    opening = f"This transformer solves {whole} of usual Sudoku Hidden Singles {like}"
    if is_strict:
        answered = rate(scores[WITHIN]["final_answer"], 0)
        opening = f"This transformer answers {answered} of strict Sudoku Hidden Singles {like}"
    chance = (1, "Chance is 50%." * is_strict)
    if verdict == "not learned":
        ending = "It has not learned the task, so there is no failure to trace."
        steps = f"It writes {whole} of usual ones wholly right." * is_strict
        return [(0, f"{opening}."), chance, (0, steps), (0, ending)]
    if verdict == "nothing held out":
        return [(0, f"{opening}. Nothing was held out of its training, so no failure was found.")]
    if falling:
        others = [(4, _other_case(case, falling[0])) for case in falling[1:]]
        return [*_fall(opening, scores, falling, is_strict), *_cause(report, falling[0]), *others]
    opening += f", and {_rates(cases, is_strict)}." if cases else "."
    if verdict != "no failure":
        return [(0, f"{opening} There are too few problems here to say whether it fails.")]
    worst = cases[0]
    n, score = (worst["strict_n"] if is_strict else worst["n"]), _accuracy(worst, is_strict)
    interval = f"95% interval: {bounds(score)}"
    return [
        (0, opening),
        (0, f"No failure was found, since that takes a fall of {100 * FAILING_DROP:.0f} points."),
        (1, f"On {worst['name']}, accuracy was measured on {n} problems ({interval})."),
    ]


def _accuracy(case: CaseRecord, is_strict: bool) -> Estimate:
    return case["final_answer"] if is_strict and case["final_answer"] else case["whole_sequence"]


def _fall(
    opening: str, scores: Scores, falling: list[CaseRecord], is_strict: bool
) -> list[Sentence]:
    """A model may keep its final answers and lose its steps, and then the steps are told too."""
    rates = _rates(falling, is_strict)
    lowest = min(_accuracy(case, is_strict)["value"] for case in falling)
    if not is_strict or scores[WITHIN]["final_answer"] - lowest >= FAILING_DROP:
        return [(0, f"{opening}, but only {rates}."), (3, "Chance is 50%." * is_strict)]
    whole = [rate(case["whole_sequence"]["value"], 0) for case in falling]
    within = rate(scores[USUAL_WITHIN]["whole_sequence"], 0)
    steps = f"Wholly right replies fall from {within} to {and_list(whole)}."
    return [(0, f"{opening}, and {rates}."), (0, steps)]


def _rates(cases: list[CaseRecord], is_strict: bool) -> str:
    rates = [(rate(_accuracy(case, is_strict)["value"], 0), case["name"]) for case in cases]
    held_out = "held-out " if cases[0]["digit"] else ""
    end = "" if held_out else ", held out of training"
    named = (f"{value} on {held_out * (not i)}{name}" for i, (value, name) in enumerate(rates))
    return and_list(list(named)) + end


def _other_case(case: CaseRecord, worst: CaseRecord) -> str:
    name, units = case["name"].capitalize(), units_of(case)
    if case.get("verdict") == "localised":
        same = agree(case, worst)
        return f"{name} has the same cause." if same else f"{name} is traced to {and_list(units)}."
    return f"{name}'s cause is distributed." if units else f"{name}'s cause was not found."


def _cause(report: Report, case: CaseRecord) -> list[Sentence]:
    evidence, mechanism, units = evidence_of(case), report.get("mechanism"), units_of(case)
    if not evidence or not (share := evidence["recovery"]):
        mistakes = case.get("mistakes")
        kinds = list(mistakes["by_kind"]) if mistakes else []
        where = f"Replies most often first go wrong at {kinds[0]}." if kinds else ""
        return [(1, where), (0, "Patching could not trace that to any component.")]
    is_localised, named = case["verdict"] == "localised", and_list(units)
    sure = f"{rate(share['value'], 0)} of {{}} (95% interval: {bounds(share)})."
    if token := case.get("wrong_token"):
        parts = [describe_component(token["components"][0])] if len(units) == 1 else units
        changed = and_list(list(map(describe_role, token["changed"]))) or "its prompt"
        way = "comes through" if is_localised else "comes partly through"
        return [
            (1, f"Replies most often first go wrong at {describe_role(token['role'])}."),
            (0, f"The wrong token {way} {and_list(parts)}."),
            (0, "" if is_localised else "The cause is distributed."),
            (
                0,
                f"On fresh puzzles, patching {'it' if len(units) == 1 else 'them'} into a trained "
                f"problem, which differs in "
                f"{changed}, reproduces " + sure.format("the error"),
            ),
        ]
    gap = f"{case['name']}'s gap" if case["digit"] else "the gap"
    lead = (
        f"The cause is {'head ' * units[0].startswith('L') if len(units) == 1 else 'in '}{named}."
    )
    if not is_localised:
        lead = "The cause is distributed, since no small set of components explains it."
    symptom = ""
    if mechanism and (head := mechanism["symptom"]):
        name = f"L{head['layer']}H{head['head']}"
        symptom = f"{name} then misses the blocking digit, which is only a symptom."
    patched = "it" if is_localised and len(units) == 1 else "them" if is_localised else named
    return [
        (0, lead),
        (2, _how(case, mechanism, is_localised and len(units) == 1)),
        (3, symptom),
        (
            0,
            f"On fresh puzzles, patching {named if symptom and patched == 'it' else patched} "
            "from a Naked Single closes " + sure.format(gap),
        ),
    ]


def favourite(prompt: PromptAttention) -> int | str:
    """Return the number of the prompt's word that gets most attention, or the part that does."""
    shares: dict[int | str, float] = dict(enumerate(prompt["attention"]))
    shares |= {"the grid": prompt["on_grid"], "the reply": prompt["on_reply"]}
    return max(shares, key=lambda place: shares[place])


def _how(case: CaseRecord, mechanism: Mechanism | None, is_alone: bool) -> str:
    verdicts = {row["hypothesis"]: row["verdict"] for row in case.get("hypotheses") or []}
    if mechanism and mechanism["prompts"] and verdicts.get("addressing") != "refuted":
        naked, hidden = mechanism["prompts"]
        subject, place = "It" if is_alone else mechanism["head"], favourite(hidden)
        # A prompt ends with its digit.
        digit = len(naked["words"]) - 1
        if naked["attention"][-1] >= max(_READS, 2 * hidden["attention"][-1]):
            target = hidden["words"][place] if isinstance(place, int) else place
            if place == digit == favourite(naked):
                return (
                    f"{subject} looks at word {digit}, which is the digit in a Naked Single (the "
                    f"subtask) but {target} in a Hidden Single."
                )
            if place != len(hidden["words"]) - 1:
                target = f"word {place}, {target}," if isinstance(place, int) else target
                return (
                    f"{subject} reads the digit in a Naked Single (the subtask), but looks most "
                    f"at {target} in a Hidden Single."
                )
    supported = [HYPOTHESES[name] for name, found in verdicts.items() if found == "supported"]
    return f"{supported[0][0].upper()}{supported[0][1:]}." if supported else ""
