import numpy as np
import pytest
import torch
from conftest import tiny_model

import sudoku_interp as si

TWINS = si.make_twins(6, line=None)
OTHERS = si.make_twins(4, line=None, seed=99)


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("final_norm", [True, False])
def test_the_lens_ends_at_the_output_and_attributions_sum_to_it(norm, final_norm):
    model = tiny_model(norm, final_norm=final_norm)
    logits = model(model.to_tokens(TWINS.free))[:, 36 + 20].detach()
    plain = logits[:, model.to_single_token("no")] - logits[:, model.to_single_token("yes")]
    for given, line, expected in (
        (TWINS, None, si.twin_difference(model, TWINS)),
        (TWINS.free, 2, plain),
    ):
        lens, parts = (f(model, given, line=line) for f in (si.logit_lens, si.logit_attribution))
        np.testing.assert_allclose(lens.values[-1], expected, atol=1e-4)
        np.testing.assert_allclose(parts.values.sum(axis=0), expected, atol=1e-4)
    assert parts.labels[3:6] == ["L0H0", "L0H1", "L0 MLP"]


@pytest.mark.parametrize("force", [False, True])
def test_steering_equals_hooks_written_out(model, force):
    twins, model = si.make_twins(3), model.declare_training("digits-unpadded")
    sites = [si.Site("pattern", 0, "readout", 1), si.Site("pattern", 2, "readout")]
    result = (si.force_attention if force else si.knock_out)(model, twins, "candidate", [sites])

    def hook(scores, hook):
        hidden = (torch.arange(scores.shape[-1]) == 46) != force
        scores[:, slice(1, 2) if hook.layer() == 0 else slice(None), 51, hidden] = -torch.inf

    hooks = [(f"blocks.{layer}.attn.hook_attn_scores", hook) for layer in (0, 2)]
    with model.hooks(hooks):
        expected = si.twin_difference(model, twins)
    np.testing.assert_allclose(result.effect[0, 0] + result.recipient[0], expected, atol=1e-5)
    assert np.abs(result.effect).max() > 1e-4
    assert not model.is_hooked()


def test_each_result_saves_loads_and_draws(model, tmp_path):
    results = [
        si.logit_lens(model, TWINS),
        si.knock_out(model, TWINS, ["blocker", "other_peers"]),
        si.linear_probe(model, "blocked", TWINS, {"_$a$": OTHERS}, role="queried_cell"),
    ]
    for index, result in enumerate(results):
        result.save(tmp_path / str(index))
        again = type(result).load(tmp_path / str(index))
        assert again.to_frame().equals(result.to_frame())
        assert again._repr_html_().startswith("<img")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: si.knock_out(m, TWINS, "blokcer"), "Did you mean 'blocker'"),
        (lambda m: si.knock_out(m, TWINS, "solution"), "cannot be changed"),
        (lambda m: si.knock_out(m, TWINS, "all"), "cannot be changed"),
        (lambda m: si.knock_out(m, TWINS, "row", si.Site("z", 0)), "pattern"),
        (lambda m: si.logit_lens(m, TWINS, line=2), "their own lines"),
        (lambda m: si.logit_attribution(m.train(), TWINS), "eval mode"),
        (lambda m: si.linear_probe(m, "digit", TWINS, {"a": OTHERS}), "target"),
        (lambda m: si.linear_probe(m, "blocked", TWINS, TWINS), "at least one set"),
        (lambda m: si.linear_probe(m, "blocked", TWINS.free, {"a": OTHERS}, role="x"), "role"),
        (
            lambda m: si.linear_probe(m, "candidate", TWINS.with_digit(2), {"a": OTHERS}),
            "same label",
        ),
        (lambda m: si.trace_circuit(m, TWINS, OTHERS), "no circuit to trace"),
        (lambda m: si.trace_circuit(m, TWINS, TWINS.as_naked_singles()), "one format"),
    ],
)
def test_an_impossible_question_is_refused(model, call, message):
    with pytest.raises(si.InputError, match=message):
        call(model)
