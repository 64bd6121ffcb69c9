"""What users copy from runs: the probe scripts and the notebooks."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT
from matplotlib.figure import Figure
from small_models import use_fast_2

import sudoku_interp as si

SCRIPTS = sorted(path for path in (ROOT / "probes").glob("*.py") if "__main__" in path.read_text())
FOLDERS = ("probes", "probes/algorithm", "probes/cause")
PUBLIC = sorted(path for folder in FOLDERS for path in (ROOT / folder).glob("*.py"))
#: The notebooks of the three main probes.
WITH_CIRCUITSVIS = ("2_attention", "3_patching", "4_rotation")


@pytest.mark.parametrize("script", PUBLIC, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_scripts_use_only_the_public_interface(script):
    source = script.read_text()
    assert "sudoku_interp." not in source
    assert set(re.findall(r"\bsi\.(\w+)", source)) <= set(si.__all__)


def plotted(figure):
    """Every finite number that a figure draws as an image, a line, a bar or a point."""
    arrays = []
    for axes in figure.axes:
        arrays += [image.get_array() for image in axes.images]
        arrays += [line.get_xydata() for line in axes.lines]
        arrays += [marks.get_offsets() for marks in axes.collections]
        arrays += [bar.get_patch_transform().get_matrix() for bar in axes.patches]
    return np.ma.masked_invalid(np.concatenate([[], *map(np.ravel, arrays)])).compressed()


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_a_script_s_table_and_figures_come_from_the_model(tmp_path, monkeypatch, script):
    drawn, savefig = {}, Figure.savefig

    def keep(figure, path, **options):
        if isinstance(path, Path):  # A report keeps its pictures in memory.
            drawn[str(path)] = plotted(figure)
        savefig(figure, path, **options)

    monkeypatch.setattr(Figure, "savefig", keep)
    use_fast_2(monkeypatch)
    monkeypatch.syspath_prepend(script.parent)
    models = ["digits-unpadded:1", "digits-unpadded:2"]
    monkeypatch.setattr(sys, "argv", [script.name, *models, "-n", "4", "--out", str(tmp_path)])
    runpy.run_path(str(script), run_name="__main__")

    table = pd.read_csv(tmp_path / f"{script.stem}.csv").set_index("model").select_dtypes(float)
    first, second = (table.loc[[f"digits-unpadded-{seed}"]].to_numpy() for seed in (1, 2))
    assert np.isfinite(first).any(axis=1).mean() > 0.5
    assert not np.array_equal(first, second, equal_nan=True)
    assert set(drawn) == set(map(str, tmp_path.rglob("*.png")))
    assert all(len(set(numbers)) > 1 for numbers in drawn.values())
    first, second = (
        np.concatenate([x for path, x in drawn.items() if f"unpadded-{seed}" in path])
        for seed in (1, 2)
    )
    assert not np.array_equal(first, second)


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [path for path in SCRIPTS if path.stem not in ("digit_rotation", "training_course")],
    ids=lambda path: path.stem,
)
def test_a_script_that_skips_every_model_fails(tmp_path, monkeypatch, capsys, script):
    use_fast_2(monkeypatch)
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [script.name, "all-direct", "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr()
    assert "applies to none of those models" in printed.err
    assert "Table" not in printed.out


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebooks_run_and_draw(tmp_path, path):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert sum("image/png" in str(data) for data in shown) >= 3
    assert not [data for data in shown if "np.float" in data.get("text/plain", "")]
    if path.stem in WITH_CIRCUITSVIS:
        assert any("circuits-vis" in data.get("text/html", "") for data in shown)
    printed = [o for cell in notebook.cells for o in cell.get("outputs", []) if "text" in o]
    assert not [output["text"] for output in printed if "UserWarning" in output["text"]]
