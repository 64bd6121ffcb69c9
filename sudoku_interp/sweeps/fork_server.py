"""The process that stays alive through a sweep, and does each job in a fork of itself.

It loads the libraries once, and runs nothing of a user's. So every job starts from the same state,
whatever the last one imported, seeded or changed.

`multiprocessing`'s own fork server would run the user's script again in each job, and cannot be
given an environment. A pool would do many jobs in one process.
"""

import gc
import multiprocessing
import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import sudoku_interp as si
from sudoku_interp.sweeps import worker
from sudoku_interp.sweeps.job import JobFiles


def _get_ready() -> None:
    """Do once what every job would otherwise wait for."""
    # A collection would find nothing here, and in a fork it would copy every page that it reads.
    gc.disable()
    import torch

    # OpenMP hangs in the fork of a process that has used several threads.
    torch.set_num_threads(1)
    for name in dir(si):
        getattr(si, name)
    # This lists the solved grids, and is large enough to load Numba's attention loops.
    si.run(si.HookedSudokuTransformer(si.SudokuConfig(device="cpu")).eval(), si.hidden_singles(64))
    gc.freeze()
    gc.enable()


def _do(paths: JobFiles, threads: int, driver: Connection) -> None:
    import numpy as np
    import torch

    # The driver learns of the server's death when the last copy of this end is closed.
    driver.close()
    with paths.log.open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    torch.set_num_threads(threads)
    # Every fork would otherwise draw the same numbers. `random` sees to that itself.
    torch.seed()
    np.random.seed()
    worker.do_job(paths, gpus=0)


def serve(driver: Connection, threads: int) -> None:
    """Start each job that the driver sends, and send back its name and status when it ends."""
    _get_ready()
    context = multiprocessing.get_context("fork")
    running: list[BaseProcess] = []
    while True:
        # A killed job's own children can keep its sentinel open, so look again now and then.
        ready = wait([driver, *(job.sentinel for job in running)], timeout=1)
        for job in [job for job in running if job.sentinel in ready or not job.is_alive()]:
            job.join()
            running.remove(job)
            driver.send((job.name, job.exitcode))
        if driver in ready:
            paths = driver.recv()
            job = context.Process(target=_do, args=(paths, threads, driver), name=paths.name)
            job.start()
            running.append(job)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
