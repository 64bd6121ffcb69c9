"""Try a change to a recipe on a pilot seed, and record the trial in results/pilots/.

    python tools/pilot.py wide digits-unpadded 100 d_model=192 --give-up 600

A trial that is given up, or sent SIGTERM, is recorded too.
Seconds are this process's processor time.
"""

import argparse
import signal
import time
from ast import literal_eval
from dataclasses import asdict, replace
from pathlib import Path
from threading import Event
from typing import Any

import torch

from sudoku_interp import CONDITIONS, RECIPES
from sudoku_interp.interp.diagnosis.mistakes import first_mistakes
from sudoku_interp.model.scoring import HELD_OUT, WITHIN, generated_sets, score_sets
from sudoku_interp.storage.files import flat_json
from sudoku_interp.training.settings import Settings, best_precision
from sudoku_interp.training.trainer import Trainer

FIRST_PILOT_SEED = 100
TEST_SIZE = 1000


def trial(settings: Settings, give_up: float, keep: Path | None) -> dict[str, Any]:
    start, curve = time.process_time(), []
    trainer = Trainer(settings, torch.device("cpu"))
    stopped = Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    while trainer.done < trainer.total:
        trainer.update()
        if trainer.validation_due:
            entry, seconds = trainer.validate(), round(time.process_time() - start)
            losses = {f"{task} loss": round(loss, 4) for task, loss in entry["loss"].items()}
            scores = {name: s["whole_sequence"] for name, s in entry["validation"].items()}
            curve.append({"update": trainer.done, "seconds": seconds, **losses, **scores})
            print(*curve[-1].values(), flush=True)
            if stopped.is_set() or (seconds > give_up and scores[WITHIN] < 0.7):
                break
    record: dict[str, Any] = {
        "finished": trainer.done == trainer.total,
        "updates": trainer.done,
        "seconds": curve[-1]["seconds"],
        "curve": {key: [point.get(key) for point in curve] for key in curve[-1]},
    }
    if record["finished"]:
        # The test pool is kept for the frozen recipe.
        sets = generated_sets(settings.condition, TEST_SIZE, seed=1, pool="validation")
        scores = score_sets(trainer.model.eval(), sets)
        shown = [key for key in scores if "/" not in key or key.startswith(f"{HELD_OUT}/digit")]
        record["scores"] = {key: scores[key] for key in shown}
        if HELD_OUT in sets:
            record["held_out_mistakes"] = first_mistakes(trainer.model, sets[HELD_OUT][:256])
        if keep:
            trainer.described(scores).save(keep, overwrite=True)
    return record


def parse(change: str) -> tuple[str, Any]:
    key, _, value = change.partition("=")
    try:
        return key, literal_eval(value)
    except ValueError:
        return key, value


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a name for the changed recipe")
    parser.add_argument("condition", choices=CONDITIONS)
    parser.add_argument("seed", type=int)
    parser.add_argument("changes", nargs="*", type=parse, metavar="FIELD=VALUE")
    parser.add_argument("--base", choices=RECIPES, default="fast-1")
    parser.add_argument(
        "--give-up", type=float, default=1800, help="seconds allowed for leaving the plateau"
    )
    parser.add_argument("--precision", default=best_precision(torch.device("cpu")))
    parser.add_argument("--keep", type=Path, help="a folder for the trained model")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "results/pilots")
    args = parser.parse_args()
    if args.seed < FIRST_PILOT_SEED:
        parser.error(f"pilot seeds start at {FIRST_PILOT_SEED}.")
    recipe = replace(RECIPES[args.base], name=args.name, **dict(args.changes))
    stem = f"{args.name}-{args.condition}-seed{args.seed}"
    settings = Settings(CONDITIONS[args.condition], recipe, args.seed, args.precision)
    found = trial(settings, args.give_up, args.keep and args.keep / f"{stem}.safetensors")
    run = {"condition": args.condition, "seed": args.seed, "precision": args.precision}
    content = {**run, "recipe": asdict(recipe), **found}
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / f"{stem}.json").write_text(flat_json(content) + "\n")
