"""Bring the header of a file from an earlier release up to today's meaning.

In the earliest versions, a condition could not leave a setting to its recipe, no model recorded
more than its last training, and "within" and "held_out" named the usual Hidden Singles.
"""

from collections.abc import Callable
from typing import Any

from sudoku_interp.tasks.conditions import STRICT_SETS, kind_of_problems

Header = dict[str, Any]
#: A comparison's control was once the similarity with the problems shuffled.
_DROPPED_FIELDS = {("ComparisonResult", "shuffled")}


def migrate(kind: str, version: int, header: Header) -> None:
    """Change `header` in place. A field that is merely absent takes its default elsewhere."""
    for name, last, change in _CHANGES:
        if name == kind and version <= last:
            change(header)


def result_fields(kind: str, stored: Header) -> Header:
    """Return a result's stored values and arrays, without those that it no longer has."""
    return {name: value for name, value in stored.items() if (kind, name) not in _DROPPED_FIELDS}


def _run(run: Header) -> None:
    # The condition's scale multiplied the recipe's, and no recipe supplied the question word.
    condition, scale = run["condition"], run["condition"].get("alibi_scale", 1)
    condition["alibi_scale"] = None if scale == 1 else scale * run["recipe"].get("alibi_scale", 1)
    condition["question_supplied"] = condition.get("question_supplied") or None


def _set_name(old: str) -> str:
    name = old.partition("/")[0]
    if name in STRICT_SETS:
        return f"usual_{old}"
    return old.removeprefix("strict_") if name.removeprefix("strict_") in STRICT_SETS else old


def _renamed(by_set: Header) -> Header:
    return {_set_name(name): value for name, value in by_set.items()}


def _checkpoint(header: Header) -> None:
    if record := header["provenance"]:
        _run(record)
        record["scores"] = _renamed(record.get("scores", {}))
        if any(e.startswith(("trained on from", "fine-tuned")) for e in record.get("edits", ())):
            record["experience"] = None


def _run_state(header: Header) -> None:
    if "settings" in header:
        _run(header["settings"])
    for entry in header["log"]:
        entry["validation"] = _renamed(entry["validation"])


def _result(header: Header) -> None:
    if header["kind"] == "Evaluation":
        header["fields"]["strictness_known"] = False


def _report(report: Header) -> None:
    for part in filter(None, (report, report.get("edit"))):
        part["accuracy"] = _renamed(part["accuracy"])
    for case in report["cases"]:
        case["usual_final_answer"] = case["final_answer"]
        case["final_answer"] = None
        # Version 1 kept a case's verdict with its patching, and had no circuit or edit.
        if "verdict" in (case.get("repair") or {}):
            case.setdefault("verdict", case["repair"]["verdict"])
    report.setdefault("circuit", None)
    report.setdefault("edit", None)


def _unmatched_twins(report: Header) -> None:
    # Only a held-out digit was compared with its own rotations. Other splits drew two samples.
    if any(not case["digit"] for case in report["cases"]):
        report["puzzles"]["unmatched"] = True


def _sweep(index: Header) -> None:
    # The `paper` recipe read the paper otherwise, and a sweep keeps the recipe that it began with.
    if "paper" in index.get("recipes", {}):
        readings = ("question_supplied", "alibi_covers_grid", "equal_layers", "loss_on_supplied")
        earlier = {"empty_cell_odds": 4.0, **dict.fromkeys(readings, False)}
        index["recipes"]["paper"] = {"name": "paper", **earlier}


def _sweep_job(job: Header) -> None:
    settings, columns = job["settings"], job.get("columns", {})
    if job["kind"] == "train":
        _run(settings)
    if "curve" in job:
        job["curve"] = _renamed(job["curve"])
    if "set" in columns and (job["kind"] == "train" or settings["probe"] == "evaluate"):
        if not settings.get("options", {}).get("strict"):
            columns["set"] = list(map(_set_name, columns["set"]))
        columns["problems"] = list(map(kind_of_problems, columns["set"]))


#: A format, its last version with an old meaning, and what to do about that. Oldest first.
_CHANGES: tuple[tuple[str, int, Callable[[Header], None]], ...] = (
    ("checkpoint", 3, _checkpoint),
    ("run", 4, _run),
    ("run-state", 2, _run_state),
    ("result", 2, _result),
    ("report", 3, _report),
    ("report", 4, _unmatched_twins),
    ("sweep", 1, _sweep),
    ("sweep-job", 3, _sweep_job),
)
