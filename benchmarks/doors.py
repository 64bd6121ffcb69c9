"""What users wait for besides a method: a sweep of small probes, new problems and a diagnosis."""

import runpy
import time
import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from matrix_work import Cost, processor_seconds
from method_cases import SEED, SOUND, problems
from timing import Row, Size, require_close

import sudoku_interp as si
from sudoku_interp.storage.shipped import most_failing

#: A row's ratio is the peer's time over ours, so this is the target "within 1.5 times".
_WITHIN_HALF_AGAIN = round(1 / 1.5, 2)
_PROBE = f"""
import sudoku_interp as si

def measure(model, sample):
    twins = si.make_twins(16, seed={SEED} + sample)
    return si.patch(model, twins, si.make_sites(model, ["candidate", "readout"], "z"))

def loop(jobs):
    model = si.HookedSudokuTransformer.from_pretrained(*{SOUND}, device="cpu")
    return [measure(model, sample).to_frame() for sample in range(jobs)]
"""
_SWEEP = f"""
[[probe]]
probes = "probe.py:measure"
models = "{SOUND[0]}"
seeds = {SOUND[1]}
vary = {{{{ sample = {{samples}} }}}}
"""


def _sweep_and_loop(jobs: int, folder: Path) -> tuple[float, Cost]:
    """Both are called from this process, as from a notebook, and the loop loads its model once."""
    (folder / "probe.py").write_text(_PROBE)
    (file := folder / f"{jobs}.toml").write_text(_SWEEP.format(samples=list(range(jobs))))
    loop, tables = runpy.run_path(str(folder / "probe.py"))["loop"], []
    loop(1)
    ours = processor_seconds(
        lambda: tables.append(si.sweep(file, device="cpu", progress=False).table)
    )
    plain = Cost.of(lambda: tables.append(pd.concat(loop(jobs))))
    found, expected = (table["effect"].to_list() for table in tables)
    require_close("a sweep", found, expected, 1e-4)
    return ours, plain


def _small_probes(size: Size) -> Iterator[Row]:
    few, many = (10, 100) if size == "full" else (1, 3)
    with TemporaryDirectory() as folder:
        runs = {jobs: _sweep_and_loop(jobs, Path(folder)) for jobs in (few, many)}
    for jobs, (ours, plain) in runs.items():
        details = {"sweep": Cost(ours, plain.flops).details(), "plain loop": plain.details()}
        target = _WITHIN_HALF_AGAIN if jobs == 100 else None
        yield Row(f"a sweep of {jobs} small probes", plain.seconds / ours, target, details)
    each = (runs[many][0] - runs[few][0]) / (many - few)
    work = runs[many][1].seconds / many
    seconds = {"sweep": each, "plain loop": work, "to start": runs[few][0] - few * each}
    details = {"seconds": {name: round(value, 3) for name, value in seconds.items()}}
    yield Row("each further probe of a sweep", work / each, None, details)


def _full_houses(n: int) -> Row:
    """The two take turns, over several seeds, since a seed decides how many rounds each draws."""
    seconds = {"full_houses": 0.0, "hidden_singles": 0.0}
    for seed in range(SEED, SEED + 5):
        for name in seconds:
            seconds[name] += processor_seconds(partial(getattr(si, name), n, seed=seed)) / 5
    ratio = seconds["hidden_singles"] / seconds["full_houses"]
    details = {"seconds": {name: round(value, 3) for name, value in seconds.items()}}
    return Row(f"{n:,} Full Houses against Hidden Singles", ratio, _WITHIN_HALF_AGAIN, details)


def _counterfactuals(n: int) -> Row:
    some = problems(2000)
    tracemalloc.start()
    made = si.make_counterfactuals("candidate", some, n)
    kept, peak = (round(size / 1e6) for size in tracemalloc.get_traced_memory())
    tracemalloc.stop()
    return Row(f"{len(made):,} counterfactuals", details={"MB": {"result": kept, "peak": peak}})


def compare_doors(device: torch.device, size: Size) -> Iterator[Row]:
    """Always on the CPU."""
    yield from map(_counterfactuals, (30_000, 300_000))
    yield from map(_full_houses, (2000, 20_000))
    yield from _small_probes(size)


def time_localise(device: torch.device, size: Size) -> Iterator[Row]:
    """The diagnosis of the model that `sudoku-interp localise` takes by default."""
    path = most_failing("digits-unpadded").path
    model = si.HookedSudokuTransformer.from_pretrained(path, device="cpu")
    times: list[float] = []
    twins = 2 if size == "tiny" else None
    start = time.process_time()
    cost = Cost.of(
        lambda: si.localise(
            model, n_twins=twins, announce=lambda _: times.append(time.process_time() - start)
        )
    )
    details = {**cost.details(), "seconds to the headline": round(times[0], 1)}
    yield Row("localise, by default", details=details)
