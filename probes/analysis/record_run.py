"""Record finished runs in results/runs/, and with --ship put their float16 weights in the package.

A shipped model's scores are measured again on the weights as stored.
"""

import argparse
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from sudoku_interp import HookedSudokuTransformer, evaluate
from sudoku_interp.storage.files import flat_json
from sudoku_interp.storage.shipped import FOLDER
from sudoku_interp.training.folder import RunFolder

RESULTS = Path(__file__).parent.parent / "results" / "runs"


def record(run: Path, ship: bool) -> None:
    model = HookedSudokuTransformer.from_pretrained(run, fold_ln=False, device="cpu")
    source = model.provenance
    if source is None or not source.scores:
        raise SystemExit(f"{run} has not finished.")
    name = Path(source.recipe["name"]) / f"{source.condition.name}-seed{source.seed}"
    if ship:
        with TemporaryDirectory() as scratch:
            model.save(Path(scratch) / "half", half=True)
            stored = HookedSudokuTransformer.from_pretrained(Path(scratch) / "half", device="cpu")
        model.provenance = source = replace(source, scores=evaluate(stored).scores)
        model.save(FOLDER / f"{name}.safetensors", half=True)

    content = {**asdict(source), "shipped": ship, "curve": RunFolder(run).curve()}
    path = RESULTS / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(flat_json(content) + "\n")
    print(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--ship", action="store_true")
    args = parser.parse_args()
    for folder in args.runs:
        record(folder, args.ship)
