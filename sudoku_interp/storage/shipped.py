"""Find a model by its name: a shipped model or snapshot, a run folder or a file."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from sudoku_interp.errors import InputError, check_int, unknown
from sudoku_interp.storage.checkpoints import (
    MODEL_FILE,
    Provenance,
    provenance_from,
    read_checkpoint,
)
from sudoku_interp.storage.files import PathLike
from sudoku_interp.storage.model_index import model_folders, model_index
from sudoku_interp.tasks.conditions import CONDITIONS

if TYPE_CHECKING:
    import pandas as pd

SNAPSHOTS = Path(__file__).parent / "snapshots"


@dataclass(frozen=True)
class Shipped:
    provenance: Provenance

    @property
    def recipe(self) -> str:
        return str(self.provenance.recipe["name"])

    @property
    def is_installed(self) -> bool:
        return bool(self._files())

    @property
    def path(self) -> Path:
        """The checkpoint's file. Most are in the data package `sudoku-interp-models`."""
        if not (found := self._files()):
            raise InputError(
                f"{self.provenance} ({self.recipe}) is in the data package sudoku-interp-models, "
                "which is not installed or is out of date. In a clone of the project, run: "
                "pip install ./models"
            )
        return found[0]

    def _files(self) -> list[Path]:
        name = f"{self.provenance.condition.name}-seed{self.provenance.seed}.safetensors"
        return [
            path for folder in model_folders() if (path := folder / self.recipe / name).exists()
        ]


@cache
def shipped_models() -> tuple[Shipped, ...]:
    """Return the training record and the path of every model that the project ships."""
    found = [Shipped(provenance_from(record)) for record in model_index().values()]
    return tuple(
        sorted(found, key=lambda m: (m.recipe, m.provenance.condition.name, m.provenance.seed))
    )


def shipped_snapshots() -> "pd.DataFrame":
    """Return a row for each snapshot that comes with the package, in the order of training.

    A row's `condition`, `seed`, `recipe` and `update` are the arguments of `from_pretrained`.

    Ten ship for each of two `digits-unpadded` runs of `fast-2`, in float16. Seeds 5 and 9 were
    picked as the best and the worst of ten, and were trained again to keep snapshots. Their scores
    differ from their first runs', because rounding differs between processors and kernels.
    """
    # The command that lists the models starts sooner without pandas.
    import pandas as pd

    rows = [
        (record.condition.name, record.recipe["name"], record.seed, record.updates, path)
        for path in sorted(SNAPSHOTS.glob("*/*.safetensors"))
        if (record := read_checkpoint(path, header_only=True).provenance)
    ]
    return pd.DataFrame(rows, columns=["condition", "recipe", "seed", "update", "path"])


def run_snapshots(folder: PathLike) -> dict[int, Path]:
    """Return the files of a run folder's snapshots, by update."""
    paths = sorted((Path(folder).expanduser() / "snapshots").glob("update-*.safetensors"))
    if not paths:
        raise InputError(f"{folder} holds no snapshots. train(..., snapshot_every=N) keeps them.")
    records = {path: read_checkpoint(path, header_only=True).provenance for path in paths}
    return {record.updates: path for path, record in records.items() if record}


def locate_snapshot(model: PathLike, seed: int | None, recipe: str | None, update: int) -> Path:
    """Return the file of one snapshot of a shipped run, or of a run folder."""
    if isinstance(model, str) and model in CONDITIONS:
        table = shipped_snapshots()
        rows = table[(table["condition"] == model) & (table["seed"] == (seed or 0))]
        rows = rows[[recipe in (None, name, name.rpartition("-")[0]) for name in rows["recipe"]]]
        if not len(rows):
            runs = (f"{r.condition} seed {r.seed} ({r.recipe})" for r in table.itertuples())
            raise InputError(
                f"no snapshots of {model} seed {seed or 0} are shipped with that recipe. These "
                f"runs have some: {', '.join(dict.fromkeys(runs))}."
            )
        paths = dict(zip(rows["update"].tolist(), rows["path"], strict=True))
    elif seed is not None or recipe is not None:
        raise InputError(f"a seed or recipe picks among shipped models, but {model} is a path.")
    else:
        paths = run_snapshots(model)
    if check_int("update", update, 0) not in paths:
        raise InputError(f"this run has snapshots at updates {sorted(paths)}, not at {update}.")
    return Path(paths[update])


def find_shipped(name: str, recipe: str | None = None) -> list[Shipped]:
    """Every seed of a condition. A recipe without a version means its newest shipped version."""
    recipe = recipe or "fast"
    named = [model for model in shipped_models() if model.provenance.condition.name == name]
    matching = [m for m in named if recipe in (m.recipe, m.recipe.rpartition("-")[0])]
    if not matching:
        raise InputError(
            f"no {name} model with the {recipe!r} recipe is shipped. "
            "`sudoku-interp models` lists those that are, and "
            f"`sudoku-interp train {name} --out DIR` trains one."
        )
    newest = max(matching, key=lambda model: (len(model.recipe), model.recipe)).recipe
    return [model for model in matching if model.recipe == newest]


def refuse_two_meanings(name: str, path: Path) -> None:
    if path.is_file() or (path / MODEL_FILE).is_file():
        raise InputError(
            f"{name} names both a shipped model and the one at {path.resolve()}. Write ./{name} "
            "for that one, or give a seed or a recipe for the shipped one."
        )


def locate(model: PathLike, seed: int | None = None, recipe: str | None = None) -> Path:
    """The checkpoint file for a shipped name, a run folder or a file."""
    if isinstance(model, str) and model in CONDITIONS:
        try:
            seeds = {m.provenance.seed or 0: m for m in find_shipped(model, recipe)}
        except InputError:
            if not Path(model).exists():
                raise
        else:
            if seed is None and recipe is None:
                refuse_two_meanings(model, Path(model))
            if (seed or 0) not in seeds:
                raise InputError(f"{model} is shipped with seeds {sorted(seeds)}, not {seed!r}.")
            return seeds[seed or 0].path
    path = Path(model).expanduser()
    if not path.exists():
        if isinstance(model, str) and path.name == model and not path.suffix:
            names = sorted({m.provenance.condition.name for m in shipped_models()})
            raise InputError(f"{unknown('model', model, names)} Or give a path that exists.")
        raise InputError(f"there is no model at {path}.")
    if seed is not None or recipe is not None:
        raise InputError(f"a seed or recipe picks among shipped models, but {path} is a path.")
    if path.is_dir() and not (path / MODEL_FILE).exists():
        raise InputError(f"{path} holds no {MODEL_FILE}: it is not a run that has saved a model.")
    return path / MODEL_FILE if path.is_dir() else path


def locate_start(start: PathLike, recipe: str, path: PathLike) -> Path:
    """Return the checkpoint that a run starts from. `path` is what `start` means as a path.

    A shipped name means the model of the run's own recipe if there is one, since sizes must match.
    """
    recipes = {m.recipe for m in shipped_models() if m.provenance.condition.name == start}
    if not recipes:
        return locate(path)
    refuse_two_meanings(str(start), Path(path))
    return locate(start, 0, recipe if recipe in recipes else None)


def most_failing(name: str, recipe: str | None = None) -> Shipped:
    """Return the seed with the fewest right final answers on strict held-out problems."""
    return min(
        find_shipped(name, recipe), key=lambda m: m.provenance.scores["held_out"]["final_answer"]
    )
