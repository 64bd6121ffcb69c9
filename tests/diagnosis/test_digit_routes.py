"""The routes by which the prompt's digit reaches the read-out."""

import pytest
from conftest import tiny_model

import sudoku_interp as si
from sudoku_interp.diagnosis.digit_routes import trace_digit
from sudoku_interp.report.sentences.routes import digit_routes
from sudoku_interp.tasks.twins import NoTwinsError

TWINS = si.make_twins(8, line=None)
SIDES = TWINS.with_digit(4), [TWINS.with_digit(digit) for digit in (1, 2, 3, 6)]


def values(carried):
    return {route: round(each["value"]) for route, each in carried["routes"].items()}


def told(found):
    case = {"name": "digit 4", "routes": found}
    return list(digit_routes({"cases": [case]}, case))


def test_the_planted_route_is_found_and_only_held_out_hidden_singles_lose_it(faulty):
    found = trace_digit(faulty, SIDES)
    planted = {"candidate": 0, "question": 0, "lines": 10}
    assert values(found["trained"]) == values(found["naked"]) == planted
    assert values(found["held_out"]) == dict.fromkeys(planted, 0)
    assert found["without_extra_words"]["value"] == pytest.approx(0, abs=0.1)


def test_hiding_the_extra_words_mends_a_fault_that_they_cause():
    found = trace_digit(si.planted_model("context", device="cpu"), SIDES)
    assert found["without_extra_words"]["value"] == pytest.approx(10, abs=0.1)


def test_a_sound_model_is_not_said_to_lose_its_route():
    sentences = told(trace_digit(si.planted_model(None, device="cpu"), SIDES))
    assert "not clearly less" in sentences[1].text
    assert all(sentence.rank is None for sentence in sentences)


@pytest.mark.slow
def test_two_failing_models_get_different_reasons():
    load = si.HookedSudokuTransformer.from_pretrained
    paper, narrow = (
        " ".join(each.text for each in told(trace_digit(model, SIDES)))
        for model in (load("digits-unpadded", 3), load("digits-unpadded", 3, recipe="fast-2"))
    )
    assert paper.startswith("A copy at the question word carries trained digits")
    assert narrow.startswith("The digit's own token carries trained digits")
    assert "There it arrives most through a copy in each line" in narrow


def test_a_model_of_one_layer_has_no_routes_to_compare():
    with pytest.raises(NoTwinsError, match="one layer"):
        trace_digit(tiny_model(n_layers=1), SIDES)
