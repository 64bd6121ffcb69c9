"""The docs: their examples run, their links lead somewhere, and the reference is up to date."""

import inspect
import re
import runpy
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import pytest
from conftest import ROOT
from small_models import use_fast_2

import sudoku_interp as si
from sudoku_interp.engine import grouping

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LINKING = [*PAGES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("notebooks/*.ipynb"))]
LINKING += sorted([*ROOT.glob("probes/README.md"), *ROOT.glob("probes/*/README.md")])
EXAMPLES = {
    page.stem: blocks
    for page in PAGES
    if (blocks := re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8")))
}
#: At the small scale, no argument of a method is larger than this.
MOST = {"steps": 2, "epochs": 1, "refine": 2, "random": 1, "n": 4, "keep": 0.01}
#: These take the place of an argument that is None, and would stand for a long list.
SHORT_LISTS = {"sites": [si.Site("z", 0, "readout", 1)], "sizes": [2, 20]}
#: It also gets only a few problems and sites, unless it would refuse so few.
FEW = 3
NEED_MANY = ("compare_models", "interchange", "linear_probe", "repair")


def shrunk(name, value):
    if value is None:
        return SHORT_LISTS.get(name)
    is_many_sites = name == "sites" and isinstance(value, list)
    if is_many_sites or isinstance(value, si.Problems | si.Twins | si.Pairs):
        return value[:FEW]
    if isinstance(value, si.Recipe):
        return replace(value, hidden_singles=8, batch_size=2, validation_size=2, test_size=2)
    return min(value, MOST[name]) if name in MOST else value


def at_a_small_scale(method):
    def call(*arguments, **options):
        given = inspect.signature(method).bind(*arguments, **options)
        given.apply_defaults()
        given.arguments.update({name: shrunk(name, x) for name, x in given.arguments.items()})
        return method(*given.args, **given.kwargs)

    return call


@pytest.fixture
def small_scale(monkeypatch):
    """Use small models, and shrink what each function that runs or trains one is given."""
    use_fast_2(monkeypatch)
    monkeypatch.setitem(si.RECIPES, "fast", si.RECIPES["fast-2"])
    for name in set(si.__all__) - set(NEED_MANY):
        method = getattr(si, name)
        is_function = inspect.isfunction(method)
        if is_function and {"model", "recipe"} & set(inspect.signature(method).parameters):
            monkeypatch.setattr(si, name, at_a_small_scale(method))
    # The labels of `to_frame(by=)` are cut short with the examples that they belong to.
    groups = grouping._groups
    monkeypatch.setattr(grouping, "_groups", lambda by, kept: groups(by[: len(kept)], kept))


def source_of(page):
    """Return a page's examples as one program. Training features needs the ecosystem extra."""
    has_extra = find_spec("sae_lens") is not None
    return "\n".join(each for each in EXAMPLES[page] if has_extra or "train_features" not in each)


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run_at_a_small_scale(page, small_scale, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(source_of(page), page, "exec"), {"__name__": "__main__"})


@pytest.mark.slow
@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run_as_written(page, tmp_path):
    command = [sys.executable, "-c", source_of(page)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_public_name_loads():
    assert all(getattr(si, name) is not None for name in si.__all__)
    assert not hasattr(si, "Nothing")


def test_the_reference_is_up_to_date():
    page = runpy.run_path(str(ROOT / "docs/reference.py"))["page"]()
    assert page == (ROOT / "docs/reference.md").read_text("utf-8"), "run make reference"
    assert not [name for name in si.__all__ if f"\n{name}(" in page], "these lack a docstring"
    listed = re.findall(r"(?m)^### `(\w+)`", page)
    assert sorted(listed) == sorted(si.__all__), "give each name one section in docs/reference.py"


@pytest.mark.parametrize("page", LINKING, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            slugs = [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
            assert anchor in slugs, (path, anchor)


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\(docs/(\w+\.md)", PAGES[0].read_text("utf-8"))
    assert set(linked) == {page.name for page in PAGES[1:]}
