"""A program that follows the last release's docs keeps working, and gets the same numbers."""

import json

import pytest
import release
from conftest import ROOT
from numpy.testing import assert_allclose

STORED = ROOT / "tests/stored/release-a24ebb6"
DOCUMENTED, NUMBERS, WEIGHTS = (
    json.loads((STORED / f"{name}.json").read_text())
    for name in ("documented", "numbers", "weights")
)
#: The defaults that were corrected since.
NEW_DEFAULTS = {
    "Condition": {"alibi_scale": None, "question_supplied": None},
    "RECIPES[paper]": {"empty_cell_odds": 1.0},
    "Pairs.tokens": {"new_words": None},
}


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


def still_holds(name, old, new):
    if old is None:
        return True
    changed = NEW_DEFAULTS.get("Condition" if name.startswith("CONDITIONS") else name, {})
    if isinstance(old, dict):
        return (old | changed).items() <= new.items()
    wanted = [[p, kind, repr(changed[p]) if p in changed else default] for p, kind, default in old]
    return accepts_the_same_calls(wanted, new)


def test_every_documented_name_argument_and_flag_remains():
    now = release.interface()
    assert [name for name in DOCUMENTED if name not in now] == []
    assert [name for name, old in DOCUMENTED.items() if not still_holds(name, old, now[name])] == []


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


def test_released_recipes_keep_their_weights():
    now = release.weights()
    assert {name: now.get(name) for name in WEIGHTS} == WEIGHTS


@pytest.fixture(scope="module")
def numbers():
    return release.numbers()


@pytest.mark.parametrize("name", NUMBERS)
def test_released_numbers_come_out_again(numbers, name):
    assert_allclose(numbers[name], NUMBERS[name], atol=5e-3, rtol=1e-3)
