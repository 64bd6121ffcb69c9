"""`train`: start a run, or resume it."""

import math
import time
from dataclasses import replace
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from sudoku_interp.errors import InputError, check_float, check_int, printable
from sudoku_interp.model.devices import Device, device_name, resolve_device
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.modes import own_modes
from sudoku_interp.model.scoring import score_sets
from sudoku_interp.storage.files import PathLike, write_bytes
from sudoku_interp.sudoku.sampling import Pool
from sudoku_interp.tasks.conditions import STRICT_SETS, Condition, get_condition
from sudoku_interp.training.folder import RunFolder
from sudoku_interp.training.recipes import Recipe, get_recipe
from sudoku_interp.training.settings import Precision, Settings, best_precision
from sudoku_interp.training.start import starting_model
from sudoku_interp.training.trainer import Trainer

_SAVE_SECONDS = 30


def train(
    condition: str | Condition,
    out: PathLike,
    *,
    recipe: str | Recipe = "fast",
    seed: int = 0,
    steps: int | None = None,
    snapshot_every: int | None = None,
    precision: Precision | None = None,
    device: Device = None,
    progress: bool = True,
    compiled: bool | None = None,
    pool: Pool = "test",
    start: HookedSudokuTransformer | PathLike | None = None,
    data_seed: int | None = None,
    minutes: float | None = None,
) -> HookedSudokuTransformer:
    """Train a model in the folder `out`, and return it as `from_pretrained(out)` would.

    The same call again resumes. On the same CPU and threads it does so bit for bit, and on a GPU
    only up to rounding. `steps` sets an exact number of updates; a larger one trains a run on,
    keeping its finished model as a snapshot. By default, updates are `compiled` on a GPU in runs
    of 20,000 or more, and a resumed run keeps its choice. The final scores are on problems from
    `pool`: use "validation" while you choose a recipe. `start` is a model, or the name or path of
    one, whose weights the run begins from; the recipe must be of its size. What that model has
    seen does not count as held out. `seed` draws the first weights and the data. Given a
    `data_seed`, that draws the problems, their order and the dropout. After `minutes`, the run
    saves and returns its model as it stands. An unfinished model's `provenance.scores` is empty.

    A run saves at each validation and every 30 seconds. Its state records the device, updates and
    seconds of each process that worked on it. A folder that holds other settings, or that has
    another writer, is refused. Training uses bfloat16 autocast where the hardware has it, and
    float32 elsewhere; `precision` sets that for a new run. A CPU and a GPU draw different dropout
    masks.

    On a GPU, the forward and backward passes are captured once as a CUDA graph, unless the model
    has changed code or a position scheme of your own. Compiling takes about half a minute; if it
    fails, training warns and goes on uncompiled. Attention never uses cuDNN, some of whose kernels
    round the dropout rate. On a CPU that rate is rounded to a multiple of 1/65,536.
    """
    deadline = deadline_after(minutes)
    target, folder = resolve_device(device), RunFolder(out)
    if snapshot_every is not None:
        check_int("snapshot_every", snapshot_every, 1)
    # A stored run wins wherever the call leaves a choice open: "fast" may have moved on since.
    earlier = folder.read_settings()
    if earlier and recipe in (earlier.recipe.name, earlier.recipe.name.rpartition("-")[0]):
        recipe = earlier.recipe
    precision = precision or (earlier.precision if earlier else best_precision(target))
    first = None if start is None else starting_model(start, get_recipe(recipe).name)
    digest = first._digest()[:12] if first else earlier.start if earlier else None
    wanted = Settings(
        get_condition(condition),
        get_recipe(recipe),
        seed,
        precision,
        steps,
        pool,
        digest,
        data_seed,
    )

    with folder.claimed(), own_modes(target, grad=True):
        if stored := folder.read_settings():
            _check_resumable(stored, wanted, folder)
            folder.require_own_files(stored)
        if wanted != stored or not _is_complete(folder, wanted):
            trainer = Trainer(
                wanted, target, _compiles(wanted, target, folder) if compiled is None else compiled
            )
            if first:
                trainer.begin_from(first)
            elif wanted.start and not folder.state_file.exists():
                raise InputError(f"{folder.path} has saved nothing yet. Give its `start` again.")
            _resume(trainer, folder, stored)
            _run(trainer, folder, snapshot_every, progress, deadline)
    return HookedSudokuTransformer.from_pretrained(folder.path, device=target)


def deadline_after(minutes: float | None) -> float:
    """Return the reading of `time.monotonic` at which a call with this time limit stops."""
    if minutes is None:
        return math.inf
    check_float("minutes", minutes, 0)
    return time.monotonic() + 60 * minutes


def _compiles(settings: Settings, device: torch.device, folder: RunFolder) -> bool:
    """Compiled updates draw other dropout masks, so a run stays as it was on the same hardware."""
    stints = folder.stints()
    if stints and stints[-1]["device"] == device_name(device):
        return stints[-1]["compiled"]
    return device.type == "cuda" and settings.repays_compiling


def _check_resumable(stored: Settings, wanted: Settings, folder: RunFolder) -> None:
    longer = wanted.steps is not None and wanted.steps > stored.planned
    if differences := stored.differences(replace(wanted, steps=stored.steps) if longer else wanted):
        raise InputError(
            f"{folder.path} holds a run whose {'; '.join(differences)}. "
            "Repeat its settings to resume it, or name a new folder."
        )


def _is_complete(folder: RunFolder, settings: Settings) -> bool:
    return (folder.finished_at() or 0) >= settings.planned


def _resume(trainer: Trainer, folder: RunFolder, stored: Settings | None) -> None:
    settings = trainer.settings
    folder.restore(trainer)
    if settings.steps is not None:
        trainer.extra = 0
        if trainer.done > settings.steps:
            raise InputError(f"{folder.path} has had {trainer.done} updates already.")
    if finished := folder.finished_at():
        write_bytes(folder.snapshot_file(finished), folder.model_file.read_bytes())
    if settings != stored:
        folder.write_settings(settings)


def _progress_line(entry: dict[str, Any]) -> str:
    scores = entry["validation"]
    strict = [
        f"{name} {scores[name]['final_answer']:.0%}" for name in STRICT_SETS if name in scores
    ]
    rest = [f"{k} {v['whole_sequence']:.0%}" for k, v in scores.items() if k not in STRICT_SETS]
    return (
        f"update {entry['update']}: loss {sum(entry['loss'].values()):.4f}; "
        f"strict final answers: {', '.join(strict) or 'none'}; whole sequences: {', '.join(rest)}"
    )


def _run(
    trainer: Trainer, folder: RunFolder, snapshot_every: int | None, progress: bool, deadline: float
) -> None:
    settings = trainer.settings
    console = Console(stderr=True, quiet=not progress, markup=False, emoji=False)
    label = TextColumn("{task.description}", markup=False)
    columns = (
        label,
        *Progress.get_default_columns()[1:],
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    name = printable(f"{settings.condition.name} seed {settings.seed}")
    if trainer.done:
        console.print(f"Resuming {name} from update {trainer.done}.", highlight=False)
    # Drawing the bar takes time even where a log file would never show it.
    is_shown = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, disable=not progress, auto_refresh=is_shown) as bar:
        task = bar.add_task(name, total=trainer.total, completed=trainer.done)
        saved = time.monotonic()
        while trainer.done < trainer.total and time.monotonic() < deadline:
            trainer.update()
            if snapshot_every and trainer.done % snapshot_every == 0:
                trainer.described().save(folder.snapshot_file(trainer.done), overwrite=True)
            if validated := trainer.validation_due:
                console.print(_progress_line(trainer.validate()), highlight=False, soft_wrap=True)
            if validated or time.monotonic() - saved > _SAVE_SECONDS:
                folder.save(trainer)
                saved = time.monotonic()
            bar.update(task, completed=trainer.done, total=trainer.total)
    if time.monotonic() >= deadline:
        folder.save(trainer)
        return
    size = settings.recipe.test_size
    console.print(f"Scoring on {size} {settings.pool} problems a set.", highlight=False)
    folder.save(trainer, score_sets(trainer.model.eval(), settings.final_sets(trainer.held_out)))
