"""The self-contained HTML report."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from sudoku_interp.interp.attention import AttentionResult
from sudoku_interp.interp.diagnosis.finding import percent, rate
from sudoku_interp.interp.diagnosis.report import Diagnosis
from sudoku_interp.views.attention import plot_shift
from sudoku_interp.views.repair import plot_repair
from sudoku_interp.views.style import figure_html


def _picture(figure: Figure, description: str) -> Markup:
    return Markup(figure_html(figure, description))


def render_report(diagnosis: Diagnosis) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters.update(percent=percent, rate=rate)
    template = environment.from_string(
        (files(__package__) / "report.html.jinja").read_text("utf-8")
    )
    shown, many, widget = (
        diagnosis.results.get("figure-2"),
        diagnosis.results.get("attention"),
        None,
    )
    if isinstance(shown, AttentionResult) and isinstance(many, AttentionResult):
        digit = next((case["digit"] for case in diagnosis.report["cases"] if case["digit"]), 1)
        widget = {
            "digit": digit,
            "html": Markup(shown.circuitsvis(many.blocker_layer, digit - 1).html),
        }
    explorer = diagnosis.results.get("explorer")
    return template.render(
        **diagnosis.report,
        results=diagnosis.results,
        picture=_picture,
        plot_repair=plot_repair,
        plot_shift=plot_shift,
        widget=widget,
        explorer=explorer and Markup(explorer._repr_html_()),
    )
