"""Do a Hidden Single and a Naked Single carry the digit in the same subspace?"""

from pathlib import Path

import pandas as pd
from common import run_on_each

import sudoku_interp as si

#: Written before any two of these subspaces had been compared.
PREDICTIONS = {
    "shared": "In every model the two subspaces overlap by more than a half, where chance is 2%.",
    "overlap": "Over all shipped digits models, the overlap predicts held-out accuracy "
    "(Spearman's correlation is 0.5 or more).",
    "transfer": "So does the interchange accuracy of the Naked Single's subspace on held-out "
    "Hidden Singles.",
}
SITE = si.Site("resid_pre", 1, "text")


def measure(
    model: si.HookedSudokuTransformer, out: Path, n: int = 320, seed: int = 0
) -> pd.DataFrame:
    """Fit a subspace on each task's trained digits, and test both on fresh puzzles."""
    record = model.provenance
    if (
        not record
        or not record.condition.split.held_out_digits
        or not record.condition.has_subtasks
    ):
        raise si.InputError("this model has no held-out digits, or no Naked Singles.")
    split, layout = record.condition.split, record.condition.naked_layout
    trained = si.hidden_singles(5 * n + 400, split.trained, seed=seed, pool="train")
    fresh, held_out = (
        si.hidden_singles(2 * n + 400, scope, seed=seed)
        for scope in (split.trained, split.held_out)
    )

    def pairs(problems: si.Problems, count: int, is_naked: bool = False) -> si.Counterfactuals:
        if is_naked:
            lines = problems.cells[:, : record.condition.naked_lines]
            problems = si.Problems.about_cells(layout, problems.grids, problems.digits, lines)
        return si.make_counterfactuals("candidate", problems, count, seed=seed)

    size = max(8, 3 * n // 10)
    tests = {"hidden": pairs(fresh, size), "naked": pairs(fresh, size, True)}
    more = {"held out": pairs(held_out, size)}
    # Four trained digits differ in three dimensions.
    rank = len(split.trained.digits) - 1
    found = {
        task: si.find_subspace(
            model,
            SITE,
            pairs(trained, n, task == "naked"),
            tests | more if task == "naked" else tests,
            rank=rank,
            epochs=12,
            random_weights=False,
            seed=seed + index,
        )
        for index, task in enumerate(tests)
    }
    row = {"held_out": record.scores["held_out"]["whole_sequence"]}
    row |= found["hidden"].overlap(found["naked"])
    for task, result in found.items():
        accuracy = result.to_frame().set_index(["patch", "test"])["accuracy"]
        row |= {f"{task} on {test}": accuracy["learned subspace", test] for test in result.tests}
    row["random on hidden"] = accuracy["random subspace", "hidden"]
    return pd.DataFrame([row])


if __name__ == "__main__":
    run_on_each(measure)
