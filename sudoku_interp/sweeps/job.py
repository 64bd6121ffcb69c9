"""One training or probe, and where its files lie within a sweep's folder."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

MODEL_INPUT, PUZZLES_INPUT = "model.safetensors", "puzzles.txt"


@dataclass(frozen=True)
class Job:
    name: str
    kind: Literal["train", "probe"]
    #: Everything that the result depends on, as JSON values. Files enter by their hashes.
    settings: dict[str, Any]
    #: The leading columns of this job's rows in the table.
    labels: dict[str, Any]
    cpus: int = 1
    #: The share of one GPU. None takes `usual_gpus` where there are any GPUs.
    gpus: float | None = None
    usual_gpus: float = 1
    snapshot_every: int | None = None
    #: Whether a training on a GPU compiles its updates. None leaves that to `train`.
    compiled: bool | None = None
    #: Files that the worker needs, by the name that it finds them under.
    inputs: Mapping[str, Path | bytes] = field(default_factory=dict)
    #: Which of the inputs to load as plug-ins, in order.
    plugins: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class JobFiles:
    """`root` is the sweep's folder, or a scratch folder on another node."""

    root: Path
    name: str

    @property
    def output(self) -> Path:
        return self.root / "runs" / self.name

    @property
    def work(self) -> Path:
        return self.root / "work" / self.name

    @property
    def order(self) -> Path:
        return self.work / "job.json"

    @property
    def inputs(self) -> Path:
        return self.work / "inputs"

    @property
    def outcome(self) -> Path:
        return self.work / "outcome.json"

    @property
    def log(self) -> Path:
        return self.work / "log.txt"

    def present(self) -> list[Path]:
        """Each file comes after those that it depends on, so a copy may stop at any point."""
        found = [
            path
            for folder in (self.output, self.work)
            for path in folder.rglob("*")
            if not path.name.startswith(".") and path.is_file()
        ]
        rank = {"run.json": 0, "state.safetensors": 1, self.outcome.name: 3}
        return sorted(found, key=lambda path: (rank.get(path.name, 2), path))


def for_record(value: Any) -> Any:
    """Return a table's cell as strict JSON, which has no infinity or NaN of its own."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [for_record(item) for item in value]
    if isinstance(value, dict):
        return {str(key): for_record(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else {"float": str(value)}
    return value if isinstance(value, float | int | str | None) else str(value)


def from_record(value: Any) -> Any:
    if isinstance(value, list):
        return [from_record(item) for item in value]
    return float(value["float"]) if value in ({"float": "inf"}, {"float": "-inf"}) else value
