"""One training or probe, and where its files lie within a sweep's folder."""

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
    #: Files that the worker needs, by the name that it finds them under.
    inputs: dict[str, Path | bytes] = field(default_factory=dict)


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
