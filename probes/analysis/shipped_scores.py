"""Write `scores.json`, for the shipped models whose own files hold no strict scores."""

import sudoku_interp as si
from sudoku_interp.model.scoring import score_sets
from sudoku_interp.storage.checkpoints import LATER_SCORES
from sudoku_interp.storage.files import flat_json, read_arrays, write_bytes
from sudoku_interp.tasks.scored_sets import generated_sets


def main() -> None:
    scores = {}
    for shipped in si.shipped_models():
        stored = read_arrays(shipped.path, "checkpoint", header_only=True)[0]["provenance"]
        if "within" in stored["scores"]:
            continue
        model = si.HookedSudokuTransformer.from_pretrained(shipped.path)
        sets = generated_sets(shipped.provenance.condition, stored["scores"]["usual_within"]["n"])
        # The files of models with sorted labels hold scores under other draws of the labels.
        known = {} if model.cfg.positions.startswith("srl") else stored["scores"]
        new = score_sets(model, {name: some for name, some in sets.items() if name not in known})
        scores[f"{shipped.path.parent.name}/{shipped.path.stem}"] = new | known
        print(shipped.recipe, shipped.provenance, flush=True)
    write_bytes(LATER_SCORES, f"{flat_json(scores)}\n".encode())


if __name__ == "__main__":
    main()
