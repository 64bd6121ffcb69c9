"""The edit of the weights, and how the diagnosis was made."""

from collections import defaultdict
from collections.abc import Iterator

from sudoku_interp.diagnosis.records import Report
from sudoku_interp.diagnosis.sources import Sources
from sudoku_interp.engine.statistics import accuracy_interval
from sudoku_interp.extras.editing.repair import USUAL_PUZZLES
from sudoku_interp.report.sentences import Sentence
from sudoku_interp.report.wording import and_list, percent, rate
from sudoku_interp.tasks.conditions import STRICT_SETS, USUAL_SETS


def edit(report: Report) -> Iterator[Sentence]:
    """Say what an edit of the weights gains, and how it differs from that of `repair`."""
    found = report["edit"]
    if not found:
        return
    if not found["edits"]:
        yield Sentence("No edit was found that gains on held-out digits without a loss elsewhere.")
        return
    is_strict = set(STRICT_SETS) <= report["accuracy"].keys()
    measure = "final_answer" if is_strict else "whole_sequence"
    within, held_out = (
        f"from {rate(report['accuracy'][name][measure])} "
        f"to {percent(accuracy_interval(found['accuracy'][name], measure), 1)}"
        for name in (STRICT_SETS if is_strict else USUAL_SETS)
    )
    yield Sentence(f"One edit of the weights, with no training, {and_list(found['edits'])}.")
    yield Sentence(
        f"On problems that had no part in the fit, it takes held-out "
        f"{'strict final answers' if is_strict else 'whole replies'} {held_out}, "
        f"and those within distribution {within}."
    )
    if found.get("n") == USUAL_PUZZLES:
        seed = report["puzzles"]["sample_seed"]
        yield Sentence(f"sudoku_interp.repair(model, sample_seed={seed}) returns this copy.")
    else:
        yield Sentence(
            f"It was fitted on {found.get('n', 'fewer')} puzzles, and sudoku_interp.repair(model) "
            f"takes {USUAL_PUZZLES}, so its figures will differ."
        )


def describe_sources(sources: Sources) -> str:
    """Return what a report stores of the puzzles that chose its components, and confirmed them."""
    chosen_on = sources.choose.puzzles
    confirmed_on = sources.confirm.puzzles
    if confirmed_on is None:
        return "Components are chosen on generated test puzzles, and confirmed on fresh ones."
    if chosen_on is not None:
        return (
            f"Components are chosen on {len(chosen_on)} of your grids, "
            f"and confirmed on the other {len(confirmed_on)}."
        )
    caution = " With so few, intervals describe these grids only." if sources.are_few else ""
    return (
        "There are too few of your grids to halve, so components are chosen on generated "
        f"puzzles and confirmed on yours.{caution}"
    )


def method(report: Report) -> Iterator[Sentence]:
    """Say how the model was trained, which puzzles were used, and what was skipped."""
    model = report["model"]
    puzzles = report["puzzles"]
    if recipe := model["recipe"]:
        yield Sentence(f"The model had {model['updates']} updates of the recipe {recipe}.")
    if given := puzzles["given"]:
        yield Sentence(f"It was measured on your {given} {'grids' if given > 1 else 'grid'}.")
    yield Sentence(puzzles["use"])
    yield Sentence(f"The sample seed was {puzzles['sample_seed']}.")
    if puzzles.get("unmatched"):
        yield Sentence(
            "An earlier release made this report. Its held-out and trained twins differ in the "
            "blocker's house, so their attention is not compared, and their gap may mislead."
        )
    by_reason = defaultdict(list)
    for entry in report["skipped"]:
        by_reason[entry["reason"]].append(entry["probe"])
    for reason, probes in by_reason.items():
        yield Sentence(f"Skipped {and_list(probes)}: {reason}.")
