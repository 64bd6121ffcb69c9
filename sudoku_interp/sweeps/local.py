"""Jobs as processes on this machine's cores and GPUs."""

import os
import sys
import time
from multiprocessing.connection import wait

from sudoku_interp.errors import InputError
from sudoku_interp.sweeps.job import Job, JobFiles
from sudoku_interp.sweeps.processes import Fork, ForkServer, Process


class Local:
    def __init__(self, gpus: list[str]) -> None:
        """`gpus` are names for CUDA_VISIBLE_DEVICES."""
        affinity = getattr(os, "sched_getaffinity", None)
        self._cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
        self._gpus = gpus
        self._held: dict[str, tuple[int, str | None, float]] = {}
        #: By their jobs' number of threads, which NumPy reads only when it is imported.
        self._servers: dict[int, ForkServer] = {}

    def _share(self, job: Job) -> float:
        return job.usual_gpus * bool(self._gpus) if job.gpus is None else job.gpus

    def check(self, job: Job) -> None:
        if job.cpus > self._cpus:
            raise InputError(f"it needs {job.cpus} CPUs, and this machine has {self._cpus}.")
        if job.gpus and not self._gpus:
            raise InputError("it needs a GPU, and this machine has none.")

    def _loads(self) -> dict[str, float]:
        held = self._held.values()
        return {gpu: sum(share for _, on, share in held if on == gpu) for gpu in self._gpus}

    def has_room(self, job: Job) -> bool:
        cpus = sum(cpus for cpus, *_ in self._held.values()) + job.cpus
        load = min(self._loads().values(), default=0) + self._share(job)
        return cpus <= self._cpus and load <= 1 + 1e-9

    def start(self, job: Job, paths: JobFiles) -> Process | Fork:
        share, loads = self._share(job), self._loads()
        gpu = min(loads, key=loads.__getitem__) if share else None
        self._held[job.name] = job.cpus, gpu, share
        # A fork is not safe with CUDA or with macOS's libraries, and Windows has none.
        if gpu is not None or sys.platform != "linux":
            env = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
            return Process(paths, job.cpus, share, env)
        if job.cpus not in self._servers:
            self._servers[job.cpus] = ForkServer(job.cpus, paths.log)
        return self._servers[job.cpus].start(paths)

    def wait(self, seconds: float) -> None:
        """Return after this long, or as soon as a forked job ends."""
        if self._servers:
            wait([server.connection for server in self._servers.values()], seconds)
        else:
            time.sleep(seconds)
        for cpus, server in list(self._servers.items()):
            server.listen()
            if server.connection.closed:
                del self._servers[cpus]

    def release(self, job: Job) -> None:
        del self._held[job.name]

    def close(self) -> None:
        for server in self._servers.values():
            server.stop()


def visible_gpus() -> list[str]:
    import torch

    # With a driver that is too old, torch counts GPUs that it cannot start.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]
