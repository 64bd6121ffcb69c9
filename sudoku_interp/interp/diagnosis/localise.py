"""Run the probes that apply to a model, and record what they found."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sudoku_interp.errors import check_int
from sudoku_interp.interp.attention import attention_patterns, figure_2
from sudoku_interp.interp.circuit import trace_circuit
from sudoku_interp.interp.diagnosis import components
from sudoku_interp.interp.diagnosis.cases import LEARNED, Case, cases_of
from sudoku_interp.interp.diagnosis.finding import write_finding
from sudoku_interp.interp.diagnosis.mistakes import first_mistakes
from sudoku_interp.interp.diagnosis.report import Diagnosis
from sudoku_interp.interp.diagnosis.route import describe_route, in_turns
from sudoku_interp.interp.diagnosis.shift import attention_shift
from sudoku_interp.interp.diagnosis.sources import make_sources
from sudoku_interp.interp.evaluation import condition_of, evaluate
from sudoku_interp.interp.exploration import explore
from sudoku_interp.interp.hypotheses import weigh_hypotheses
from sudoku_interp.interp.mending.repair import best_edit, why_not_repair
from sudoku_interp.interp.patch_result import PatchResult
from sudoku_interp.interp.result import Result
from sudoku_interp.interp.rotation import RotationResult, digit_rotation
from sudoku_interp.interp.statistics import as_estimate, is_clear, mean_interval
from sudoku_interp.interp.transfer import patch_layouts, patch_naked_into_hidden
from sudoku_interp.interp.twins import NoTwinsError
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.scoring import WITHIN, Scores, stack_grids
from sudoku_interp.sudoku.grid import Grid

#: Twins in a sweep, and problems in a test set.
_TWINS, _PROBLEMS = 32, 2000
#: On a CPU, twins times a model's weights times the root of its heads stay under this.
_CPU_WORK = 20_000_000
_HYPOTHESES, _CIRCUIT, _EDIT = "the four hypotheses", "the circuit", "an edit of the weights"
_NAKED, _LAYOUTS = "patching from a Naked Single", "patching between Naked Single layouts"


def localise(
    model: HookedSudokuTransformer,
    puzzles: Sequence[Grid] | None = None,
    *,
    n_twins: int | None = None,
    sample_seed: int = 0,
    progress: Callable[[str], None] | None = None,
    thorough: bool = False,
) -> Diagnosis:
    """Find where a model's accuracy falls, where its attention strays, and what repairs it.

    `n_twins` is the size of each patching sweep, and the other samples scale with it. The default
    is 32, and fewer on a CPU unless `thorough`, which also searches longer for the circuit and the
    edit. `progress` is told each step as it starts.
    """
    model.require_eval("localise")
    if n_twins is None:
        size = sum(weight.numel() for weight in model.parameters()) * model.cfg.n_heads**0.5
        is_hurried = model.device.type == "cpu" and not thorough
        n_twins = min(_TWINS, max(6, round(_CPU_WORK / size))) if is_hurried else _TWINS
    check_int("the number of twins", n_twins, 2)
    check_int("the sample seed", sample_seed, 0)
    tell = progress or (lambda step: None)
    return _Study(model, puzzles, n_twins, sample_seed, tell, thorough).run()


class _Study:
    def __init__(
        self,
        model: HookedSudokuTransformer,
        puzzles: Sequence[Grid] | None,
        n: int,
        seed: int,
        progress: Callable[[str], None],
        thorough: bool,
    ) -> None:
        self.thorough = thorough
        self.model, self.puzzles, self.n, self.seed, self.progress = (
            model,
            puzzles,
            n,
            seed,
            progress,
        )
        self.condition, self.sources = condition_of(model), make_sources(puzzles, seed)
        self.results: dict[str, Result] = {}
        self.skipped: list[dict[str, str]] = []

    def run(self) -> Diagnosis:
        self.progress("accuracy")
        n_problems = _PROBLEMS * min(self.n, _TWINS) // _TWINS
        evaluation = evaluate(self.model, self.puzzles, n=n_problems, sample_seed=self.seed)
        self.results["accuracy"], scores = evaluation, evaluation.scores
        is_learned = WITHIN in scores and scores[WITHIN]["whole_sequence"] >= LEARNED
        measured = {case: case.accuracy(scores) for case in cases_of(self.condition.split)}
        found = {case: entry for case, entry in measured.items() if entry}
        cases = sorted(found, key=lambda case: found[case]["whole_sequence"]["value"])
        falling = [case for case in cases if is_learned and found[case]["falls"]]
        worst = cases[0] if cases else None

        for case in falling:
            problems = case.problems(self.sources.confirm, 10 * self.n, self.condition.stepwise)
            found[case]["mistakes"] = (
                first_mistakes(self.model, problems) if len(problems) else None
            )
        self._try("attention on twins", partial(self._pictures, worst))
        for case in falling or cases[:1] if self.condition.stepwise else []:
            found[case]["attention"] = self._try(
                f"attention for {case.name}", partial(self._shift, case)
            )
        layouts = None
        if reason := self._why_not_patch(worst):
            self.skipped += [{"probe": probe, "reason": reason} for probe in (_NAKED, _LAYOUTS)]
        elif worst:
            for case in falling or [worst]:
                repair = partial(self._repair, case, search=case in falling)
                found[case]["repair"] = self._try(f"{_NAKED} for {case.name}", repair)
            layouts = self._try(_LAYOUTS, partial(self._layouts, worst))
        rotation = self._try("digit rotation", self._rotation)
        circuit = edit = None
        if falling and self.condition.stepwise:
            for case in falling if self.condition.has_subtasks else []:
                if case.digit:
                    weigh = partial(self._hypotheses, case, case.digit)
                    found[case]["hypotheses"] = self._try(f"{_HYPOTHESES} for {case.name}", weigh)
            circuit = self._try(_CIRCUIT, partial(self._circuit, falling[0]))
        if falling and (reason := why_not_repair(self.model)):
            self.skipped.append({"probe": _EDIT, "reason": reason})
        elif falling:
            edit = self._try(_EDIT, partial(self._edit, scores, n_problems))

        provenance = self.model.provenance
        report = {
            "model": {
                "name": str(provenance or "a model with no training record"),
                "condition": self.condition.name,
                "seed": provenance and provenance.seed,
                "recipe": provenance and provenance.recipe.get("name"),
                "updates": provenance and provenance.updates,
                "split": self.condition.split.kind,
                "held_out": str(self.condition.split),
            },
            "puzzles": {
                "given": None if self.puzzles is None else len(stack_grids(self.puzzles)),
                "use": self.sources.description,
                "sample_seed": self.seed,
                "n_twins": self.n,
            },
            "accuracy": scores,
            "cases": [found[case] for case in cases],
            "layouts": layouts,
            "rotation": rotation,
            "circuit": circuit,
            "edit": edit,
            "skipped": self.skipped,
        }
        verdict = self._verdict(scores, is_learned, list(found.values()), len(measured))
        report = {"verdict": verdict, **report}
        return Diagnosis({"finding": write_finding(report), **report}, self.results)

    def _try(self, probe: str, step: Callable[[], Any]) -> Any:
        self.progress(probe)
        try:
            return step()
        except NoTwinsError as error:
            self.skipped.append({"probe": probe, "reason": str(error).rstrip(".")})
            return None

    def _why_not_patch(self, worst: Case | None) -> str | None:
        if not self.condition.has_subtasks:
            return "this model was never trained on Naked Singles"
        if not self.condition.stepwise:
            return "a direct answer has no lines to patch"
        return None if worst else "there are no held-out problems, so no gap to recover"

    def _verdict(self, scores: dict, is_learned: bool, cases: list[dict], expected: int) -> str:
        if WITHIN in scores and not is_learned:
            return "not learned"
        if not expected:
            return "nothing held out"
        falling = [case for case in cases if case["falls"]]
        if not falling:
            is_open = not cases or any(case["too_few_problems"] for case in cases)
            return "inconclusive" if is_open else "no failure"
        for case in falling:
            applies = case.get("repair") and not (case["mistakes"] or {}).get("mostly_elsewhere")
            case["verdict"] = components.verdict(case["repair"]) if applies else "not localised"
        verdicts = {case["verdict"] for case in falling}
        return verdicts.pop() if len(verdicts) == 1 else "mixed"

    def _pictures(self, worst: Case | None) -> None:
        source = self.sources.confirm
        if not self.condition.stepwise:
            problems = source.problems(4 * self.n, None, steps=False)
            self.results["figure-2"] = figure_2(self.model, problems[0])
            self.results["explorer"] = explore(self.model, problems[0])
            self.results["attention"] = attention_patterns(self.model, problems)
            return
        if worst is None:
            twins, shown = source.twins(4 * self.n, None, None), 0
            self.results["attention"] = attention_patterns(self.model, twins)
        else:
            twins, within = worst.twins(source, 4 * self.n, None)
            trained = attention_patterns(self.model, in_turns(within))
            held_out = attention_patterns(self.model, twins)
            self.results |= {"attention": trained, "attention-held-out": held_out}
            layer = trained.blocker_layer
            lost = trained.on_blockers(layer) - held_out.on_blockers(layer)
            shown = int(np.argsort(lost)[int(0.9 * len(lost))]) if worst.digit else 0
        self.results["figure-2"] = figure_2(self.model, twins[shown])
        self.results["explorer"] = explore(self.model, twins.blocked[shown])

    def _shift(self, case: Case) -> dict[str, Any]:
        choose = case.twins(self.sources.choose, 2 * self.n, None)
        return attention_shift(
            self.model, choose, case.twins(self.sources.confirm, 4 * self.n, None)
        )

    def _repair(self, case: Case, search: bool) -> dict[str, Any] | None:
        model, confirm = self.model, self.sources.confirm
        twins, within = sides = case.twins(self.sources.choose, self.n, 1)
        sweep = patch_naked_into_hidden(model, twins, reference=within)
        self.results[case.sweep] = sweep
        if not search:
            return None
        if sweep.gap[0].mean() < 0 or not is_clear(sweep.gap[0], sweep.puzzles):
            gap = as_estimate(mean_interval(sweep.gap[0], sweep.puzzles))
            return {"gap": gap, "recovery": None}
        rng = np.random.default_rng((self.seed, 12))
        chosen = components.choose_components(model, sweep, sides)
        fresh = [case.twins(confirm, 3 * self.n, line) for line in (1, None)]
        entry = components.confirm_components(model, chosen, sweep, fresh[0], fresh[1], rng)
        problems = case.problems(confirm, 10 * self.n)
        entry["with_strangers"] = components.accuracy_with_strangers(model, chosen, problems, rng)
        return entry

    def _layouts(self, case: Case) -> list[dict[str, Any]]:
        twins, within = case.twins(self.sources.choose, max(2, self.n // 2), 1)
        entries = []
        for name, side in (("within", within[0]), ("held-out", twins)):
            sweep = self.results[f"layouts-{name}"] = patch_layouts(self.model, side)
            label = f"digit {side.blocked.digits[0]}" if case.digit else name
            entries.append({"twins": label, "held_out": name == "held-out", **_summary(sweep)})
        return entries

    def _hypotheses(self, case: Case, digit: int) -> list[dict[str, Any]]:
        twins = self.sources.choose.twins(max(2, self.n // 2), None, None)
        fresh = self.sources.confirm.twins(2 * self.n, None, None)
        result = weigh_hypotheses(self.model, twins, fresh, digit)
        self.results[case.hypotheses] = result
        return result.rows

    def _circuit(self, case: Case) -> dict[str, Any]:
        _, within = case.twins(self.sources.choose, self.n * (2 if self.thorough else 1), None)
        held_out, fresh = case.twins(self.sources.confirm, self.n, None)
        twins, steps = in_turns(within), 150 if self.thorough else min(50, 4 * self.n)
        if min(len(twins), len(held_out)) < 2:
            raise NoTwinsError("these grids hold fewer than two twins.")
        circuit = trace_circuit(self.model, twins, in_turns(fresh), steps=steps, seed=self.seed)
        self.results["circuit"] = circuit
        return {"case": case.name, **describe_route(self.model, circuit, in_turns(fresh), held_out)}

    def _edit(self, before: Scores, n_problems: int) -> dict[str, Any]:
        n = 256 if self.thorough else min(96, 8 * self.n)
        edited = best_edit(self.model, range(self.model.cfg.n_layers), n, self.seed)
        if edited is None or edited.provenance is None:
            return {"edits": [], "accuracy": before}
        after = evaluate(edited, self.puzzles, n=n_problems, sample_seed=self.seed)
        return {"edits": edited.provenance.edits, "accuracy": after.scores}

    def _rotation(self) -> dict[str, Any]:
        problems = self.sources.confirm.problems(
            self.n + self.n // 2, None, self.condition.stepwise
        )
        if len(problems) < 2:
            raise NoTwinsError("these grids hold fewer than two Hidden Single questions.")
        result = self.results["rotation"] = digit_rotation(self.model, problems, seed=self.seed)
        return _ablation_summary(result)


def _summary(sweep: PatchResult) -> dict[str, Any]:
    frame = sweep.to_frame()
    frame = frame[(frame["direction"] == sweep.directions[0]) & (frame["kind"] != "resid_pre")]
    best = frame.dropna(subset="repair").nlargest(3, "repair")
    return {
        "n": len(sweep.puzzles),
        "direction": sweep.directions[0],
        "trained_layout": as_estimate(mean_interval(sweep.donor[0], sweep.puzzles)),
        "other_layout": as_estimate(mean_interval(sweep.recipient[0], sweep.puzzles)),
        "best": [
            {"name": row[0], "recovery": as_estimate(row[1:])}
            for row in best[["site", "repair", "repair_low", "repair_high"]].to_numpy()
        ],
    }


def _ablation_summary(result: RotationResult) -> dict[str, Any]:
    return {
        "n": len(result.puzzles),
        "accuracy_by_digit": result.correct.mean(axis=-1).tolist(),
        "ablated_accuracy": {
            name: result.ablated_correct[index].mean(axis=-1).round(4).tolist()
            for index, name in enumerate(result.ablations)
        },
    }
