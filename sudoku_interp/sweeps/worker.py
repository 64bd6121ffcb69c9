"""The process that does one job: `python -m sudoku_interp.sweeps.worker ROOT NAME GPUS`.

GPUS is the job's share of one GPU, or 0 for the CPU.
"""

import inspect
import os
import runpy
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from sudoku_interp.errors import InputError
from sudoku_interp.registry import load_plugin
from sudoku_interp.storage import files
from sudoku_interp.sweeps.job import MODEL_INPUT, PUZZLES_INPUT, JobFiles, for_record


def _train(order: dict[str, Any], paths: JobFiles, device: str) -> dict[str, Any]:
    from sudoku_interp.diagnosis.mistakes import first_mistakes
    from sudoku_interp.methods.evaluation import Evaluation
    from sudoku_interp.tasks.conditions import USUAL_HELD_OUT, Condition
    from sudoku_interp.tasks.splits import Split
    from sudoku_interp.training.folder import RunFolder
    from sudoku_interp.training.recipes import Recipe
    from sudoku_interp.training.run import train

    given = dict(order["settings"])
    condition, recipe = Condition.from_dict(given.pop("condition")), Recipe(**given.pop("recipe"))
    given.pop("plugins", None)
    given["start"] = paths.inputs / MODEL_INPUT if given.get("start") else None
    options = {"snapshot_every": order["snapshot_every"], "device": device, **given}
    # Compiled updates are the slower ones on a CPU.
    options["compiled"] = order["compiled"] if device == "cuda" else None
    model = train(condition, paths.output, recipe=recipe, **options)
    folder = RunFolder(paths.output)
    source, settings = model.provenance, folder.read_settings()
    assert source is not None
    assert settings is not None
    scores, more = source.scores, {}
    held_out = source.experience.split if source.experience else Split()
    # A trial's weights are seldom kept, so its record holds whatever is asked of it later.
    if settings.pool == "validation" and USUAL_HELD_OUT in (sets := settings.final_sets(held_out)):
        more["held_out_mistakes"] = first_mistakes(model, sets[USUAL_HELD_OUT][:256])
    frame = Evaluation(scores, str(held_out)).to_frame()
    frame.insert(0, "precision", source.precision)
    frame.insert(0, "updates", source.updates)
    return {"columns": _columns(frame), "curve": folder.curve(), "stints": folder.stints(), **more}


def _probe(order: dict[str, Any], paths: JobFiles, device: str) -> dict[str, Any]:
    import pandas as pd

    from sudoku_interp.engine.result import Result
    from sudoku_interp.model.hooked import HookedSudokuTransformer
    from sudoku_interp.sudoku.files import read_grids
    from sudoku_interp.sweeps.probes import PROBES

    settings = order["settings"]
    file, _, name = settings["probe"].rpartition(":")
    sys.path.append(str(paths.inputs))
    probe = runpy.run_path(str(paths.inputs / file))[name] if file else PROBES[name]
    options = dict(settings["options"])
    if PUZZLES_INPUT in settings["files"]:
        options["puzzles"] = read_grids(paths.inputs / PUZZLES_INPUT)
    if "out" in inspect.signature(probe).parameters:
        paths.output.mkdir(parents=True, exist_ok=True)
        options["out"] = paths.output
    model = HookedSudokuTransformer.from_pretrained(paths.inputs / MODEL_INPUT, device=device)
    found = probe(model, **options)
    if isinstance(found, Result):
        found.save(paths.output / "result.safetensors", overwrite=True)
        found = found.to_frame()
    elif isinstance(found, dict):
        found = pd.DataFrame([found])
    if not isinstance(found, pd.DataFrame):
        raise InputError(
            f"a probe must return a result, a DataFrame or a dict, not a {type(found).__name__}."
        )
    return {"columns": _columns(found.reset_index() if any(found.index.names) else found)}


def _columns(frame: Any) -> dict[str, list[Any]]:
    cells = frame.astype(object).where(frame.notna(), None).to_numpy()
    return {
        str(name): [for_record(row[i]) for row in cells] for i, name in enumerate(frame.columns)
    }


def _die_with_parent() -> None:
    """The driver holds the other end of standard input, however it ends."""
    # On Windows, importing SciPy hangs while a thread reads standard input. So read a copy of it.
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)

    def wait() -> None:
        os.read(pipe, 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def do_job(paths: JobFiles, gpus: float) -> None:
    _die_with_parent()
    order = files.read_json(paths.order, "sweep-job")
    try:
        from sudoku_interp.model.memory import gpu_share

        for plugin in order.get("plugins", ()):
            load_plugin(paths.inputs / plugin)
        work = _train if order["kind"] == "train" else _probe
        with gpu_share(gpus or 1):
            outcome = work(order, paths, "cuda" if gpus else "cpu")
    except Exception as error:
        traceback.print_exc()
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        outcome = {"error": f"{kind}{error}"}
    files.write_json(paths.outcome, "sweep-job", {**order, **outcome})


if __name__ == "__main__":
    root, name, share = sys.argv[1:]
    do_job(JobFiles(Path(root), name), float(share))
