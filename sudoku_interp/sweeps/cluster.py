"""Jobs on a Ray cluster. No disk is shared: a job's files go out with it, and come back as it runs.

So a job whose node is lost resumes on another from its last save.
"""

import logging
import shutil
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sudoku_interp import __version__
from sudoku_interp.errors import InputError
from sudoku_interp.storage.files import write_bytes
from sudoku_interp.sweeps.job import Job, JobFiles
from sudoku_interp.sweeps.processes import Process

#: Paths within a sweep's folder, with their content.
Parcel = list[tuple[str, bytes]]


class _Node:
    """The actor that looks after one job's process."""

    def start(self, name: str, parcel: Parcel, cpus: int, gpus: float, release: str) -> None:
        if release != __version__:
            raise InputError(f"a node has sudoku-interp {__version__}, and the driver {release}.")
        self._paths = JobFiles(Path(tempfile.mkdtemp(prefix="sudoku-interp-")), name)
        for path, content in parcel:
            write_bytes(self._paths.root / path, content)
        self._sent = {path: _stamp(path) for path in self._paths.present()}
        self._process = Process(self._paths, cpus, gpus, {})

    def news(self) -> tuple[str | None, Parcel]:
        time.sleep(1)
        ended, parcel = self._process.ended(), []
        # Read backwards, a file is never newer than one that it depends on.
        for path in reversed(self._paths.present()):
            with suppress(FileNotFoundError):
                if self._sent.get(path) != (stamp := _stamp(path)):
                    parcel.append(
                        (path.relative_to(self._paths.root).as_posix(), path.read_bytes())
                    )
                    self._sent[path] = stamp
        return ended, parcel[::-1]

    def stop(self) -> None:
        self._process.stop()
        shutil.rmtree(self._paths.root, ignore_errors=True)


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size


class Remote:
    def __init__(self, ray: Any, job: Job, paths: JobFiles, gpus: float) -> None:
        self._ray, self._paths, self._begun = ray, paths, False
        self._actor = ray.remote(_Node).options(num_cpus=job.cpus, num_gpus=gpus).remote()
        parcel = [(p.relative_to(paths.root).as_posix(), p.read_bytes()) for p in paths.present()]
        self._call = self._actor.start.remote(job.name, parcel, job.cpus, gpus, __version__)

    def ended(self) -> str | None:
        if not self._ray.wait([self._call], timeout=0)[0]:
            return None
        try:
            ended, parcel = self._ray.get(self._call) or (None, [])
        except self._ray.exceptions.RayError as error:
            self._begun = False
            return f"was lost ({str(error).strip().splitlines()[-1]})"
        for path, content in parcel:
            write_bytes(self._paths.root / path, content)
        self._begun, self._call = True, None if ended else self._actor.news.remote()
        return ended

    def stop(self) -> None:
        if self._begun:
            self._ray.wait([self._actor.stop.remote()], timeout=5)
        self._ray.kill(self._actor)


class Cluster:
    def __init__(self, address: str) -> None:
        try:
            import ray
        except ImportError:
            raise InputError(
                'a cluster needs Ray: install this package with its extra, as ".[ray]".'
            ) from None
        self._ray, self._ours = ray, not ray.is_initialized()
        self._held: dict[str, tuple[int, float]] = {}
        if self._ours:
            try:
                _knock(address)
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (OSError, ValueError) as error:
                raise InputError(f"no Ray cluster answers at {address}: {error}.") from None

    def _nodes(self) -> list[tuple[float, float]]:
        sizes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        return [(size.get("CPU", 0), size.get("GPU", 0)) for size in sizes]

    def _share(self, job: Job) -> float:
        has_gpus = any(gpus for _, gpus in self._nodes())
        return job.usual_gpus * has_gpus if job.gpus is None else job.gpus

    def check(self, job: Job) -> None:
        share = self._share(job)
        if not any(cpus >= job.cpus and gpus >= share for cpus, gpus in self._nodes()):
            raise InputError(f"it needs {job.cpus} CPUs and {share:g} GPUs, which no node has.")

    def has_room(self, job: Job) -> bool:
        """In the cluster as a whole. Ray picks the node, and waits for one if it has to."""
        wanted, nodes = [*self._held.values(), (job.cpus, self._share(job))], self._nodes()
        return all(sum(w[i] for w in wanted) <= sum(n[i] for n in nodes) + 1e-9 for i in (0, 1))

    def start(self, job: Job, paths: JobFiles) -> Remote:
        self._held[job.name] = needs = job.cpus, self._share(job)
        return Remote(self._ray, job, paths, needs[1])

    def wait(self, seconds: float) -> None:
        time.sleep(seconds)

    def release(self, job: Job) -> None:
        del self._held[job.name]

    def close(self) -> None:
        if self._ours:
            self._ray.shutdown()


def _knock(address: str) -> None:
    """Ray itself would retry a wrong address for minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.hostname and parts.port:
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
