"""A program written against a release keeps working, and gets the same numbers."""

import hashlib
import json

import pytest
import release
from conftest import ROOT
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp.model.positions import SCHEMES, Positions

STORED = ROOT / "tests/stored/release-b4661e9"
INTERFACE, NUMBERS, WEIGHTS = (
    json.loads((STORED / f"{name}.json").read_text())
    for name in ("interface", "numbers", "weights")
)


def accepts_the_same_calls(old, new):
    """Parameters keep their names, places and defaults, and any new one is optional."""

    def positional(parameters):
        return [p for p in parameters if p[1].startswith("POSITIONAL")]

    added = [p for p in new if p not in old]
    return (
        all(p in new for p in old)
        and positional(new)[: len(positional(old))] == positional(old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def test_every_released_name_argument_and_flag_remains():
    now, broken = release.interface(), []
    for name, old in INTERFACE.items():
        if name not in now:
            broken.append(name)
        elif isinstance(old, dict):
            broken += [name] * any(now[name][key] != value for key, value in old.items())
        elif name.startswith("sudoku-interp"):
            broken += [name] * (now[name] != old)
        elif old is not None and not accepts_the_same_calls(old, now[name]):
            broken.append(name)
    assert broken == []
    assert all(issubclass(SCHEMES[name], Positions) for name in ("sinusoidal", "alibi", "srl"))


def test_a_changed_signature_would_be_noticed():
    old = release.parameters(lambda a, b=1, *, c=2: None)
    assert accepts_the_same_calls(old, release.parameters(lambda a, b=1, d=0, *, e=0, c=2: None))
    for new in (
        lambda a, d=0, b=1, *, c=2: None,
        lambda a, b=2, *, c=2: None,
        lambda a, b=1: None,
        lambda a, b=1, *, c=2, e: None,
    ):
        assert not accepts_the_same_calls(old, release.parameters(new))


def test_shipped_names_keep_their_weights():
    now = {
        f"{model.recipe}/{model.path.name}": hashlib.sha256(model.path.read_bytes()).hexdigest()
        for model in si.shipped_models()
    }
    assert {name: now.get(name) for name in WEIGHTS} == WEIGHTS


@pytest.fixture(scope="module")
def numbers():
    return release.numbers()


@pytest.mark.parametrize("name", NUMBERS)
def test_released_numbers_come_out_again(numbers, name):
    assert_allclose(numbers[name], NUMBERS[name], atol=5e-3, rtol=1e-3)
