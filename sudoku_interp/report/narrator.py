"""Everything that a report says about a model, as one list of sentences.

The headline is a few of them, the finding is all of them, and the page puts each paragraph beside
its picture.
"""

from dataclasses import replace

from sudoku_interp.diagnosis.records import CaseRecord, Report
from sudoku_interp.report.sentences import Sentence, accuracy, cause, circuit, follow_up, routes

MOST_WORDS = 90

#: The topics in the order in which they are told, each with the function that writes it.
_OPENING = {"Accuracy": accuracy.overview, "With 95% intervals": accuracy.intervals}
_FOR_EACH_CASE = {
    "Mistakes": accuracy.mistakes,
    "Route": routes.digit_routes,
    "Verdict": cause.verdict,
    "Wrong token": cause.wrong_token,
    "Patching": cause.patching,
    "Attention": cause.attention,
    "Cause": cause.hypotheses,
}
_CLOSING = {"Circuit": circuit.circuit, "Edit": follow_up.edit, "Method": follow_up.method}

Paragraphs = dict[tuple[str, str | None], str]


def falling_cases(report: Report) -> list[CaseRecord]:
    """Return the cases that there is something to tell about, worst first."""
    has_learned = report["verdict"] != "not learned"
    return [case for case in report["cases"] if has_learned and case["falls"]]


def narrate(report: Report) -> list[Sentence]:
    """Return every sentence that the records support. Those of later steps may still be empty."""
    told: list[Sentence] = []
    for topic, write in _OPENING.items():
        told += [replace(sentence, topic=topic) for sentence in write(report)]
    for case in falling_cases(report):
        for topic, write_case in _FOR_EACH_CASE.items():
            sentences = write_case(report, case)
            told += [replace(sentence, topic=topic, case=case["name"]) for sentence in sentences]
    for topic, write in _CLOSING.items():
        told += [replace(sentence, topic=topic) for sentence in write(report)]
    return told


def write_headline(report: Report) -> str:
    """Return the sentences that have a rank, less the least important if they are too long."""
    kept = [sentence for sentence in narrate(report) if sentence.rank is not None]
    while sum(len(sentence.text.split()) for sentence in kept) > MOST_WORDS:
        kept.remove(max(reversed(kept), key=lambda sentence: sentence.rank or 0))
    return " ".join(sentence.text for sentence in kept)


def write_paragraphs(report: Report) -> Paragraphs:
    """Return the text of each paragraph, by its topic and the name of its case."""
    texts: dict[tuple[str, str | None], list[str]] = {}
    for sentence in narrate(report):
        texts.setdefault((sentence.topic, sentence.case), []).append(sentence.text)
    return {key: " ".join(sentences) for key, sentences in texts.items()}


def write_finding(report: Report) -> list[str]:
    """Return every paragraph, each under its title."""
    return [
        f"{topic}, {case}: {text}" if case else f"{topic}: {text}"
        for (topic, case), text in write_paragraphs(report).items()
    ]
