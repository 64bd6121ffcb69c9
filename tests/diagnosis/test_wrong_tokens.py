"""The mistakes that twins do not measure."""

import numpy as np
import pytest
import torch

import sudoku_interp as si
from sudoku_interp.diagnosis import wrong_tokens

Model = si.HookedSudokuTransformer


@pytest.mark.parametrize(("role", "word"), [("question", "is_filled"), ("line1.row", "6")])
def test_a_planted_wrong_token_is_traced_to_the_head_that_writes_it(role, word):
    model, rng = (
        Model.from_pretrained("digits-padded", 0, recipe="fast-1"),
        np.random.default_rng(0),
    )
    problems = si.hidden_singles(16, si.Scope(digits=(4,), rows=(1, 2), houses=("row",)))
    at, digits = 35 + problems.format.position(role), []
    right = problems.tokens[:, at + 1]
    lead = model.W_U[:, model.to_single_token(word)] - model.W_U[:, right].mean(dim=1)
    direction = torch.linalg.pinv(model.W_O[2, 1]).T @ lead

    def plant(z, hook):
        z[digits[-1] == model.to_single_token("4"), at, 1] += 300 * direction / direction.norm()

    model.register_forward_pre_hook(lambda _, inputs: digits.append(inputs[0][:, 46]))
    model.add_hook("blocks.2.attn.hook_z", plant)
    pairs = wrong_tokens.mistaken_pairs(model, problems, role, 4, rng)
    writer = wrong_tokens.writing_role(pairs)
    sweep = si.patch(
        model, pairs, si.make_sites(model, writer, ["z", "mlp_out"]), metric=si.token_difference
    )
    chosen = wrong_tokens.choose_carriers(model, sweep, pairs)
    assert chosen[0] == si.Site("z", 2, writer, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rows-hs-only", "columns-simultaneous", "columns-curriculum"])
def test_rows_and_columns_get_named_components(name):
    found = si.localise(Model.from_pretrained(name, recipe="fast-2"), n_twins=4)
    token = found.report["cases"][0]["wrong_token"]
    assert found.verdict in ("localised", "distributed")
    assert token["recovery"]["value"] > np.median(token["random_sets"]["recoveries"]) + 0.3
    assert len(found.headline.split()) <= 90
    assert "The wrong token comes" in found.headline
    assert "nearest problem within distribution" in found.to_html()
