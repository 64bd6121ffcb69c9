"""What the model gets right and wrong."""

from collections.abc import Iterator
from typing import Literal

from sudoku_interp.diagnosis.cases import FAILING_DROP, SOUND_NAKED_SINGLES
from sudoku_interp.diagnosis.components import evidence_of
from sudoku_interp.diagnosis.records import CaseRecord, Report
from sudoku_interp.engine.statistics import Estimate, accuracy_interval
from sudoku_interp.model.scoring import Scores
from sudoku_interp.report.sentences import Sentence
from sudoku_interp.report.wording import and_list, bounds, describe_role, percent, rate
from sudoku_interp.tasks.conditions import USUAL_WITHIN, WITHIN

Measure = Literal["final_answer", "whole_sequence"]


def overview(report: Report) -> Iterator[Sentence]:
    """Say how well the model does, and whether it falls on what was held out."""
    scores = report["accuracy"]
    if USUAL_WITHIN not in scores:
        yield Sentence("These Sudoku grids hold no problem like those the model trained on.", 0)
        return
    falling = [case for case in report["cases"] if case["falls"]]
    cases = falling or report["cases"]
    is_strict = WITHIN in scores and all(case["final_answer"] for case in cases)
    like = "on trained digits" if report["model"]["split"] == "digits" else "like those in training"
    whole = rate(scores[USUAL_WITHIN]["whole_sequence"], 0)
    opening = f"This transformer solves {whole} of usual Sudoku Hidden Singles {like}"
    if is_strict:
        answered = rate(scores[WITHIN]["final_answer"], 0)
        opening = f"This transformer answers {answered} of strict Sudoku Hidden Singles {like}"

    if report["verdict"] == "not learned":
        yield Sentence(f"{opening}.", 0)
        if is_strict:
            yield Sentence("Chance is 50%.", 1)
            yield Sentence(f"It writes {whole} of usual ones wholly right.", 0)
        yield Sentence("It has not learned the task, so there is no failure to trace.", 0)
    elif report["verdict"] == "nothing held out":
        yield Sentence(f"{opening}.", 0)
        yield Sentence("Nothing was held out of its training, so no failure was found.", 0)
    elif falling:
        yield from _fall(opening, scores, falling, is_strict)
        yield from _naked_singles(falling)
    else:
        yield Sentence(f"{opening}, and {_rates(cases, is_strict)}." if cases else f"{opening}.", 0)
        yield from _no_fall(report, is_strict)


def _accuracy(case: CaseRecord, is_strict: bool) -> Estimate:
    return case["final_answer"] if is_strict and case["final_answer"] else case["whole_sequence"]


def _rates(cases: list[CaseRecord], is_strict: bool) -> str:
    """Return words such as "52% on held-out digit 5 and 48% on digit 4"."""
    names = [case["name"] for case in cases]
    ending = ", held out of training"
    if cases[0]["digit"]:
        names[0] = f"held-out {names[0]}"
        ending = ""
    values = [rate(_accuracy(case, is_strict)["value"], 0) for case in cases]
    return and_list([f"{v} on {name}" for v, name in zip(values, names, strict=True)]) + ending


def _fall(
    opening: str, scores: Scores, falling: list[CaseRecord], is_strict: bool
) -> Iterator[Sentence]:
    """A model may keep its final answers and lose its steps, and then the steps are told too."""
    rates = _rates(falling, is_strict)
    lowest = min(_accuracy(case, is_strict)["value"] for case in falling)
    if is_strict and scores[WITHIN]["final_answer"] - lowest < FAILING_DROP:
        within = rate(scores[USUAL_WITHIN]["whole_sequence"], 0)
        held_out = and_list([rate(case["whole_sequence"]["value"], 0) for case in falling])
        yield Sentence(f"{opening}, and {rates}.", 0)
        yield Sentence(f"Wholly right replies fall from {within} to {held_out}.", 0)
        return
    yield Sentence(f"{opening}, but only {rates}.", 0)
    if is_strict:
        yield Sentence("Chance is 50%.", 3)


def _naked_singles(falling: list[CaseRecord]) -> Iterator[Sentence]:
    rates = [rate(case["naked_singles"]) for case in falling if case["naked_singles"] is not None]
    if not rates:
        return
    distinct = rates[:1] if len(set(rates)) == 1 else rates
    yield Sentence(f"Its Naked Singles there are {and_list(distinct)} right.")
    if not all(case["fails"] for case in falling):
        sound = f"{SOUND_NAKED_SINGLES:.0%}"
        yield Sentence(f"Where that is under {sound}, the fault is not in the transfer alone.")


def _no_fall(report: Report, is_strict: bool) -> Iterator[Sentence]:
    if report["verdict"] != "no failure":
        yield Sentence("There are too few problems here to say whether it fails.", 0)
        return
    worst = report["cases"][0]
    n = worst["strict_n"] if is_strict else worst["n"]
    interval = f"95% interval: {bounds(_accuracy(worst, is_strict))}"
    points = f"{100 * FAILING_DROP:.0f} points"
    yield Sentence(f"No failure was found, since that takes a fall of {points}.", 0)
    yield Sentence(f"On {worst['name']}, accuracy was measured on {n} problems ({interval}).", 1)


def intervals(report: Report) -> Iterator[Sentence]:
    """Give each accuracy with its interval. The page draws these as bars."""
    subjects: dict[str, tuple[str, Measure]] = {
        WITHIN: ("The final answer to a strict Hidden Single is right", "final_answer"),
        USUAL_WITHIN: ("The whole reply to a usual Hidden Single is right", "whole_sequence"),
    }
    for name, (subject, measure) in subjects.items():
        if name not in report["accuracy"]:
            continue
        within = percent(accuracy_interval(report["accuracy"][name], measure), 1)
        scored = ((case["name"], case[measure]) for case in report["cases"])
        held_out = [f"{percent(score, 1)} on {case}" for case, score in scored if score]
        rates = and_list([f"{within} of the time within distribution", *held_out])
        yield Sentence(f"{subject} {rates}.")


def mistakes(report: Report, case: CaseRecord) -> Iterator[Sentence]:
    """Say where replies first go wrong. The headline does too, unless twins explain the failure."""
    found = case.get("mistakes")
    if not found or not found["wrong"]:
        return
    token = case.get("wrong_token")
    where = describe_role(token["role"]) if token else next(iter(found["by_kind"]))
    is_news = case is report["cases"][0] and (token or not evidence_of(case))
    yield Sentence(f"In a sample of {found['n']} problems, {found['wrong']} replies were wrong.")
    yield Sentence(f"Replies most often first go wrong at {where}.", 1 if is_news else None)
    if len(found["by_kind"]) > 1:
        counts = [f"{count} at {kind}" for kind, count in found["by_kind"].items()]
        yield Sentence(f"Of the first mistakes, there were {and_list(counts)}.")
