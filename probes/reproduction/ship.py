"""Put finished runs in the data package in float16, and add them to the index of shipped models.

A model's scores are measured again on the weights as stored.
"""

import argparse
from dataclasses import asdict, replace
from pathlib import Path

import sudoku_interp as si
from sudoku_interp.storage.files import flat_json, write_bytes
from sudoku_interp.storage.model_index import INDEX_FILE, model_index

DATA_PACKAGE = Path(__file__).parents[2] / "models" / "sudoku_interp_models"


def ship(run: Path, folder: Path, index: dict[str, dict]) -> None:
    model = si.HookedSudokuTransformer.from_pretrained(run, fold_ln=False)
    source = model.provenance
    if source is None or not source.scores:
        raise SystemExit(f"{run} has not finished.")
    name = f"{source.recipe['name']}/{source.condition.name}-seed{source.seed}"
    if name in index:
        raise SystemExit(f"{name} is shipped already, and a shipped model never changes.")
    path = folder / f"{name}.safetensors"
    model.save(path, half=True)
    stored = si.HookedSudokuTransformer.from_pretrained(path)
    model.provenance = replace(source, scores=si.evaluate(stored).scores)
    model.save(path, half=True, overwrite=True)
    index[name] = asdict(model.provenance)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    index = dict(model_index())
    for run in parser.parse_args().runs:
        ship(run, DATA_PACKAGE, index)
        write_bytes(INDEX_FILE, f"{flat_json(dict(sorted(index.items())))}\n".encode())


if __name__ == "__main__":
    main()
