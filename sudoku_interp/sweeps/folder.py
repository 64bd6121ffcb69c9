"""A sweep's folder: a record for each finished job, and the table made from them."""

import shutil
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pandas as pd

from sudoku_interp.errors import InputError
from sudoku_interp.storage import files
from sudoku_interp.storage.tables import write_csv
from sudoku_interp.sweeps.job import Job, JobFiles, from_record
from sudoku_interp.training.settings import Settings


class SweepFolder:
    """A record is all that a finished job needs, so `runs/` and `work/` may be deleted."""

    def __init__(self, path: files.PathLike) -> None:
        self.path = Path(path).expanduser()
        self.index_file, self.table_file = self.path / "sweep.json", self.path / "table.csv"
        self.records = self.path / "records"

    def claimed(self) -> AbstractContextManager[None]:
        return files.claim_folder(self.index_file, "sweep")

    def recipes(self) -> dict[str, Any]:
        """What each recipe's name meant when this sweep first used it."""
        if not self.index_file.is_file():
            return {}
        return dict(files.read_json(self.index_file, "sweep").get("recipes", {}))

    def write_index(self, recipes: dict[str, Any]) -> None:
        files.write_json(self.index_file, "sweep", {"recipes": recipes})

    def paths(self, job: Job) -> JobFiles:
        return JobFiles(self.path, job.name)

    def record_file(self, job: Job) -> Path:
        return self.records / f"{job.name}.json"

    def is_finished(self, job: Job) -> bool:
        return self.record_file(job).exists()

    def left_out(self, jobs: list[Job]) -> list[str]:
        """Return the names of the finished jobs that are not among these."""
        recorded = {path.stem for path in self.records.glob("[!.]*.json")}
        return sorted(recorded - {job.name for job in jobs})

    def check(self, job: Job) -> None:
        """Refuse a job whose name already holds work done with other settings."""
        paths = self.paths(job)
        has_output = paths.output.is_dir() and any(paths.output.glob("[!.]*"))
        if not self.is_finished(job) and not (has_output and paths.order.exists()):
            return
        path = self.record_file(job) if self.is_finished(job) else paths.order
        try:
            stored = files.read_json(path, "sweep-job")
            found = _differences(stored, job)
            if self.is_finished(job) and len({len(v) for v in stored["columns"].values()}) > 1:
                raise TypeError("its columns differ in length")
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged ({error!r}).") from None
        if found:
            raise InputError(
                f"{self.path} holds {job.name} with other settings: its {'; '.join(found)}. "
                "Restore them, give the job's table a new `name`, or use another folder."
            )

    def prepare(self, job: Job) -> None:
        paths = self.paths(job)
        paths.outcome.unlink(missing_ok=True)
        keys = ("kind", "settings", "snapshot_every", "compiled", "plugins")
        order = {key: getattr(job, key) for key in keys}
        files.write_json(paths.order, "sweep-job", order)
        for name, source in job.inputs.items():
            content = source if isinstance(source, bytes) else source.read_bytes()
            files.write_bytes(paths.inputs / name, content)

    def collect(self, job: Job) -> dict[str, Any] | None:
        """The worker's outcome, if it left one. One without an error becomes the job's record."""
        paths = self.paths(job)
        if not paths.outcome.exists():
            return None
        outcome = files.read_json(paths.outcome, "sweep-job")
        if "error" not in outcome:
            record = {"labels": job.labels, **outcome}
            files.write_json(self.record_file(job), "sweep-job", record, flat=True)
            paths.outcome.unlink()
        shutil.rmtree(paths.inputs, ignore_errors=True)
        return outcome

    def write_table(self, jobs: list[Job]) -> pd.DataFrame:
        """The rows of the finished jobs among these, in the file's order."""
        rows = []
        finished = list(filter(self.is_finished, jobs))
        leading = list(dict.fromkeys(["job", *(key for job in finished for key in job.labels)]))
        for job in finished:
            columns = files.read_json(self.record_file(job), "sweep-job")["columns"]
            labels = {"job": job.name, **job.labels}
            for values in zip(*columns.values(), strict=True):
                row = dict(labels)
                for name, value in zip(columns, map(from_record, values), strict=True):
                    row[f"probe_{name}" if labels.get(name, value) != value else name] = value
                rows.append(row)
        names = list(dict.fromkeys([*leading, *(key for row in rows for key in row)]))
        # As objects, whole numbers stay whole in a column with gaps.
        table = pd.DataFrame(rows, columns=names, dtype=object)
        write_csv(self.table_file, table)
        return table.infer_objects()


def _differences(stored: dict[str, Any], job: Job) -> list[str]:
    if stored["kind"] != job.kind:
        return [f"kind is {stored['kind']}, not {job.kind}"]
    old, new = stored["settings"], job.settings
    # A record from before helpers were hashed stays finished.
    kinds = [kind for kind in ("files", "plugins", "helpers") if kind != "helpers" or kind in old]
    was, is_now = (
        {k: v for kind in kinds for k, v in side.get(kind, {}).items()} for side in (old, new)
    )
    changed = [
        f"{name} had other content"
        for name in sorted(was | is_now)
        if was.get(name) != is_now.get(name)
    ]
    if job.kind == "train":
        # Through `Settings`, a field that a later release adds takes its default.
        before, now = (Settings.from_dict({**side, "precision": "float32"}) for side in (old, new))
        return before.differences(now) + _unequal(old, new, ["precision"]) + changed
    options = sorted(old["options"].keys() | new["options"].keys())
    return [
        *_unequal(old, new, ["probe"]),
        *_unequal(old["options"], new["options"], options),
        *changed,
    ]


def _unequal(old: dict[str, Any], new: dict[str, Any], keys: list[str]) -> list[str]:
    return [
        f"{key} is {old.get(key)}, not {new.get(key)}".replace("None", "unset")
        for key in keys
        if old.get(key) != new.get(key)
    ]
