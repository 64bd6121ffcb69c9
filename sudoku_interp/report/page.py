"""A report as one HTML page. Its template defines the terms; the narrator says the rest."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from sudoku_interp.diagnosis import components
from sudoku_interp.diagnosis.mechanism import favourite
from sudoku_interp.diagnosis.records import CaseRecord, Mechanism, Report
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.statistics import Estimate, accuracy_interval
from sudoku_interp.methods.attention_patterns import AttentionResult
from sudoku_interp.plotting.style import figure_html
from sudoku_interp.report import figures, narrator, wording
from sudoku_interp.report.explorer import Exploration
from sudoku_interp.report.sentences.cause import agree
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.conditions import HELD_OUT, USUAL_HELD_OUT, USUAL_WITHIN, WITHIN
from sudoku_interp.tasks.vocabulary import text_lines, to_words

Results = dict[str, Result]
_SETS = {
    WITHIN: "Strict Hidden Singles within distribution",
    HELD_OUT: "Strict held-out Hidden Singles",
    USUAL_WITHIN: "Usual Hidden Singles within distribution",
    USUAL_HELD_OUT: "Usual held-out Hidden Singles",
    "full_house": "Full Houses, the other subtask",
    "naked_single": "Naked Singles",
}
#: A figure is never shown smaller than this, so that its labels stay legible. It scrolls instead.
_PIXELS_AN_INCH = 88


def _set_name(name: str) -> str:
    whole, _, part = name.partition("/")
    part = f"answer {part}" if part in ("yes", "no") else part
    return ", ".join(filter(None, [_SETS.get(whole, whole), part]))


def _picture(figure: Figure, description: str) -> Markup:
    width = round(figure.get_figwidth() * _PIXELS_AN_INCH)
    image = figure_html(figure, description)
    return Markup(f'<div class="scrolls"><div style="min-width:{width}px">{image}</div></div>')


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
        logits=wording.logits,
        role=wording.describe_role,
        site=wording.describe_site,
        component=wording.describe_component,
        favourite=favourite,
        set_name=_set_name,
    )
    environment.tests["traced"] = lambda case: case.get("wrong_token") or case.get("repair")
    environment.tests["about_a_wrong_token"] = lambda case: case.get("wrong_token")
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


def _board(shown: AttentionResult, digit: int) -> dict[str, Any]:
    return {
        "grid": shown.tokens[digit - 1, :N_CELLS].tolist(),
        "marks": [shown.role_names[role] for role in shown.key_roles[digit - 1, :N_CELLS]],
    }


def _example(shown: AttentionResult, explorer: Result | None, digit: int) -> dict[str, Any]:
    """Return the board, the right text in lines, and the model's own if that differs."""
    right = to_words(shown.tokens[digit - 1, N_CELLS:])
    own = to_words(explorer.replies[0, digit - 1]) if isinstance(explorer, Exploration) else right

    def in_lines(words: list[str]) -> list[list[tuple[str, bool]]]:
        marked = zip(words, (a != b for a, b in zip(words, right, strict=True)), strict=True)
        return [[next(marked) for _ in line.split()] for line in text_lines(" ".join(right))]

    return _board(shown, digit) | {
        "right": in_lines(right),
        "reply": own != right and in_lines(own),
    }


def _blocker_boards(shown: AttentionResult, case: CaseRecord) -> list[dict[str, Any]]:
    """Return the example for a trained and a held-out digit, shaded by the head that differs."""
    shift, digit = case.get("attention"), case["digit"]
    if not shift or not digit or not shift["blocker"]["loss"]["clear"]:
        return []
    shades = shown.on_cells(shift["blocker"]["layer"], shift["blocker"]["head"])
    trained = next(d for d in shown.digits.tolist() if d not in shown.held_out_digits)
    return [
        _board(shown, each)
        | {"shades": shades[each - 1].tolist(), "title": f"Digit {each}, {kind}"}
        for each, kind in ((trained, "trained"), (digit, "held out"))
    ]


def render_report(report: Report, headline: str, results: Results) -> str:
    told: list[CaseRecord] = []
    agreeing: list[CaseRecord] = []
    for case in narrator.falling_cases(report):
        (agreeing if any(agree(case, one) for one in told) else told).append(case)
    shown, many, explorer = map(results.get, ("figure-2", "attention", "explorer"))
    digit = next((case["digit"] for case in report["cases"] if case["digit"]), None)
    values: dict[str, Any] = dict.fromkeys(("mechanism", "example", "widget", "boards"))
    if isinstance(shown, AttentionResult) and isinstance(many, AttentionResult):
        digit = digit or 1
        layer = many.blocker_layer
        view = Markup(shown.circuitsvis(layer, digit - 1).html)
        values["widget"] = {"digit": digit, "layer": layer, "html": view}
        values["example"] = _example(shown, explorer, digit)
        values["boards"] = told and _blocker_boards(shown, told[0])
    return (
        _templates()
        .get_template("report.html.jinja")
        .render(
            values | dict(report),
            headline=headline,
            paragraphs=narrator.write_paragraphs(report),
            results=results,
            told=told,
            agreeing=agreeing,
            strict_answers=_accuracies(report, strict=True),
            whole_replies=_accuracies(report, strict=False),
            explorer=explorer and Markup(explorer._repr_html_()),
            picture=_picture,
            figures=figures,
            rule={
                "components": components.MOST_COMPONENTS,
                "share": components.LOCALISED,
                "random": components.BEATS_RANDOM,
            },
            HYPOTHESES=wording.HYPOTHESES,
        )
    )


def render_summary(headline: str, finding: list[str], mechanism: Mechanism | None) -> str:
    """Return what a notebook shows: the headline, the mechanism, and the finding folded away."""
    template = _templates().get_template("summary.html.jinja")
    return template.render(headline=headline, finding=finding, mechanism=mechanism)
