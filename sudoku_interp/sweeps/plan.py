"""Read a sweep file into jobs. Every setting is checked before anything runs."""

import ast
import glob
import hashlib
import inspect
import json
import math
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from sudoku_interp.errors import InputError, check_choice, check_float, check_int, listed
from sudoku_interp.registry import load_plugin
from sudoku_interp.storage.checkpoints import read_checkpoint
from sudoku_interp.storage.files import PathLike
from sudoku_interp.storage.shipped import (
    find_shipped,
    locate,
    locate_start,
    refuse_two_meanings,
    shipped_models,
)
from sudoku_interp.sudoku.files import read_grids
from sudoku_interp.sweeps import code
from sudoku_interp.sweeps.job import MODEL_INPUT, PUZZLES_INPUT, Job
from sudoku_interp.sweeps.probes import PROBES
from sudoku_interp.tasks.conditions import CONDITIONS, Condition, get_condition
from sudoku_interp.training.recipes import Recipe, get_recipe
from sudoku_interp.training.settings import Settings

MOST_JOBS = 10_000
_SMALL_TRAINING_GPUS = 1 / 8
_MOST_BYTES = 1_000_000
_COMMON = ("name", "seeds", "recipe", "set", "vary", "cpus", "gpus")
_KEYS = {
    "train": (
        *("conditions", "steps", "precision", "snapshot_every", "pool", "start", "strict_scores"),
        "compiled",
        *_COMMON,
    ),
    "probe": ("probes", "models", "puzzles", *_COMMON),
}
_RECIPE_FIELDS = [f.name for f in fields(Recipe) if f.name not in ("name", "question_supplied")]
_CONDITION_FIELDS = [f.name for f in fields(Condition) if f.name not in ("name", "split")]

Block = dict[str, Any]


@dataclass(frozen=True)
class SweepFile:
    path: Path
    content: dict[str, Any]

    @classmethod
    def read(cls, file: PathLike) -> "SweepFile":
        path = Path(file).expanduser()
        if not path.is_file():
            raise InputError(f"there is no file at {path}.")
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is over 1 MB, too large for a sweep file.")
        try:
            content = tomllib.loads(path.read_text("utf-8-sig"))
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise InputError(f"{path} is not TOML: {error}.") from None
        for key in content:
            check_choice(f"key at the top of {path}:", key, ("out", "plugins", *_KEYS))
        return cls(path, content)

    @property
    def out(self) -> Path:
        """Beside the file, and named after it, unless it says otherwise."""
        return self.resolve(self.content.get("out", f"{self.path.stem}-results"))

    def resolve(self, path: object) -> Path:
        return self.path.parent / Path(_text("a path", path)).expanduser()

    def jobs(self, recipes: dict[str, Any], more_plugins: Sequence[PathLike] = ()) -> list[Job]:
        """Return the file's jobs, after loading its plug-ins.

        `recipes` says what each name, such as "fast", means in this sweep, and is added to.
        """
        paths = [
            *map(self.resolve, listed(self.content.get("plugins", []))),
            *map(Path, more_plugins),
        ]
        plugins = list(dict.fromkeys(path.expanduser().resolve() for path in paths))
        for path in plugins:
            code.parse(path)
            load_plugin(path)
        found: dict[str, Job] = {}
        for kind, expand in (("train", self._trainings), ("probe", self._probes)):
            for number, block in enumerate(_listed(self.content, kind, []), 1):
                try:
                    for key in _table(f"[[{kind}]]", block):
                        check_choice("key", key, _KEYS[kind])
                    for job in expand(block, recipes):
                        _add(found, _with_plugins(replace(job, **_needs(block)), plugins))
                except InputError as error:
                    raise InputError(f"{self.path}, [[{kind}]] {number}: {error}") from None
        if not found:
            raise InputError(f"{self.path} has no [[train]] or [[probe]] table, so nothing to run.")
        return list(found.values())

    def _probes(self, block: Block, recipes: dict[str, Any]) -> Iterator[Job]:
        shared: dict[str, Path | bytes] = {}
        if "puzzles" in block:
            grids = read_grids(self.resolve(block["puzzles"]))
            shared[PUZZLES_INPUT] = "".join(f"{grid}\n" for grid in grids).encode()
        models = [
            m for spec in _listed(block, "models") for m in self._models(spec, block, recipes)
        ]
        grid = _grid(block)
        _check_size(len(set(models)) * len(_listed(block, "probes")) * len(grid))
        # Many jobs share each file, which is read once.
        hashed = cache(_hash)
        record_of = cache(lambda path: read_checkpoint(path, header_only=True).provenance)
        for spec in _listed(block, "probes"):
            label, target, script, accepted = self._probe(_text("a probe", spec))
            helpers = {p.name: _hash(p) for p in code.imported_by(script)} if script else {}
            if shared and accepted is not None and "puzzles" not in accepted:
                raise InputError(f"the probe {label} takes no puzzles.")
            for (model, path), (options, varied) in product(models, grid):
                for key in options:
                    allowed = options.keys() if accepted is None else accepted
                    check_choice(f"option of {label}:", key, sorted(allowed - {"out", "puzzles"}))
                inputs = {MODEL_INPUT: path, **shared, **(code.beside(script) if script else {})}
                decisive = (MODEL_INPUT, *shared, *target.split(":")[:-1])
                hashes = {name: hashed(inputs[name]) for name in decisive}
                source = record_of(path)
                labels = {
                    "probe": label,
                    "model": model,
                    "condition": source and source.condition.name,
                    "recipe": source and source.recipe.get("name"),
                    "seed": source and source.seed,
                }
                settings = {
                    "probe": target,
                    "options": options,
                    "files": hashes,
                    "helpers": helpers,
                }
                name = _name(block, f"{label}-{model}", varied)
                yield Job(name, "probe", settings, labels | varied, inputs=dict(inputs))

    def _models(
        self, spec: object, block: Block, recipes: dict[str, Any]
    ) -> Iterator[tuple[str, Path]]:
        spec = _text("a model", spec)
        asked = _text("recipe", block.get("recipe", "fast"))
        if spec in CONDITIONS and not {"seeds", "recipe"} & block.keys():
            refuse_two_meanings(spec, self.resolve(spec))
        # A path wins over a pattern of shipped names.
        matches = [] if spec in CONDITIONS else self._paths(spec)
        shipped = {
            m.provenance.condition.name for m in shipped_models() if m.recipe.startswith(asked)
        }
        names = [
            name
            for name in CONDITIONS
            if name == spec or (name in shipped and fnmatchcase(name, spec))
        ]
        for name in [] if matches else names:
            found = find_shipped(name, recipes.get(f"{name} {asked}", asked))
            recipe = recipes[f"{name} {asked}"] = found[0].recipe
            for seed in _listed(block, "seeds", [model.provenance.seed for model in found]):
                yield f"{name}-seed{seed}", locate(name, check_int("a seed", seed, 0), recipe)
        if not matches and not names:
            if re.fullmatch(r"[\w-]+", spec):
                check_choice("model", spec, CONDITIONS)
            raise InputError(f"there is no model at {self.resolve(spec)}.")
        for match in matches:
            yield match.name.removesuffix(".safetensors"), locate(match)

    def _paths(self, spec: str) -> list[Path]:
        path = self.resolve(spec)
        pattern = Path(glob.escape(str(self.path.parent))) / Path(spec).expanduser()
        return [path] if path.exists() else sorted(map(Path, glob.glob(str(pattern))))  # noqa: PTH207

    def _probe(self, spec: str) -> tuple[str, str, Path | None, set[str] | None]:
        """Return its label, its name for the worker, its file, and its options if known."""
        file, _, function = spec.partition(".py:")
        if not function:
            check_choice("probe (or FILE.py:FUNCTION)", spec, PROBES)
            return spec, spec, None, set(list(inspect.signature(PROBES[spec]).parameters)[1:])
        path = self.resolve(f"{file}.py")
        body = code.parse(path).body
        defined = {node.name: node.args for node in body if isinstance(node, ast.FunctionDef)}
        check_choice(f"function in {path}:", function, defined)
        args = defined[function]
        names = [arg.arg for arg in (*args.posonlyargs, *args.args, *args.kwonlyargs)][1:]
        accepted = None if args.kwarg else set(names)
        return f"{path.stem}.{function}", f"{path.name}:{function}", path, accepted

    def _trainings(self, block: Block, recipes: dict[str, Any]) -> Iterator[Job]:
        asked = _text("recipe", block.get("recipe", "fast"))
        if asked not in recipes:
            recipes[asked] = get_recipe(asked).name
        base = _recipe_meant(recipes[asked])
        precision, every = block.get("precision"), block.get("snapshot_every")
        inputs: dict[str, Path] = {}
        more: Block = {}
        if block.get("strict_scores", True) is not True:
            raise InputError("every run is scored on strict problems, so leave out strict_scores.")
        if every is not None:
            check_int("snapshot_every", every, 1)
        check_choice("value of compiled:", block.get("compiled"), (True, False, None))
        if "start" in block:
            spec = _text("start", block["start"])
            inputs[MODEL_INPUT] = locate_start(spec, base.name, self.resolve(spec))
            more["start"] = _hash(inputs[MODEL_INPUT])[:12]
        axes = _listed(block, "seeds", [0]), _listed(block, "conditions"), _grid(block)
        _check_size(math.prod(map(len, axes)))
        for seed, name, (changes, varied) in product(*axes):
            condition, recipe = _changed(get_condition(_text("a condition", name)), base, changes)
            steps, pool = block.get("steps"), block.get("pool", "test")
            run: dict[str, Any] = {
                "precision": precision or "float32",
                "steps": steps,
                "pool": pool,
            }
            settings = Settings(condition, recipe, seed, **run, data_seed=changes.get("data_seed"))
            yield Job(
                _name(block, f"{name}-seed{seed}", varied),
                "train",
                json.loads(json.dumps({**asdict(settings), "precision": precision, **more})),
                {"condition": name, "recipe": recipe.name, "seed": seed, **varied},
                usual_gpus=_SMALL_TRAINING_GPUS if settings.is_small else 1,
                snapshot_every=every,
                compiled=block.get("compiled"),
                inputs=dict(inputs),
            )


def _recipe_meant(meaning: str | Block) -> Recipe:
    """A meaning is a recipe's name, or that with the fields in which this sweep's copy differs."""
    if isinstance(meaning, str):
        return get_recipe(meaning)
    return replace(get_recipe(meaning["name"]), **meaning)


def _with_plugins(job: Job, plugins: list[Path]) -> Job:
    """Each plug-in travels in a folder of its own, with the modules beside it."""
    if not plugins:
        return job
    inputs, hashes, order = dict(job.inputs), dict[str, str](), []
    for number, path in enumerate(plugins):
        order.append(f"plugins/{number}/{path.name}")
        inputs |= {f"plugins/{number}/{name}": file for name, file in code.beside(path).items()}
        hashes |= {file.name: _hash(file) for file in (path, *code.imported_by(path))}
    return replace(job, settings={**job.settings, "plugins": hashes}, inputs=inputs, plugins=order)


def _changed(condition: Condition, recipe: Recipe, changes: Block) -> tuple[Condition, Recipe]:
    for key in changes:
        known = [*_RECIPE_FIELDS, *_CONDITION_FIELDS, "held_out", "data_seed"]
        check_choice("setting", key, dict.fromkeys(known))
    ours = {key: value for key, value in changes.items() if key in _RECIPE_FIELDS}
    rest = {key: value for key, value in changes.items() if key not in (*ours, "data_seed")}
    if "held_out" in rest:
        rest["split"] = replace(condition.split, values=tuple(_listed(rest, "held_out")))
        del rest["held_out"]
    if "alibi_scale" in ours:
        rest["alibi_scale"] = None
    if ours:
        recipe = replace(recipe, name=f"{recipe.name} changed", **ours)
    return replace(condition, **rest), recipe


def _grid(block: Block) -> list[tuple[Block, Block]]:
    """For each combination in `vary`: all the changes, and the varied ones alone."""
    fixed, vary = (_table(key, block.get(key, {})) for key in ("set", "vary"))
    try:
        json.dumps([fixed, vary], allow_nan=False)
    except (TypeError, ValueError):
        raise InputError("set and vary take no dates, inf or nan.") from None
    if both := sorted(fixed.keys() & vary.keys()):
        raise InputError(f"{both[0]} is in both set and vary.")
    axes = [_listed(vary, key) for key in vary]
    _check_size(math.prod(map(len, axes)))
    combinations = [dict(zip(vary, values, strict=True)) for values in product(*axes)]
    return [({**fixed, **varied}, varied) for varied in combinations]


def _needs(block: Block) -> dict[str, Any]:
    if "gpus" in block:
        check_float("gpus, a job's share of one GPU,", block["gpus"], 0, 1)
    return {"cpus": check_int("cpus", block.get("cpus", 1), 1), "gpus": block.get("gpus")}


def _name(block: Block, stem: str, varied: Block) -> str:
    first = [_text("name", block["name"])] if "name" in block else []
    name = "-".join([*first, stem, *(f"{key}={value}" for key, value in varied.items())])
    name = re.sub(r"[^\w.=-]+", "_", name, flags=re.ASCII).lstrip(".")
    return name if len(name) <= 120 else f"{name[:110]}-{_hash(name.encode())[:8]}"


def _add(found: dict[str, Job], job: Job) -> None:
    if found.setdefault(job.name, job).settings != job.settings:
        raise InputError(
            f"two different jobs would be called {job.name}. "
            "Put them in separate tables, each with its own `name`."
        )
    _check_size(len(found))


def _check_size(n_jobs: int) -> None:
    if n_jobs > MOST_JOBS:
        raise InputError(f"a sweep may have at most {MOST_JOBS:,} jobs.")


def _hash(content: Path | bytes) -> str:
    return hashlib.sha256(
        content if isinstance(content, bytes) else content.read_bytes()
    ).hexdigest()


def _listed(block: Block, key: str, default: list[Any] | None = None) -> list[Any]:
    """One value stands for a list of one."""
    if key not in block:
        if default is None:
            raise InputError(f"{key} is missing.")
        return default
    if block[key] == []:
        raise InputError(f"{key} is empty, so there is nothing to run.")
    return block[key] if isinstance(block[key], list) else [block[key]]


def _table(what: str, value: object) -> Block:
    if not isinstance(value, dict):
        raise InputError(f"{what} must be a table of keys and values, not {value!r}.")
    return value


def _text(what: str, value: object) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{what} must be text in quotes, not {value!r}.")
    return value
