"""Experiment 7. Can the failure be mended without training?

The edited model is saved, loaded again, and scored on test puzzles, which had no part in the edit.
The control edits the last layer alone, where it is too late to fetch the digit for a search.
"""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from common import run_on_each
from findings import Findings, Model

import sudoku_interp as si


def measure(
    model: Model,
    out: Path,
    n: int = 2000,
    sample_seed: int = 0,
    puzzles: Sequence[si.Grid] | None = None,
) -> pd.DataFrame:
    found, versions = Findings(model), {"before": model}
    for name, layers in (("after", None), ("last layer only", [model.cfg.n_layers - 1])):
        try:
            edited = si.repair(model, layers=layers, n=min(256, max(8, n)), sample_seed=sample_seed)
        except si.InputError as error:
            edited = model
            found.add(f"no edit, {name}", str(error), None)
        edited.save(path := out / f"{name.replace(' ', '-')}.safetensors", overwrite=True)
        versions[name] = Model.from_pretrained(path, device=model.device)
        for edit in edited.provenance.edits if edited.provenance else []:
            found.add(f"edits, {name}", edit, None)
    for name, version in versions.items():
        found.accuracy(name, si.evaluate(version, n=n, sample_seed=sample_seed).scores)
        if puzzles and name != "last layer only":
            scores = si.evaluate(version, puzzles, n=n, sample_seed=sample_seed).scores
            found.accuracy(f"{name}, given puzzles", scores)
    found.draw(out / "repair.png")
    return found.frame()


if __name__ == "__main__":
    run_on_each(measure)
