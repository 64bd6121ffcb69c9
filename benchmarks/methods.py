"""Every public method, command and notebook against the matrix work that it does.

Each is timed at a usual size and at ten times it. `python benchmarks/methods.py NAME ...` runs some
rows alone. `matrix_work.py` says how the work is counted.
"""

import io
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
from matrix_work import Cost, processor_seconds, rate
from method_cases import CASES, FAILING, SEED, SOUND, Case, grids_file, model, problems
from timing import Row, Size

import sudoku_interp as si

HERE = Path(__file__).resolve().parent
_SOUND, _FAILING = ([name, "--seed", str(seed)] for name, seed in (SOUND, FAILING))
_QUESTION = "--grid 1..4...5..2...1..45..2...1....6..3.2 --cell 1,2 --digit 3 --house row"
#: What a command or a notebook runs first. The collector would search torch's objects in vain.
_COUNTING = """
import sys
from sudoku_interp.cli.shared import importing_torch
sys.path.append({here!r})
with importing_torch():
    import matrix_work
matrix_work.count_until_exit({file!r})
"""
_SHORT_RECIPE = """
with importing_torch():
    import method_cases
method_cases.si.register("short")(method_cases.short_recipe({updates}))
"""

Details = dict[str, Any]


def _show(result: si.Result) -> None:
    result.to_frame()
    result.plot().savefig(io.BytesIO())


def _method(case: Case, n: int, _: Path) -> Details:
    call, found = case.prepare(n), []
    details = Cost.of(lambda: found.append(call())).details()
    if isinstance(result := found[0], si.Result):
        shown = processor_seconds(partial(_show, result))
        details["table and figure, seconds"] = round(shown, 2)
    return details


def _counting(folder: Path) -> str:
    return _COUNTING.format(here=str(HERE), file=str(folder / "flops.json"))


def _in_another_process(call: Callable[[], Any], folder: Path) -> Details:
    seconds, count = processor_seconds(call), folder / "flops.json"
    return Cost(seconds, json.loads(count.read_text()) if count.exists() else {}).details()


def _command(folder: Path, *words: Any, plugin: str | None = "") -> Details:
    """Run a command from start to exit. With `plugin=None` it needs no torch and is not counted."""
    command = [sys.executable, "-m", "sudoku_interp", *map(str, words)]
    if plugin is not None:
        (folder / "counting.py").write_text(_counting(folder) + plugin)
        command += ["--device", "cpu", "--plugin", str(folder / "counting.py")]
    run = partial(subprocess.run, command, check=True, capture_output=True)
    return _in_another_process(run, folder)


def _train(n: int, folder: Path) -> Details:
    words = ["train", SOUND[0], "--out", folder / "run", "--recipe", "short", "--steps", n]
    return _command(folder, *words, plugin=_SHORT_RECIPE.format(updates=n))


def _evaluate(n: int, folder: Path) -> Details:
    return _command(folder, "evaluate", *_SOUND, "--problems", n, "--sample-seed", SEED)


def _localise(n: int, folder: Path) -> Details:
    words = ["--twins", n, "--sample-seed", SEED, "--out", folder / "report"]
    return _command(folder, "localise", *_FAILING, *words)


def _notebook(path: Path, _: int, folder: Path) -> Details:
    # The GPU job runs other parts of the benchmarks, and does not pack Jupyter.
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(_counting(folder)))
    client = NotebookClient(notebook, timeout=None, resources={"metadata": {"path": folder}})
    return _in_another_process(client.execute, folder)


def _rows() -> dict[str, tuple[int | None, str, Callable[[int, Path], Details]]]:
    """Each row's usual size, that size's unit and its measure. `doors.py` has the sweeps."""
    return {
        **{name: (case.usual, case.unit, partial(_method, case)) for name, case in CASES.items()},
        "sudoku-interp models": (None, "", lambda _, to: _command(to, "models", plugin=None)),
        "sudoku-interp grids": (
            1000,
            "grids",
            lambda n, to: _command(to, "grids", grids_file(n, to), plugin=None),
        ),
        "sudoku-interp ask": (
            None,
            "",
            lambda _, to: _command(to, "ask", *_SOUND, *_QUESTION.split()),
        ),
        "sudoku-interp evaluate": (40, "a set", _evaluate),
        "sudoku-interp train": (1, "updates", _train),
        "sudoku-interp localise": (3, "twins", _localise),
        **{
            path.name: (None, "", partial(_notebook, path))
            for path in sorted(HERE.parent.glob("notebooks/*.ipynb"))
        },
    }


def _load_everything() -> None:
    """Only commands and notebooks are timed with their imports, and with loading Numba's loops."""
    for name in dir(si):
        getattr(si, name)
    si.fine_tune(model(), problems(16), steps=1, rehearse=False)
    _show(si.logit_lens(model(), problems(2)))


def table(rows: Sequence[Row]) -> str:
    """Return the rows as text, with those furthest from their matrix work first."""
    columns = {"seconds": "s", "matrix seconds": "matrix s", "times the matrix work": "ratio"}
    lines = {
        row.name: {
            "usual size": row.details["usual size"],
            **{
                label + short: row.details.get(size, {}).get(key)
                for size, label in (("usual", ""), ("tenfold", "10x: "))
                for key, short in columns.items()
            },
        }
        for row in rows
    }
    frame = pd.DataFrame(list(lines.values()), list(lines)).fillna(float("nan"))
    order = frame["10x: ratio"].fillna(frame["ratio"]).sort_values(ascending=False).index
    return frame.loc[order].to_string(na_rep="")


def compare_methods(device: torch.device, size: Size, names: Sequence[str] = ()) -> Iterator[Row]:
    """Always on the CPU. Unless the size is "full", this takes the usual sizes only."""
    _load_everything()
    rates = {precision: round(rate(precision) / 1e9) for precision in ("float32", "bfloat16")}
    yield Row("the matrix rate of the methods' table", details={"GFLOP/s": rates})
    known, rows = _rows(), []
    for name in names or known:
        usual, unit, measure = known[name]
        details: Details = {"usual size": f"{usual} {unit}" if usual else ""}
        sizes = {"usual": 1, "tenfold": 10} if usual and size == "full" else {"usual": 1}
        for label, times in sizes.items():
            with TemporaryDirectory() as folder:
                details[label] = measure(times * (usual or 1), Path(folder))
        rows.append(Row(name, details=details))
        yield rows[-1]
    print(table(rows))


if __name__ == "__main__":
    for row in compare_methods(torch.device("cpu"), "full", sys.argv[1:]):
        print(row.name, json.dumps(row.details), flush=True)
