import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from sudoku_interp import (
    CONDITIONS,
    RECIPES,
    Grid,
    HookedSudokuTransformer,
    SudokuConfig,
    planted_model,
)
from sudoku_interp.model.positions import SCHEMES
from sudoku_interp.tasks.formats import TASKS
from sudoku_interp.tasks.splits import SPLITS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# Tiny tensors gain nothing from more threads, and lose much when the cores are busy.
torch.set_num_threads(1)

ROOT = Path(__file__).parent.parent
GRID = Grid.parse("1..4...5..2...1..45..2...1....6..3.2")
ARCHITECTURES = [(norm, p) for norm in ("pre", "post") for p in ("sinusoidal", "alibi", "srl")]
ARCHITECTURES += [("post", "alibi-whole"), ("pre", "srl-learned"), ("post", "rotary")]
#: For costly tests. Every shipped model is post-norm, so the quick tests take only those.
POST_NORM_QUICK = [
    pytest.param(*each, marks=[pytest.mark.slow] * (each[0] == "pre")) for each in ARCHITECTURES
]


def outside_data(name):
    folder = ROOT.parent / "shared" / "data" / name
    if not folder.is_dir():
        pytest.skip(f"the outside test files are not in {folder}")
    return folder


def example_plugin(folder):
    """The examples of docs/extending.md, as the file that the page asks for."""
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/extending.md").read_text())
    (folder / "mine.py").write_text("\n".join(blocks))
    return folder / "mine.py"


@pytest.fixture(autouse=True)
def forget_registered_names():
    before = [(names, dict(names)) for names in (CONDITIONS, RECIPES, SCHEMES, SPLITS, TASKS)]
    yield
    for names, items in before:
        names.clear()
        names.update(items)


def tiny_model(norm="post", positions="sinusoidal", **options):
    """Every weight is random, the norms' too, so that nothing cancels by accident."""
    torch.manual_seed(0)
    sizes = {"d_model": 16, "n_heads": 2, "d_mlp": 24, "device": "cpu"}
    config = SudokuConfig(**{**sizes, "norm": norm, "positions": positions, **options})
    model = HookedSudokuTransformer(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.25 * torch.randn_like(weight)
    return model


def tiny_recipe(base="fast-1", **changes):
    sizes = {"d_model": 8, "n_heads": 2, "d_mlp": 8, "batch_size": 4}
    data = {"hidden_singles": 20, "hidden_singles_alone": 20, "subtask_problems": 12}
    checks = {
        "updates": 8,
        "max_updates": 8,
        "validate_every": 4,
        "validation_size": 4,
        "test_size": 6,
    }
    return replace(RECIPES[base], **{"name": "tiny", **sizes, **data, **checks, **changes})


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def faulty():
    return planted_model(device="cpu")


@pytest.fixture(scope="session")
def trained():
    return HookedSudokuTransformer.from_pretrained("digits-unpadded", recipe="fast-1", device="cpu")


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=offline)


@pytest.fixture(params=["light", "dark"])
def page(browser, request):
    """Fails the test on any error or outside request. SCREENSHOTS names a folder for pictures."""
    page = browser.new_page(color_scheme=request.param, viewport={"width": 1280, "height": 1000})
    faults, local = [], ("file:", "data:", "blob:", "http://127.0.0.1:")
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda r: r.url.startswith(local) or faults.append(r.url))
    yield page
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{request.node.name}.png")
    page.close()
    assert faults == []
