"""The probes that a sweep file can name. Each takes a model and plain options."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from sudoku_interp.engine.result import Result
from sudoku_interp.methods.attention_patterns import attention_patterns
from sudoku_interp.methods.cross_task_patching import patch_layouts, patch_naked_into_hidden
from sudoku_interp.methods.digit_rotation import digit_rotation
from sudoku_interp.methods.evaluation import evaluate
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.record import condition_of
from sudoku_interp.report.localise import localise
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.tasks.generate import hidden_singles
from sudoku_interp.tasks.twins import Twins, make_twins

Grids = Sequence[Grid] | None


def _on_twins(probe: Callable[[HookedSudokuTransformer, Twins], Result]) -> Callable[..., Result]:
    def run(
        model: HookedSudokuTransformer,
        n: int = 64,
        digit: int | None = None,
        line: int = 1,
        puzzles: Grids = None,
        sample_seed: int = 0,
    ) -> Result:
        """Twins of one candidate digit, or else of whatever the model's condition holds out."""
        scope = condition_of(model).split.held_out if digit is None else None
        twins = make_twins(n, scope, line=line, puzzles=puzzles, seed=sample_seed)
        return probe(model, twins if digit is None else twins.with_digit(digit))

    return run


def _rotation(model: HookedSudokuTransformer, n: int = 100, sample_seed: int = 0) -> Result:
    problems = hidden_singles(n, seed=sample_seed, steps=condition_of(model).stepwise)
    return digit_rotation(model, problems, seed=sample_seed)


def _localise(
    model: HookedSudokuTransformer,
    out: Path,
    n_twins: int | None = None,
    puzzles: Grids = None,
    sample_seed: int = 0,
) -> pd.DataFrame:
    diagnosis = localise(model, puzzles, n_twins=n_twins, sample_seed=sample_seed)
    diagnosis.save(out, overwrite=True)
    rows = [
        {
            "case": case["name"],
            "final_answer": case["final_answer"] and case["final_answer"]["value"],
            "whole_sequence": case["whole_sequence"]["value"],
            "fails": case["fails"],
            "verdict": case.get("verdict"),
        }
        for case in diagnosis.report["cases"]
    ]
    return pd.DataFrame(rows or [{}]).assign(model_verdict=diagnosis.verdict)


PROBES: dict[str, Callable[..., Any]] = {
    "evaluate": evaluate,
    "localise": _localise,
    "attention": _on_twins(attention_patterns),
    "patching": _on_twins(patch_naked_into_hidden),
    "layouts": _on_twins(patch_layouts),
    "rotation": _rotation,
}
