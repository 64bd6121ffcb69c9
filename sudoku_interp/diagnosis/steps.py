"""The steps of `localise`, in order. Each reads the earlier ones' records, and adds its own."""

from collections.abc import Collection

import numpy as np

from sudoku_interp.circuits.nodes import trace_circuit
from sudoku_interp.diagnosis.cases import Case, cases_of, could_be_a_shortcut
from sudoku_interp.diagnosis.components import verdict_of
from sudoku_interp.diagnosis.digit_routes import trace_digit
from sudoku_interp.diagnosis.hypotheses import weigh_hypotheses
from sudoku_interp.diagnosis.mechanism import between_problems, between_tasks, typical_example
from sudoku_interp.diagnosis.mistakes import first_mistakes
from sudoku_interp.diagnosis.patching_steps import (
    check_components,
    compare_layouts,
    patch_from_naked_singles,
    patch_in_reverse,
)
from sudoku_interp.diagnosis.records import (
    AttentionShift,
    CaseRecord,
    CircuitRecord,
    DigitRoutes,
    EditRecord,
    Hypothesis,
    RotationRecord,
    WrongToken,
)
from sudoku_interp.diagnosis.route import describe_route, in_turns
from sudoku_interp.diagnosis.shift import attention_shift
from sudoku_interp.diagnosis.study import Study
from sudoku_interp.diagnosis.wrong_tokens import (
    choose_carriers,
    confirm_carriers,
    mistaken_pairs,
    sweep_wrong_token,
)
from sudoku_interp.extras.editing.repair import USUAL_PUZZLES, best_edit, why_not_repair
from sudoku_interp.methods.attention_patterns import attention_patterns, figure_2
from sudoku_interp.methods.digit_rotation import ABLATIONS, digit_rotation
from sudoku_interp.methods.evaluation import Evaluation
from sudoku_interp.model.scoring import Scores, score_sets
from sudoku_interp.sudoku.puzzles import puzzle_ids
from sudoku_interp.tasks.conditions import HIDDEN_SETS, USUAL_WITHIN
from sudoku_interp.tasks.twins import NoTwinsError, Twins

_EDIT = "an edit of the weights"
#: The sets of problems whose scores decide which cases fail.
_DECIDING = {*HIDDEN_SETS, "naked_single"}


def _badness(record: CaseRecord) -> tuple[bool, float]:
    """Return a key that sorts the worst case first. Whole sequences tell cases apart best."""
    return not record["falls"], record["whole_sequence"]["value"]


def _score(study: Study, names: Collection[str]) -> Scores:
    """Add these sets to the report's scores, which stay in the order that `evaluate` gives."""
    sets = study.scored_sets
    scores = score_sets(study.model, {name: sets[name] for name in sets if name in names})
    scores |= study.report["accuracy"]
    keys = sorted(scores, key=lambda key: list(sets).index(key.partition("/")[0]))
    study.report["accuracy"] = scores = {key: scores[key] for key in keys}
    study.results["accuracy"] = Evaluation(scores, str(study.condition.split))
    return scores


def score_other_tasks(study: Study) -> None:
    study.progress("accuracy on the other tasks")
    _score(study, study.scored_sets.keys() - _DECIDING)


def measure_accuracy(study: Study) -> None:
    study.progress("accuracy")
    scores = _score(study, _DECIDING)
    found = [(c, record) for c in cases_of(study.condition.split) if (record := c.accuracy(scores))]
    study.cases = dict(sorted(found, key=lambda pair: _badness(pair[1])))
    study.report["cases"] = list(study.cases.values())
    study.falling = [
        c for c, record in study.cases.items() if study.has_learned and record["falls"]
    ]


def count_mistakes(study: Study) -> None:
    for case in study.falling:
        problems = case.problems(study.confirm, 10 * study.n, study.condition.stepwise)
        study.cases[case]["mistakes"] = (
            first_mistakes(study.model, problems) if len(problems) else None
        )


def compare_attention(study: Study) -> None:
    study.attempt("attention on twins", _pictures)
    for case in study.falling or list(study.cases)[:1] if study.condition.stepwise else []:
        study.cases[case]["attention"] = study.attempt(f"attention for {case.name}", _shift, case)


def _pictures(study: Study) -> None:
    model, results, worst = study.model, study.results, study.worst
    if not study.condition.stepwise:
        problems = study.confirm.problems(4 * study.n, None, steps=False)
        results["figure-2"], study.example = figure_2(model, problems[0]), problems[:1]
        results["attention"] = attention_patterns(model, problems)
        return
    if worst is None:
        twins, shown = study.confirm.twins(4 * study.n, None, None), 0
        results["attention"] = attention_patterns(model, twins)
    else:
        twins, within = study.watched(worst)
        results["attention"] = trained = attention_patterns(model, in_turns(within))
        results["attention-held-out"] = held_out = attention_patterns(model, twins)
        lost = trained.on_blockers(trained.blocker_layer) - held_out.on_blockers(
            trained.blocker_layer
        )
        shown = typical_example(model, twins, lost, study.cases[worst].get("mistakes"))
    results["figure-2"], study.example = figure_2(model, twins[shown]), twins[shown]


def _shift(study: Study, case: Case) -> AttentionShift:
    choose = case.twins(study.choose, 2 * study.n, None)
    return attention_shift(study.model, choose, study.watched(case))


def trace_wrong_tokens(study: Study) -> None:
    for case in study.falling:
        record = study.cases[case]
        mistakes = record.get("mistakes")
        if (
            mistakes
            and mistakes["wrong"]
            and (mistakes["mostly_elsewhere"] or "repair" not in record)
        ):
            name, role = f"the wrong token for {case.name}", next(iter(mistakes["by_role"]))
            record["wrong_token"] = study.attempt(name, _wrong_token, case, role)


def _wrong_token(study: Study, case: Case, role: str) -> WrongToken:
    model, rng = study.model, np.random.default_rng((study.seed, 14))
    pairs, fresh = (
        mistaken_pairs(
            model, case.problems(source, 10 * study.n, study.condition.stepwise), role, n, rng
        )
        for source, n in ((study.choose, 2 * study.n), (study.confirm, 3 * study.n))
    )
    study.results[f"{case.sweep}-wrong-token"] = sweep = sweep_wrong_token(model, pairs)
    chosen = choose_carriers(model, sweep, pairs)
    if case == study.worst:
        study.report["mechanism"] = between_problems(model, chosen, fresh)
    return confirm_carriers(model, chosen, [group[0] for group in sweep.groups], fresh, role, rng)


def follow_the_digit(study: Study) -> None:
    case = study.worst
    if case and case in study.falling and case.digit and study.condition.stepwise:
        record = study.cases[case]
        if not record.get("wrong_token"):
            record["routes"] = study.attempt(f"the routes of {case.name}", _routes, case)


def _routes(study: Study, case: Case) -> DigitRoutes:
    return trace_digit(study.model, case.twins(study.confirm, max(8, study.n), None))


def compare_prompts(study: Study) -> None:
    if (case := study.worst) and study.blamed and isinstance(study.example, Twins):
        shift = study.cases[case].get("attention")
        study.report["mechanism"] = between_tasks(
            study.model,
            study.blamed,
            study.watched(case)[0],
            study.example,
            shift["blocker"] if shift else None,
        )


def ablate_heads(study: Study) -> None:
    study.report["rotation"] = study.attempt("digit rotation", _rotation)


def _rotation(study: Study) -> RotationRecord:
    problems = study.confirm.problems(study.n + study.n // 2, None, study.condition.stepwise)
    if len(problems) < 2:
        raise NoTwinsError("these grids hold fewer than two Hidden Single questions.")
    # A resample comes from another puzzle.
    ablations = [a for a in ABLATIONS if a != "resample" or puzzle_ids(problems.grids).any()]
    result = digit_rotation(study.model, problems, ablations, seed=study.seed)
    study.results["rotation"] = result
    ablated = result.ablated_correct.mean(axis=-1).round(4).tolist()
    return {
        "n": len(result.puzzles),
        "accuracy_by_digit": result.correct.mean(axis=-1).tolist(),
        "ablated_accuracy": dict(zip(result.ablations, ablated, strict=True)),
    }


def explain_worst_case(study: Study) -> None:
    _weigh_explanations(study, study.falling[:1])


def explain_other_cases(study: Study) -> None:
    _weigh_explanations(study, study.falling[1:])


def _weigh_explanations(study: Study, cases: list[Case]) -> None:
    for case in cases if study.condition.stepwise and study.condition.has_subtasks else []:
        if case.digit:
            name = f"the four hypotheses for {case.name}"
            study.cases[case]["hypotheses"] = study.attempt(name, _hypotheses, case, case.digit)


def _hypotheses(study: Study, case: Case, digit: int) -> list[Hypothesis]:
    twins, fresh = (
        study.choose.twins(max(2, study.n // 2), None, None),
        study.confirm.twins(2 * study.n, None, None),
    )
    study.results[case.hypotheses] = result = weigh_hypotheses(study.model, twins, fresh, digit)
    return result.rows


def find_circuit(study: Study) -> None:
    if study.falling and study.condition.stepwise:
        study.report["circuit"] = study.attempt("the circuit", _circuit, study.falling[0])


def _circuit(study: Study, case: Case) -> CircuitRecord:
    _, within = case.twins(study.choose, study.n * (2 if study.thorough else 1), None)
    _, fresh = case.twins(study.confirm, study.n, None)
    twins = in_turns(within)
    steps = 150 if study.thorough else min(50, 4 * study.n)
    circuit = trace_circuit(study.model, twins, in_turns(fresh), steps=steps, seed=study.seed)
    study.results["circuit"] = circuit
    return describe_route(study.model, circuit, case.name, *study.watched(case))


def edit_weights(study: Study) -> None:
    n = USUAL_PUZZLES if study.thorough else min(96, 8 * study.n)
    if study.falling and (reason := why_not_repair(study.model, n)):
        study.skip(_EDIT, reason)
    elif study.falling:
        study.report["edit"] = study.attempt(_EDIT, _edit, n)


def _edit(study: Study, n: int) -> EditRecord:
    found = best_edit(study.model, range(study.model.cfg.n_layers), n, study.seed)
    if found is None:
        return {"edits": [], "accuracy": study.report["accuracy"]}
    edited, edits = found
    return {"edits": edits, "n": n, "accuracy": score_sets(edited, study.scored_sets)}


def reach_verdict(study: Study) -> None:
    records, report = list(study.cases.values()), study.report
    falling = [record for record in records if record["falls"]]
    if USUAL_WITHIN in report["accuracy"] and not study.has_learned:
        report["verdict"] = "not learned"
    elif not falling and could_be_a_shortcut(report["accuracy"], study.condition.stepwise):
        report["verdict"] = "inconclusive"
    elif not cases_of(study.condition.split):
        report["verdict"] = "nothing held out"
    elif not falling:
        is_open = not records or any(record["too_few_problems"] for record in records)
        report["verdict"] = "inconclusive" if is_open else "no failure"
    else:
        for record in falling:
            recovery, mistakes = record.get("repair"), record.get("mistakes")
            is_elsewhere = mistakes and mistakes["mostly_elsewhere"]
            evidence = record.get("wrong_token") or (None if is_elsewhere else recovery)
            record["verdict"] = verdict_of(evidence) if evidence else "not localised"
        verdicts = {record["verdict"] for record in falling}
        report["verdict"] = verdicts.pop() if len(verdicts) == 1 else "mixed"


#: These find what fails and why.
FIRST_STEPS = (
    measure_accuracy,
    count_mistakes,
    compare_attention,
    patch_from_naked_singles,
    trace_wrong_tokens,
    follow_the_digit,
    explain_worst_case,
    reach_verdict,
    compare_prompts,
)
#: These change neither the verdict nor the headline.
LATER_STEPS = (
    score_other_tasks,
    explain_other_cases,
    check_components,
    patch_in_reverse,
    compare_layouts,
    ablate_heads,
    find_circuit,
    edit_weights,
)
