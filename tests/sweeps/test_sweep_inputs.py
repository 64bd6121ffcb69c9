"""Odd numbers, changed helpers, patterns and huge sizes in what a sweep is given."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sweeping import probe_file, training_file

import sudoku_interp as si
from sudoku_interp import InputError
from sudoku_interp.sweeps.plan import SweepFile


def test_a_sweep_keeps_tiny_and_infinite_numbers_and_notices_a_changed_helper(tmp_path):
    code = (
        "from helper import TINY\n"
        "def measure(model):\n"
        "    return {'a': TINY, 'b': float('inf'), 'c': float('nan')}"
    )
    (tmp_path / "helper.py").write_text("from deeper import TINY")
    (tmp_path / "deeper.py").write_text("TINY = 1.23e-14")
    path = probe_file(tmp_path, code)
    si.sweep(path, device="cpu", progress=False)
    table = pd.read_csv(tmp_path / "probes-results/table.csv")
    np.testing.assert_array_equal(table[["a", "b", "c"]], [[1.23e-14, np.inf, np.nan]])
    (tmp_path / "unrelated.py").write_text("")
    assert si.sweep(path, progress=False).skipped
    (tmp_path / "deeper.py").write_text("TINY = 1")
    with pytest.raises(InputError, match=r"deeper\.py had other content"):
        si.sweep(path)

    (record,) = (tmp_path / "probes-results/records").iterdir()
    stored = json.loads(record.read_text())
    del stored["settings"]["helpers"]
    record.write_text(json.dumps(stored))
    assert si.sweep(path, progress=False).skipped
    del stored["columns"]
    record.write_text(json.dumps(stored))
    with pytest.raises(InputError, match=r"is damaged .*columns"):
        si.sweep(path)


def test_a_sweep_s_pattern_matches_shipped_names(tmp_path):
    (tmp_path / "s.toml").write_text('[[probe]]\nprobes = "evaluate"\nmodels = ["rows-*"]')
    found = {job.labels["condition"] for job in SweepFile.read(tmp_path / "s.toml").jobs({})}
    assert found == {"rows-hs-only", "rows-simultaneous", "rows-curriculum"}


def test_a_huge_grid_is_refused_before_it_is_expanded(tmp_path):
    numbers = list(range(1, 10_001))
    path = training_file(tmp_path, f"vary = {{warmup = {numbers}, clip = {numbers}}}")
    SweepFile.read(path)
    tracemalloc.start()
    with pytest.raises(InputError, match="at most 10,000 jobs"):
        si.sweep(path)
    assert tracemalloc.get_traced_memory()[1] < 50e6
    tracemalloc.stop()
