"""A report as one HTML page. The narrator writes its paragraphs, and `pictures` its captions."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sudoku_interp.diagnosis.mechanism import favourite
from sudoku_interp.diagnosis.records import CaseRecord, Mechanism, Report
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.statistics import Estimate, accuracy_interval
from sudoku_interp.methods.attention_patterns import RotatedAttention
from sudoku_interp.report import narrator, pictures, wording
from sudoku_interp.report.explorer import Exploration, opened_on_the_cause
from sudoku_interp.report.sentences.circuit import parts_of
from sudoku_interp.report.terms import Glossary
from sudoku_interp.tasks.conditions import HELD_OUT, USUAL_HELD_OUT, USUAL_WITHIN, WITHIN

Results = dict[str, Result]
_SETS = {
    WITHIN: "Strict Hidden Singles within distribution",
    HELD_OUT: "Strict held-out Hidden Singles",
    USUAL_WITHIN: "Usual Hidden Singles within distribution",
    USUAL_HELD_OUT: "Usual held-out Hidden Singles",
    "full_house": "Full Houses",
    "naked_single": "Naked Singles",
}


def _set_name(name: str) -> str:
    whole, _, part = name.partition("/")
    part = f"answer {part}" if part in ("yes", "no") else part
    return ", ".join(filter(None, [_SETS.get(whole, whole), part]))


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    environment.filters.update(
        percent=wording.percent,
        rate=wording.rate,
        tenths=wording.tenths,
        role=wording.describe_role,
        component=wording.describe_component,
        favourite=favourite,
        mechanism_caption=pictures.mechanism_caption,
        set_name=_set_name,
    )
    return environment


def _accuracies(report: Report, strict: bool) -> list[tuple[str, Estimate | None]]:
    """Return the final answers of the strict sets, or the whole sequences of the others."""
    measure: Any = "final_answer" if strict else "whole_sequence"
    scores, cases = report["accuracy"], list[Any](report["cases"])
    rows = []
    for name in scores:
        if "/" in name or (name in (WITHIN, HELD_OUT)) != strict:
            continue
        if name in (HELD_OUT, USUAL_HELD_OUT) and cases:
            rows += [(f"{_SETS[name]}, {case['name']}", case[measure]) for case in cases]
        else:
            rows.append((_set_name(name), accuracy_interval(scores[name], measure)))
    return rows


def _of_the_example(report: Report, results: Results, worst: CaseRecord | None) -> dict[str, Any]:
    """Return the pictures of the one problem that the page follows, as far as they were stored."""
    shown, explorer = results.get("figure-2"), results.get("explorer")
    drawn: dict[str, Any] = dict.fromkeys(("example", "rotations", "explorer"))
    digit = next((case["digit"] for case in report["cases"] if case["digit"]), None)
    reply = None
    if isinstance(explorer, Exploration):
        digit = digit or explorer.digit or 1
        reply = explorer.replies[0, digit - 1]
        drawn["explorer"] = Markup(opened_on_the_cause(explorer, report)._repr_html_())
    if isinstance(shown, RotatedAttention):
        drawn["example"] = pictures.example(shown, digit or 1, reply)
        drawn["rotations"] = pictures.rotations(shown, worst)
    return drawn


def render_report(report: Report, headline: str, results: Results) -> str:
    falling = narrator.falling_cases(report)
    worst = falling[0] if falling else None
    template = _templates().get_template("report.html.jinja")
    return template.render(
        {"mechanism": None, **report, **_of_the_example(report, results, worst)},
        headline=headline,
        paragraphs=narrator.write_paragraphs(report),
        falling=falling,
        worst=worst,
        strict_answers=_accuracies(report, strict=True),
        whole_replies=_accuracies(report, strict=False),
        circuit_parts=parts_of(report),
        glossary=Glossary(),
        ROUTES=wording.ROUTES,
        HYPOTHESES=wording.HYPOTHESES,
    )


def render_summary(headline: str, finding: list[str], mechanism: Mechanism | None) -> str:
    """Return what a notebook shows: the headline, the mechanism, and the finding folded away."""
    template = _templates().get_template("summary.html.jinja")
    return template.render(
        headline=headline, finding=finding, mechanism=mechanism, glossary=Glossary()
    )
