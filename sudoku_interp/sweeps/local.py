"""Jobs as processes on this machine's cores and GPUs."""

import os
import subprocess
import sys
from pathlib import Path

from sudoku_interp.errors import InputError
from sudoku_interp.sweeps.job import Job, JobFiles

# glibc would otherwise return every large tensor to the system, and fault it in again.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": "4000000000", "MALLOC_MMAP_THRESHOLD_": "1000000000"}
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")


class Process:
    def __init__(self, paths: JobFiles, cpus: int, gpus: float, env: dict[str, str]) -> None:
        threads = dict.fromkeys(_THREAD_COUNTS, str(cpus))
        # The worker must import this copy of the package, wherever that came from.
        home = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        module = "sudoku_interp.sweeps.worker"
        with paths.log.open("ab") as log:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    module,
                    str(paths.root.resolve()),
                    paths.name,
                    str(gpus),
                ],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={
                    **ALLOCATOR,
                    **os.environ,
                    **threads,
                    **env,
                    "PYTHONPATH": os.pathsep.join(home),
                },
                start_new_session=True,
            )

    def ended(self) -> str | None:
        """How the worker ended, or None while it runs."""
        status = self._process.poll()
        if status is None:
            return None
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()


class Local:
    def __init__(self, gpus: list[str]) -> None:
        """`gpus` are names for CUDA_VISIBLE_DEVICES."""
        affinity = getattr(os, "sched_getaffinity", None)
        self._cpus = len(affinity(0)) if affinity else os.cpu_count() or 1
        self._gpus = gpus
        self._held: dict[str, tuple[int, str | None, float]] = {}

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

    def start(self, job: Job, paths: JobFiles) -> Process:
        share, loads = self._share(job), self._loads()
        gpu = min(loads, key=loads.__getitem__) if share else None
        self._held[job.name] = job.cpus, gpu, share
        env = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        return Process(paths, job.cpus, share, env)

    def release(self, job: Job) -> None:
        del self._held[job.name]

    def close(self) -> None:
        pass


def visible_gpus() -> list[str]:
    import torch

    # With a driver that is too old, torch counts GPUs that it cannot start.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return named.split(",")[:count] if named else [str(index) for index in range(count)]
