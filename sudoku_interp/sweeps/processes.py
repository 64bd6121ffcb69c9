"""The two ways to give a job a process of its own: a new interpreter, or a fork of a ready one."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from sudoku_interp.sweeps.job import JobFiles

# glibc would otherwise return every large tensor to the system, and fault it back in small pages.
ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_MMAP_THRESHOLD_": "1000000000",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")


def _launch(
    module: str, arguments: list[Any], log: Path, cpus: int, env: dict[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    threads = dict.fromkeys(_THREAD_COUNTS, str(cpus))
    # The worker must import this copy of the package, wherever that came from.
    home = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with log.open("ab") as output:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", f"sudoku_interp.sweeps.{module}", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**ALLOCATOR, **os.environ, **threads, **env, "PYTHONPATH": os.pathsep.join(home)},
            start_new_session=True,
            **options,
        )


def _in_words(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


class Process:
    """A job in a new interpreter, which takes some seconds to import torch."""

    def __init__(self, paths: JobFiles, cpus: int, gpus: float, env: dict[str, str]) -> None:
        arguments = [paths.root.resolve(), paths.name, gpus]
        self._process = _launch("worker", arguments, paths.log, cpus, env)

    def ended(self) -> str | None:
        """How the worker ended, or None while it runs."""
        status = self._process.poll()
        return None if status is None else _in_words(status)

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()


class ForkServer:
    """The driver's end of `fork_server.py`. If that cannot start, it says why in `log`."""

    def __init__(self, cpus: int, log: Path) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            handle = theirs.fileno()
            self._process = _launch("fork_server", [handle, cpus], log, cpus, {}, pass_fds=[handle])
        self._running: dict[str, Fork] = {}

    def start(self, paths: JobFiles) -> "Fork":
        # If the server has just died, `listen` will find that out.
        with suppress(ConnectionError):
            self.connection.send(JobFiles(paths.root.resolve(), paths.name))
        self._running[paths.name] = Fork(self)
        return self._running[paths.name]

    def listen(self) -> None:
        """Tell the jobs that have ended so. A server that has died takes all its jobs with it."""
        try:
            while not self.connection.closed and self.connection.poll():
                name, status = self.connection.recv()
                self._running.pop(name).status = status
        except (EOFError, ConnectionError):
            self.stop()

    def stop(self) -> None:
        if self.connection.closed:
            return
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self.connection.close()
        for fork in self._running.values():
            fork.status = self._process.returncode


class Fork:
    """A job in a copy of a fork server's process, which is ready at once."""

    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self.status: int | None = None

    def ended(self) -> str | None:
        return None if self.status is None else _in_words(self.status)

    def stop(self) -> None:
        """A running job is stopped only when the whole sweep is, so its server goes too."""
        if self.status is None:
            self._server.stop()
