import json
from itertools import groupby

import numpy as np
import pytest
from conftest import ROOT, outside_data

import sudoku_interp as si
from sudoku_interp import HookedSudokuTransformer, InputError
from sudoku_interp.storage.checkpoints import read_checkpoint


def on(models):
    return pytest.mark.parametrize("shipped", models, ids=lambda m: f"{m.recipe}/{m.path.stem}")


every_model, some_models = on(si.shipped_models()), on(si.shipped_models()[::4])


def test_seeds_are_consecutive_and_a_newer_recipe_drops_none():
    counts = {}
    for (recipe, name), models in groupby(
        si.shipped_models(), lambda m: (m.recipe, m.provenance.condition.name)
    ):
        seeds = [m.provenance.seed for m in models]
        assert seeds == list(range(len(seeds)))
        assert len(seeds) >= counts.get(name, 1), (recipe, name)
        counts[name] = len(seeds)
    assert sum(m.path.stat().st_size for m in si.shipped_models()) <= 35_000_000


@every_model
def test_scores_match_the_results_and_a_fresh_sample(shipped):
    record = shipped.provenance
    recorded = ROOT / "results" / "runs" / shipped.recipe / f"{shipped.path.stem}.json"
    assert json.loads(recorded.read_text())["scores"] == record.scores
    assert record.scores["within"]["whole_sequence"] >= 0.99
    assert {w.dtype for w in read_checkpoint(shipped.path).weights.values()} == {
        np.dtype("float16")
    }
    model = HookedSudokuTransformer.from_pretrained(
        record.condition.name, record.seed, recipe=shipped.recipe
    )
    fresh = si.evaluate(model, n=100, sample_seed=1).scores
    assert fresh["within"]["whole_sequence"] >= 0.97
    stored = record.scores["held_out"]["whole_sequence"]
    assert fresh["held_out"]["whole_sequence"] == pytest.approx(stored, abs=0.15)


@pytest.mark.slow
@some_models
def test_the_stored_scores_are_those_of_the_stored_weights(shipped):
    measured = si.evaluate(HookedSudokuTransformer.from_pretrained(shipped.path)).scores
    for key, score in shipped.provenance.scores.items():
        assert measured[key] == pytest.approx(score, abs=0.005)


@pytest.mark.slow
@some_models
def test_trained_digits_of_the_solo_puzzles(shipped):
    puzzles = si.read_grids(outside_data("solo") / "puzzles.tsv")
    scores = si.evaluate(HookedSudokuTransformer.from_pretrained(shipped.path), puzzles).scores
    assert min(scores[f"within/{answer}"]["whole_sequence"] for answer in ("yes", "no")) >= 0.95


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name_or_path": "digits-unpaded"}, "Did you mean 'digits-unpadded'"),
        ({"name_or_path": "digits-padded", "seed": 99}, r"seeds \[0, 1, 2.*not 99"),
        ({"name_or_path": "digits-padded", "recipe": "slow"}, "'slow' recipe is shipped"),
        ({"name_or_path": si.shipped_models()[0].path, "seed": 1}, "is a path"),
    ],
)
def test_asking_for_what_is_not_shipped(arguments, message):
    with pytest.raises(InputError, match=message):
        HookedSudokuTransformer.from_pretrained(**arguments)
