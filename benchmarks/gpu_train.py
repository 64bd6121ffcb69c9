"""Train or resume one `paper` run of the GPU job. When it ends, write its `record.json`."""

import argparse
from dataclasses import asdict, replace
from pathlib import Path

from gpu_files import write_file

import sudoku_interp as si
from sudoku_interp.storage.files import flat_json
from sudoku_interp.training.folder import RunFolder

#: The model keeps its size, so that a rehearsal's files are as large as the real ones.
_TINY = {
    **{"name": "rehearsal", "batch_size": 2, "hidden_singles": 100, "subtask_problems": 100},
    **{"updates": 400, "validate_every": 50, "validation_size": 2, "test_size": 4},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("condition")
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", required=True)
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    recipe = replace(si.RECIPES["paper"], **(_TINY if args.tiny else {}))  # type: ignore[arg-type]
    source = si.train(args.condition, args.out, recipe=recipe, device=args.device).provenance
    assert source is not None
    folder = RunFolder(args.out)
    if not (record := args.out / "record.json").exists():
        content = {**asdict(source), "stints": folder.stints(), "curve": folder.curve()}
        write_file(record, (flat_json(content) + "\n").encode())
