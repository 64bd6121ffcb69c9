"""`sweep`: run what a sweep file asks for, and has not yet been done."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from sudoku_interp.errors import InputError, check_int, listed, printable
from sudoku_interp.model.devices import Device, resolve_device
from sudoku_interp.storage.files import PathLike
from sudoku_interp.sweeps.cluster import Cluster, Remote
from sudoku_interp.sweeps.folder import SweepFolder
from sudoku_interp.sweeps.job import Job
from sudoku_interp.sweeps.local import Local, visible_gpus
from sudoku_interp.sweeps.plan import SweepFile
from sudoku_interp.sweeps.plot import plot_table
from sudoku_interp.sweeps.processes import Fork, Process
from sudoku_interp.training.folder import RunFolder
from sudoku_interp.training.run import deadline_after


@dataclass(frozen=True, eq=False)
class SweepResult:
    """The table of a sweep, and what became of its jobs."""

    #: The rows of every finished job, as in `table.csv`.
    table: pd.DataFrame
    folder: Path
    #: Jobs finished by this call, and jobs that were finished before it.
    ran: list[str]
    skipped: list[str]
    #: Why each failed job failed. The same call tries them again.
    failed: dict[str, str]
    #: Finished jobs in the folder that the file no longer asks for, and that the table lacks.
    left_out: list[str] = field(default_factory=list)
    #: Jobs that the time limit stopped or kept from starting. The same call goes on with them.
    unfinished: list[str] = field(default_factory=list)

    def plot(
        self,
        y: str = "final_answer",
        x: str = "condition",
        by: str | None = None,
        *,
        ax: Axes | None = None,
        **rows: Any,
    ) -> Figure:
        """Draw the column `y` for each value of `x` and of `by`, with 95% intervals over models.

        Other keywords pick rows by a column's value. Of scores, the default is set="held_out" and
        part="all". Each model must then have one row for each point.
        """
        return plot_table(self.table, y, x, by, rows, ax)


def sweep(
    file: PathLike,
    out: PathLike | None = None,
    *,
    address: str | None = None,
    device: Device = None,
    jobs: int | None = None,
    retries: int = 2,
    progress: bool = True,
    plugins: Sequence[PathLike] = (),
    minutes: float | None = None,
) -> SweepResult:
    """Run a sweep file here, or on the Ray cluster at `address`, and return its table.

    At most `jobs` run at once. A killed worker is started again up to `retries` times, and a
    training resumes from its last save. `device` overrides the file's GPU needs. Every worker
    loads the file's plug-ins, and then these `plugins`. After `minutes`, the sweep stops its
    workers and writes the table of the jobs that have finished.

    In the sweep's folder, `records/JOB.json` holds a finished job's settings, rows, learning curve
    and training time, and it alone marks the job as done. If the file no longer asks for a finished
    job, or a pattern no longer finds its model, the job leaves the table and is listed in
    `left_out`. Its record stays. In `table.csv`, text that starts like a formula gets an
    apostrophe.

    A job whose name already holds work with other settings stops the sweep before anything runs.
    Settings include the content of the plug-ins, and of a probe's model, puzzles, file and imported
    neighbours. The recipes `fast` and `paper` keep the meaning that they had when the folder was
    first used. Unless `precision` is given, each job takes what suits its machine, and the table
    says which.
    """
    deadline = deadline_after(minutes)
    check_int("retries", retries, 0)
    if jobs is not None:
        check_int("the number of jobs", jobs, 1)
    source = SweepFile.read(file)
    folder = SweepFolder(source.out if out is None else out)
    recipes = folder.recipes()
    planned = [_on(job, device) for job in source.jobs(recipes, listed(plugins))]
    with closing(_backend(address, device)) as backend, folder.claimed():
        for job in planned:
            folder.check(job)
        folder.write_index(recipes)
        skipped = [job.name for job in planned if folder.is_finished(job)]
        console = Console(
            stderr=True, quiet=not progress, markup=False, emoji=False, highlight=False
        )
        driver = _Driver(folder, backend, planned, console, jobs or len(planned), retries)
        try:
            driver.run(deadline)
        finally:
            for _, worker in driver.running.values():
                worker.stop()
            table = folder.write_table(planned)
        if left_out := folder.left_out(planned):
            console.print(printable(_left_out_notice(left_out)), soft_wrap=True)
    unfinished = [*driver.running, *(job.name for job in driver.waiting)]
    return SweepResult(table, folder.path, driver.ran, skipped, driver.failed, left_out, unfinished)


def _left_out_notice(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return (
        f"The table leaves out finished work: {', '.join(names[:3])}{more}. Either the sweep file "
        "no longer asks for it, or its models are gone. Its rows are still in the records folder."
    )


def _on(job: Job, device: Device) -> Job:
    if device is None:
        return job
    return replace(job, gpus=0 if str(device) == "cpu" else job.gpus or job.usual_gpus)


def _backend(address: str | None, device: Device) -> Local | Cluster:
    if address is not None:
        if device is not None and str(device) not in ("cpu", "cuda"):
            raise InputError(f"on a cluster the device is cpu or cuda, not {str(device)!r}.")
        return Cluster(address)
    kind, gpus = resolve_device(device).type, visible_gpus()
    if kind not in ("cpu", "cuda"):
        raise InputError(f"a sweep runs on cpu or cuda, not {kind}.")
    index = str(device).partition(":")[2]
    return Local([gpus[int(index)]] if kind == "cuda" and index else gpus)


class _Driver:
    def __init__(
        self,
        folder: SweepFolder,
        backend: Local | Cluster,
        jobs: list[Job],
        console: Console,
        at_once: int,
        retries: int,
    ) -> None:
        self.folder, self.backend, self.console = folder, backend, console
        self.at_once, self.retries, self.total = at_once, retries, len(jobs)
        self.waiting = [job for job in jobs if not folder.is_finished(job)]
        self.running: dict[str, tuple[Job, Process | Fork | Remote]] = {}
        self.deaths: Counter[str] = Counter()
        self.ran: list[str] = []
        self.failed: dict[str, str] = {}

    @property
    def settled(self) -> int:
        return self.total - len(self.waiting) - len(self.running)

    def run(self, deadline: float) -> None:
        self._say(f"{len(self.waiting)} to run, {self.settled} finished already.")
        columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn())
        text = TextColumn("{task.description}", markup=False)
        hidden = self.console.quiet or not (self.console.is_terminal or self.console.is_jupyter)
        with Progress(*columns, text, console=self.console, transient=True, disable=hidden) as bar:
            task = bar.add_task("", total=self.total)
            while (self.waiting or self.running) and time.monotonic() < deadline:
                while self.waiting and len(self.running) < self.at_once and self._start():
                    pass
                self.backend.wait(0.25)
                for job, worker in list(self.running.values()):
                    if ending := worker.ended():
                        self._finish(job, worker, ending)
                doing = "" if hidden else ", ".join(map(self._status, list(self.running)[:3]))
                bar.update(task, completed=self.settled, description=doing)

    def _start(self) -> bool:
        job = self.waiting[0]
        try:
            self.backend.check(job)
        except InputError as error:
            self._fail(self.waiting.pop(0), str(error))
            return True
        if not self.backend.has_room(job):
            return False
        self.folder.prepare(job)
        worker = self.backend.start(job, self.folder.paths(job))
        self.running[job.name] = self.waiting.pop(0), worker
        return True

    def _finish(self, job: Job, worker: Process | Fork | Remote, ending: str) -> None:
        worker.stop()
        self.backend.release(job)
        del self.running[job.name]
        outcome, log = self.folder.collect(job), self.folder.paths(job).log
        if outcome is None:
            self.deaths[job.name] += 1
            if self.deaths[job.name] > self.retries:
                self._fail(job, f"its worker {ending}, on try {self.deaths[job.name]}. See {log}.")
            else:
                self.waiting.insert(0, job)
                self._say(f"{job.name}: its worker {ending}. Trying again.")
        elif "error" in outcome:
            self._fail(job, f"{outcome['error'].rstrip('.')}. See {log}.")
        else:
            self.ran.append(job.name)
            self._say(f"{job.name} is finished.")

    def _fail(self, job: Job, reason: str) -> None:
        self.failed[job.name] = reason
        self._say(f"{job.name} failed: {reason}")

    def _say(self, message: str) -> None:
        self.console.print(printable(f"[{self.settled}/{self.total}] {message}"), soft_wrap=True)

    def _status(self, name: str) -> str:
        with suppress(OSError, IndexError, InputError):
            output = self.folder.paths(self.running[name][0]).output
            return f"{name} at update {RunFolder(output).curve()['update'][-1]}"
        return name
