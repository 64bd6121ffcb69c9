"""Write finished runs as float16 checkpoints, with their scores measured again on those weights."""

import argparse
from dataclasses import replace
from pathlib import Path

import sudoku_interp as si


def ship(run: Path, folder: Path) -> Path:
    model = si.HookedSudokuTransformer.from_pretrained(run, fold_ln=False)
    source = model.provenance
    if source is None or not source.scores:
        raise SystemExit(f"{run} has not finished.")
    path = folder / source.recipe["name"] / f"{source.condition.name}-seed{source.seed}.safetensors"
    model.save(path, half=True)
    stored = si.HookedSudokuTransformer.from_pretrained(path)
    model.provenance = replace(source, scores=si.evaluate(stored).scores)
    model.save(path, half=True, overwrite=True)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--to", type=Path, required=True, help="it has a folder for each recipe")
    args = parser.parse_args()
    for each in args.runs:
        print(ship(each, args.to))
