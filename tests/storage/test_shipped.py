import json
import re
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from conftest import ROOT, outside_data

import sudoku_interp as si
from sudoku_interp import HookedSudokuTransformer, InputError
from sudoku_interp.storage import files, model_index
from sudoku_interp.storage.checkpoints import provenance_from, read_checkpoint
from sudoku_interp.storage.model_index import model_folders
from sudoku_interp.storage.shipped import locate, most_failing
from sudoku_interp.training.start import starting_model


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


SAMPLE = si.shipped_models()[::6]
every_model, some_models = on(si.shipped_models()), on(SAMPLE)
SMALL = [model for model in SAMPLE if model.recipe in ("fast-1", "fast-2")]


def test_seeds_are_consecutive_and_a_newer_recipe_drops_none():
    counts = {}
    for (recipe, name), models in groupby(
        si.shipped_models(), lambda m: (m.recipe, m.provenance.condition.name)
    ):
        seeds = [m.provenance.seed for m in models]
        assert seeds == list(range(len(seeds)))
        if recipe.startswith("fast"):
            assert len(seeds) >= counts.get(name, 1), (recipe, name)
            counts[name] = len(seeds)


def test_each_checkpoint_is_kept_once_and_is_in_the_index():
    found = [path for folder in model_folders() for path in folder.glob("*/*.safetensors")]
    assert sorted(found) == sorted(model.path for model in si.shipped_models())


def test_a_name_gives_the_newest_fast_recipe():
    for model in si.shipped_models():
        assert locate(model.provenance.condition.name).parent.name == si.RECIPES["fast"].name


def test_without_the_data_package_a_name_never_gives_another_model(monkeypatch):
    """The wheel holds seed 2 of `fast-2`, and not of `fast-3`."""
    monkeypatch.setattr(model_index, "find_spec", lambda name: None)
    assert locate("digits-unpadded", 2, "fast-2").exists()
    with pytest.raises(InputError, match=r"seed 2 \(fast-3\).*pip install \./models"):
        HookedSudokuTransformer.from_pretrained("digits-unpadded", 2)
    assert most_failing("digits-unpadded").is_installed
    assert not all(model.is_installed for model in si.shipped_models())


def test_the_wheel_holds_what_the_readme_and_the_notebooks_load(monkeypatch):
    monkeypatch.setattr(model_index, "find_spec", lambda name: None)
    texts = [(ROOT / "README.md").read_text()]
    for path in ROOT.glob("notebooks/*.ipynb"):
        texts += ["".join(cell["source"]) for cell in json.loads(path.read_text())["cells"]]
    calls = re.findall(r"from_pretrained(\([^()]*\))", "\n".join(texts))
    assert len(calls) > 5
    for call in calls:
        assert eval(f"locate{call}").exists()


def test_a_run_starts_from_the_shipped_model_of_its_own_recipe():
    for recipe, width in (("fast-1", 128), ("fast-2", 160), ("a recipe of one's own", 256)):
        assert starting_model("digits-unpadded", recipe).cfg.d_model == width


@every_model
def test_the_index_agrees_with_the_file(shipped):
    record = shipped.provenance
    header = files.read_arrays(shipped.path, "checkpoint", header_only=True)[0]["provenance"]
    stored = provenance_from(header)
    assert replace(stored, scores=record.scores) == record
    if "within" in stored.scores:
        assert stored.scores == record.scores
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


@on(si.shipped_models(), quick=SMALL)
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
@on([model for model in SAMPLE if model.provenance.condition.stepwise])
def test_trained_digits_of_the_solo_puzzles(shipped):
    """A model that answers directly has learned only the shortcuts, so it is left out."""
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
