import json
from itertools import groupby

import numpy as np
import pytest
from conftest import ROOT, outside_data

import sudoku_interp as si
from sudoku_interp import HookedSudokuTransformer, InputError
from sudoku_interp.storage import files
from sudoku_interp.storage.checkpoints import read_checkpoint


def on(models, quick=None):
    """Those not among `quick`, if that is given, are slow."""
    cases = [
        pytest.param(
            m,
            id=f"{m.recipe}/{m.path.stem}",
            marks=() if quick is None or m in quick else pytest.mark.slow,
        )
        for m in models
    ]
    return pytest.mark.parametrize("shipped", cases)


SAMPLE = si.shipped_models()[::4]
every_model, some_models = on(si.shipped_models()), on(SAMPLE)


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
def test_scores_match_the_results(shipped):
    record = shipped.provenance
    recorded = ROOT / "probes" / "results" / "runs" / shipped.recipe / f"{shipped.path.stem}.json"
    stored = files.read_arrays(shipped.path, "checkpoint", header_only=True)[0]["provenance"]
    assert list(json.loads(recorded.read_text())["scores"].values()) == list(
        stored["scores"].values()
    )
    assert next(iter(record.scores)) == "within"
    assert ("held_out" in record.scores) == (record.condition.split.kind != "all")
    assert {w.dtype for w in read_checkpoint(shipped.path).weights.values()} == {
        np.dtype("float16")
    }


@every_model
def test_a_model_is_near_perfect_or_had_no_room_for_another_decay(shipped):
    record, recipe = shipped.provenance, si.RECIPES[shipped.recipe]
    capped = record.updates + recipe.updates * recipe.decay_share > recipe.max_updates
    assert record.scores["usual_within"]["whole_sequence"] >= 0.99 or capped


@on(si.shipped_models(), quick=SAMPLE)
def test_scores_hold_on_a_fresh_sample(shipped):
    record = shipped.provenance
    model = HookedSudokuTransformer.from_pretrained(
        record.condition.name, record.seed, recipe=shipped.recipe
    )
    fresh = si.evaluate(model, n=100, sample_seed=1).scores
    for name in {"within", "held_out", "usual_within", "usual_held_out"} & set(record.scores):
        stored = record.scores[name]["whole_sequence"]
        noise = 0.15 if 0.01 < stored < 0.99 else 0.03
        assert fresh[name]["whole_sequence"] == pytest.approx(stored, abs=noise)


@pytest.mark.slow
@some_models
def test_the_stored_scores_are_those_of_the_stored_weights(shipped):
    measured = si.evaluate(HookedSudokuTransformer.from_pretrained(shipped.path)).scores
    for key, score in shipped.provenance.scores.items():
        for name in ("n", "final_answer", "whole_sequence"):
            assert measured[key][name] == pytest.approx(score[name], abs=0.005)


@pytest.mark.slow
@some_models
def test_trained_digits_of_the_solo_puzzles(shipped):
    puzzles = si.read_grids(outside_data("solo") / "puzzles.tsv")
    scores = si.evaluate(HookedSudokuTransformer.from_pretrained(shipped.path), puzzles).scores
    assert (
        min(scores[f"usual_within/{answer}"]["whole_sequence"] for answer in ("yes", "no")) >= 0.95
    )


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
