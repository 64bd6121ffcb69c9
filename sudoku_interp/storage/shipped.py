"""The models inside the package. Their own headers are the index."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sudoku_interp.errors import InputError, unknown
from sudoku_interp.storage.checkpoints import MODEL_FILE, Provenance, read_checkpoint
from sudoku_interp.storage.files import PathLike
from sudoku_interp.tasks.conditions import CONDITIONS

FOLDER = Path(__file__).parent / "models"


@dataclass(frozen=True)
class Shipped:
    path: Path
    provenance: Provenance

    @property
    def recipe(self) -> str:
        return str(self.provenance.recipe["name"])


@cache
def shipped_models() -> tuple[Shipped, ...]:
    """Return the path and the training record of every model that comes with the package."""
    found = [
        Shipped(path, provenance)
        for path in FOLDER.glob("*/*.safetensors")
        if (provenance := read_checkpoint(path, header_only=True).provenance)
    ]
    return tuple(
        sorted(found, key=lambda m: (m.recipe, m.provenance.condition.name, m.provenance.seed))
    )


def find_shipped(name: str, recipe: str | None = None) -> list[Shipped]:
    """Every seed of a condition. A recipe without a version means its newest shipped version."""
    recipe = recipe or "fast"
    named = [model for model in shipped_models() if model.provenance.condition.name == name]
    matching = [m for m in named if recipe in (m.recipe, m.recipe.rpartition("-")[0])]
    if not matching:
        shipped = sorted({f"{m.provenance.condition.name} ({m.recipe})" for m in shipped_models()})
        raise InputError(
            f"no {name} model with the {recipe!r} recipe is shipped. "
            f"Shipped: {', '.join(shipped)}. "
            f"`sudoku-interp train {name} --out DIR` trains one."
        )
    newest = max(matching, key=lambda model: (len(model.recipe), model.recipe)).recipe
    return [model for model in matching if model.recipe == newest]


def locate(model: PathLike, seed: int | None = None, recipe: str | None = None) -> Path:
    """The checkpoint file for a shipped name, a run folder or a file. Names win over paths."""
    if isinstance(model, str) and model in CONDITIONS:
        try:
            seeds = {m.provenance.seed: m.path for m in find_shipped(model, recipe)}
        except InputError:
            if not Path(model).exists():
                raise
        else:
            if (seed or 0) not in seeds:
                raise InputError(f"{model} is shipped with seeds {sorted(seeds)}, not {seed!r}.")
            return seeds[seed or 0]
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


def most_failing(name: str, recipe: str | None = None) -> Shipped:
    """The seed with the lowest whole-sequence accuracy on what its condition holds out."""
    return min(
        find_shipped(name, recipe), key=lambda m: m.provenance.scores["held_out"]["whole_sequence"]
    )
