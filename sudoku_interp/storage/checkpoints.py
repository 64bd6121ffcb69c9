"""A model's weights with the record of where they came from."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from sudoku_interp.errors import InputError, printable
from sudoku_interp.registry import MissingPluginError
from sudoku_interp.storage.files import PathLike, read_arrays, write_arrays
from sudoku_interp.storage.model_index import index_entry
from sudoku_interp.tasks.conditions import Condition
from sudoku_interp.tasks.experience import Experience

#: The checkpoint inside a run folder.
MODEL_FILE = "model.safetensors"


@dataclass(frozen=True)
class Provenance:
    """How a model was trained, and what it scored."""

    condition: Condition
    recipe: dict[str, Any]
    #: None for a model whose training was declared.
    seed: int | None
    updates: int
    precision: str
    #: Accuracies by group, as in `Evaluation.scores`. Empty until a run has finished.
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    #: What has been done to the weights since, in words.
    edits: list[str] = field(default_factory=list)
    #: The seed of the data, where it is not the `seed` that drew the first weights.
    data_seed: int | None = None
    #: All that the model has been trained on, in this run and in any other. None if not known.
    experience: Experience | None = None

    def __str__(self) -> str:
        data = "" if self.data_seed is None else f", data seed {self.data_seed}"
        seed = ", as declared" if self.seed is None else f" seed {self.seed}"
        return printable(f"{self.condition.name}{seed}{data}{', edited' if self.edits else ''}")


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    provenance: Provenance | None
    weights: dict[str, np.ndarray]

    def write(self, path: PathLike) -> None:
        provenance = self.provenance and asdict(self.provenance)
        header = {"config": self.config, "provenance": provenance}
        write_arrays(path, "checkpoint", header, self.weights)


def provenance_from(stored: dict[str, Any]) -> Provenance:
    read: dict[str, Any] = {"condition": Condition.from_dict(stored["condition"])}
    if "experience" not in stored:
        read["experience"] = Experience.of(read["condition"])
    elif stored["experience"]:
        read["experience"] = Experience.from_dict(stored["experience"])
    return Provenance(**(stored | read))


def read_checkpoint(path: PathLike, *, header_only: bool = False) -> Checkpoint:
    header, weights = read_arrays(path, "checkpoint", header_only=header_only)
    try:
        # A shipped file never changes, since sweeps know a model by its hash. So the index has
        # the scores that an older file's header lacks.
        record = index_entry(Path(path)) or header["provenance"]
        return Checkpoint(dict(header["config"]), record and provenance_from(record), weights)
    except MissingPluginError as error:
        raise MissingPluginError(f"{path} needs a plug-in: {error}") from None
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} has a damaged header ({error!r}).") from None
