"""Accuracy, where a shortcut or repeated puzzles could flatter it."""

import re

import numpy as np
import pytest
from conftest import GRID

import sudoku_interp as si
from sudoku_interp.model.scoring import _effective_size

load = si.HookedSudokuTransformer.from_pretrained


@pytest.fixture(scope="module")
def direct():
    return load("all-direct", recipe="fast-2")


def test_a_model_that_takes_a_shortcut_scores_chance_first(direct):
    table = si.evaluate(direct, n=400).to_frame().query("part == 'all'")
    assert table["problems"].tolist() == ["strict", "usual"]
    strict, usual = table.to_dict("records")
    assert strict["set"] == "within"
    assert strict["final_low"] < 0.5 < strict["final_high"] < 0.6
    assert usual["final_answer"] > 0.85
    assert direct.provenance.scores["within"]["final_answer"] < 0.55


def test_its_diagnosis_says_that_it_has_not_learned(direct):
    diagnosis = si.localise(direct, n_twins=4)
    assert diagnosis.verdict == "not learned"
    assert 40 < int(re.search(r"(\d+)% of strict", diagnosis.headline)[1]) < 60


def test_grids_with_no_strict_pair_cannot_pass_a_direct_model(direct):
    assert "within" not in si.evaluate(direct, [GRID]).scores
    assert si.localise(direct, [GRID], n_twins=2).verdict in ("inconclusive", "not learned")


def test_problems_that_go_alike_within_a_puzzle_count_as_one():
    puzzles = np.arange(200) // 10
    assert _effective_size(puzzles % 2 == 0, puzzles) == pytest.approx(20)
    assert _effective_size(np.arange(200) % 2 == 0, puzzles) == 200
    assert _effective_size(np.ones(200, dtype=bool), puzzles) == 20
