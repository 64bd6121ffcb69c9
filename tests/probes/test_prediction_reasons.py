import importlib

from conftest import ROOT

import sudoku_interp as si


def test_the_question_word_is_marked_as_greedy_generation_writes_it(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "probes")
    reasons = importlib.import_module("prediction_reasons")
    # This seed sometimes asks a Full House's question after digit 4, so both outcomes occur.
    model = si.HookedSudokuTransformer.from_pretrained("digits-unpadded", seed=0, recipe="fast-2")
    problems = si.hidden_singles(48).with_digit(4)
    written = sum("can_contain" in reply.text for reply in model.solve(problems))
    assert 0 < written < len(problems)
    assert reasons.right_questions(model, problems) == written
