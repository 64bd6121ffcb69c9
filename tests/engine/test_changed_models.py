"""Every public method gives a changed model's own answer, or refuses.

Each change has a twin: a model of ours whose weights compute the same function, so that the fast
paths on the twin give the answer that is required.
"""

import inspect
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import sudoku_interp as si
from sudoku_interp import InputError
from sudoku_interp.model.first_layer import first_layer
from sudoku_interp.tasks.vocabulary import YES

Model = si.HookedSudokuTransformer
HEAD = si.Site("z", 0, "readout", 1)
STREAM, NEURON = si.Site("resid_pre", 1, "readout"), si.Site("pre", 1, "readout", neuron=0)
SWAPS, NEW_SWAPS = (
    si.make_counterfactuals("row", si.hidden_singles(200, seed=seed), 8) for seed in (0, 1)
)
FRESH = si.make_twins(2, seed=1000)


def weights(model):
    return torch.cat(
        [weight.detach().flatten() for name, weight in model.named_parameters() if "W_Q" in name]
    )


def pairs(t):
    return si.Pairs(t.blocked.rotate(1), t.free)


def features(model, twins):
    pytest.importorskip("sae_lens")
    return si.train_features(model, STREAM, twins, FRESH, features=4, k=2, steps=1).margins[[0, 3]]


def repaired(model):
    """A model this small may have no edit that helps."""
    try:
        return si.repair(model, n=8)
    except InputError as error:
        if "no edit was found" not in str(error):
            raise
        return model._copy()


def with_ids(reply):
    return [hash(word) % 1000 for word in reply.text.split()]


METHODS = {
    "run": lambda m, t: si.run(m, t, [si.Mean(HEAD)]),
    "activations": lambda m, t: si.activations(m, t, si.Site("post", 1, "readout")).float(),
    "solve": lambda m, t: with_ids(m.solve(t.free[0], interventions=[si.Zero(HEAD)])),
    "evaluate": lambda m, t: si.evaluate(m, n=2).to_frame()["final_answer"],
    "attention_patterns": lambda m, t: si.attention_patterns(m, t).weights,
    "figure_2": lambda m, t: si.figure_2(m, t[0]).logit_difference,
    "explore": lambda m, t: si.explore(m, t.free[0]).replies,
    "twin_difference": lambda m, t: si.twin_difference(m, t),
    "patch": lambda m, t: si.patch(m, pairs(t), HEAD).effect,
    "patch_twins": lambda m, t: si.patch_twins(m, t.with_digit(1), t, HEAD).effect,
    "patch_naked_into_hidden": lambda m, t: si.patch_naked_into_hidden(m, t, HEAD).effect,
    "patch_layouts": lambda m, t: si.patch_layouts(m, t, HEAD).effect,
    "patch_paths": lambda m, t: si.patch_paths(m, pairs(t)).effect,
    "attribute_paths": lambda m, t: si.attribute_paths(m, pairs(t)).effect,
    "digit_rotation": lambda m, t: si.digit_rotation(m, t.free).ablated_margin,
    "logit_lens": lambda m, t: si.logit_lens(m, t.free).values,
    "logit_attribution": lambda m, t: si.logit_attribution(m, t.free).values,
    "linear_probe": lambda m, t: si.linear_probe(m, "blocked", t, {"new": FRESH}).accuracy[:, 1:],
    "knock_out": lambda m, t: si.knock_out(m, t, "blocker").effect,
    "force_attention": lambda m, t: si.force_attention(m, t, "candidate").effect,
    "trace_circuit": lambda m, t: si.trace_circuit(m, t, FRESH, steps=1).whole,
    "cross_contexts": lambda m, t: si.cross_contexts(m, t, [1]).twin_difference,
    "match_digits": lambda m, t: si.match_digits(m, t).scores,
    "split_attention": lambda m, t: si.split_attention(m, t).attention,
    "weigh_hypotheses": lambda m, t: si.weigh_hypotheses(m, t, FRESH, 4).gap["value"],
    "trace_edges": lambda m, t: si.trace_edges(m, t, FRESH, steps=2, sizes=[], random=0).values,
    "run_edges": lambda m, t: np.nan_to_num(si.run_edges(m, t, [])["value"]),
    "find_subspace": lambda m, t: (
        si.find_subspace(
            m, STREAM, SWAPS, {"new": NEW_SWAPS}, epochs=1, random_weights=False
        ).losses
    ),
    "interchange": lambda m, t: (
        si.interchange(
            m, si.CausalModel.built_in(), {"row": STREAM}, si.hidden_singles(200), 8
        ).patched
    ),
    "train_features": features,
    "top_examples": lambda m, t: si.top_examples(m, t, NEURON).to_frame()["activation"][:4],
    "map_models": lambda m, t: si.map_models([m], lambda m: si.run(m, t.free)).columns["value"],
    "compare_models": lambda m, t: si.compare_models(m, m, t[np.arange(6) % 2]).twin_difference,
    "fine_tune": lambda m, t: si.run(
        si.fine_tune(m, t.free, steps=1, batch_size=2, weights="*W_Q"), t.free
    ),
    "repair": lambda m, t: weights(repaired(m)),
    "localise": lambda m, t: si.localise(m, n_twins=2).results["patching-digit-4"].effect,
    "verify": lambda m, t: si.verify(m) or 0,
}
#: These read the weights themselves, or need a model that has learned something.
MAY_REFUSE = {
    *("patch_paths", "attribute_paths", "logit_lens", "logit_attribution", "match_digits"),
    *("split_attention", "fine_tune", "repair", "trace_edges", "run_edges"),
}


def base(kind=Model, **options):
    model = kind(replace(tiny_model(n_layers=2, **options).cfg))
    model.load_state_dict(tiny_model(n_layers=2).state_dict())
    model.declare_training("digits-unpadded")
    return model.eval()


def edited(change):
    with torch.no_grad():
        change(model := base())
    return model


class LeansToYes(Model):
    def forward(self, tokens, position_ids=None):
        return super().forward(tokens, position_ids) + 3 * (torch.arange(29) == YES)


class Biased(Model):
    """It has no positions of its own, and adds ALiBi's bias in its mask."""

    def full_bias(self, ids):
        return base(positions="alibi").full_bias(ids)


class Doubled(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


def double_the_mlp(model):
    model.blocks[1].mlp.W_out.mul_(2)
    model.blocks[1].mlp.b_out.mul_(2)


def compiled(wrap):
    model = base()
    wrapper = wrap(model)
    found = model if wrapper is None else wrapper
    found(model.to_tokens(si.hidden_singles(2)))
    return found


def patched_method(model):
    forward = model.blocks[1].mlp.forward
    model.blocks[1].mlp.forward = lambda x: 2 * forward(x)


EAGER = {"backend": "eager"}
CHANGES = {
    "compile wrapper": (lambda: compiled(lambda m: torch.compile(m, **EAGER)), base),
    "compiled in place": (lambda: compiled(lambda m: m.compile(**EAGER)), base),
    "forward overridden": (lambda: base(LeansToYes), lambda: edited(lambda m: m.b_U[YES].add_(3))),
    "mask overridden": (lambda: base(Biased, positions="none"), lambda: base(positions="alibi")),
    "hooked": (
        lambda: edited(lambda m: m.add_hook("blocks.1.hook_mlp_out", lambda x, hook: 2 * x)),
        lambda: edited(double_the_mlp),
    ),
    "module replaced": (
        lambda: edited(lambda m: setattr(m.blocks[1], "mlp", Doubled(m.blocks[1].mlp))),
        lambda: edited(double_the_mlp),
    ),
    "method replaced": (lambda: edited(patched_method), lambda: edited(double_the_mlp)),
    "float64": (lambda: base().double(), base),
    "frozen": (lambda: base().requires_grad_(False), base),
}


@pytest.fixture(scope="module")
def models():
    return {name: (changed(), twin()) for name, (changed, twin) in CHANGES.items()}


@pytest.fixture(autouse=True)
def any_gap_has_a_circuit(monkeypatch):
    monkeypatch.setattr("sudoku_interp.circuits.nodes.MIN_GAP", -np.inf)


def check(method, model, twin, twins, may_refuse, mode=nullcontext, tolerance=1e-3):
    expected = METHODS[method](twin, twins)
    try:
        with mode():
            found = METHODS[method](model, twins)
    except InputError as error:
        if not (may_refuse and "cannot honour" in str(error)):
            raise
    else:
        assert_allclose(found, expected, atol=tolerance)


SLOW = ("verify", "localise", "repair", "weigh_hypotheses", "evaluate", "explore", "trace_circuit")
SLOW += ("train_features", "compare_models", "run_edges", "find_subspace", "trace_edges")
every_method = pytest.mark.parametrize(
    "method", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in METHODS]
)


def test_the_table_has_every_public_function_of_a_model():
    functions = {name: getattr(si, name) for name in si.__all__ if name.islower()}
    takers = {
        n
        for n, f in functions.items()
        if {"model", "models"} & set(inspect.signature(f).parameters)
    }
    assert takers - {"make_sites"} == set(METHODS) - {"solve"}  # make_sites runs no model.


@every_method
@settings(max_examples=1)
@given(seed=st.integers(0, 1000))
def test_a_changed_model_gets_its_own_answer_or_a_refusal(models, method, seed):
    twins = si.make_twins(2, seed=seed)
    for name, (model, twin) in models.items():
        is_ours = name in ("float64", "frozen") or name.startswith("compile")
        check(method, model, twin, twins, method in MAY_REFUSE and not is_ours)


@every_method
def test_the_caller_s_modes_change_nothing(method):
    for mode in (torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")):
        with mode():
            model = base()
        check(method, model, base(), si.make_twins(2), False, mode)


@every_method
def test_bfloat16_weights_give_nearly_the_same_answers(method):
    model, twins = base().bfloat16(), si.make_twins(2)
    if method in ("solve", "explore", "evaluate", "linear_probe"):
        assert len(METHODS[method](model, twins))  # Rounding may change which word is likeliest.
    else:
        check(method, model, base().bfloat16().float(), twins, False, tolerance=0.15)


def test_the_changes_matter(models):
    twins = si.make_twins(2)
    for name in ("forward overridden", "mask overridden", "hooked"):
        assert abs(si.run(models[name][0], twins.free) - si.run(base(), twins.free)).min() > 0.01


def test_a_subclass_that_always_says_yes_is_scored_as_such():
    class Yes(Model):
        def forward(self, tokens):
            return super().forward(tokens) + 30 * (torch.arange(29) == YES)

    scores = si.evaluate(
        Yes.from_pretrained("digits-unpadded", recipe="fast-2", device="cpu"), n=2
    ).scores
    assert scores["within"]["whole_sequence"] == 0


def test_a_method_replaced_on_the_class_is_noticed(model, monkeypatch):
    mlp, forward = type(model.blocks[0].mlp), type(model.blocks[0].mlp).forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x).cumsum(dim=1))
    si.verify(model)


def test_a_site_that_a_replaced_module_lacks_is_refused(model):
    model.blocks[0].mlp = torch.nn.Identity()
    with pytest.raises(InputError, match=r"never passed through blocks\.0\.mlp\.hook_post"):
        si.run(model, si.hidden_singles(2), [si.Zero(si.Site("post", 0))])


def test_a_hook_s_positions_are_those_of_to_tokens(model):
    lengths, twins = set(), si.make_twins(3)
    model.add_hook("hook_embed", lambda x, hook: lengths.add(x.shape[1]))
    si.twin_difference(model, twins), si.patch(model, pairs(twins), HEAD), model.solve(twins.free)
    assert lengths == {76}


def test_a_compiled_model_runs_hooks_that_come_later(models):
    model, tokens = models["compiled in place"][0], base().to_tokens(si.hidden_singles(2))
    assert "hook_embed" in model.run_with_cache(tokens)[1]


class FromTheEnd(si.Positions):
    def embed(self, ids):
        return (ids.shape[1] - ids)[..., None].expand(
            -1, -1, self.cfg.d_model
        ).sin() * torch.arange(16)


class SeesAhead(Model):
    def full_bias(self, ids):
        return super().full_bias(ids).nan_to_num(neginf=0)


def test_a_scheme_that_depends_on_the_length_takes_plain_passes(model):
    model.positions = FromTheEnd(model.cfg)
    si.verify(model)


def from_empty_grids(model, grid, texts=()):
    return first_layer(model, None if grid is None else 0 * grid, texts)


def test_verify_finds_what_is_wrong(model, monkeypatch):
    si.verify(model)
    with pytest.raises(InputError, match="without the later words"):
        si.verify(base(SeesAhead))
    with (
        model.hooks([("hook_embed", lambda x, hook: x + torch.randn_like(x))]),
        pytest.raises(InputError, match="second plain pass"),
    ):
        si.verify(model)
    for name, broken, message in (
        ("model.kv_cache.first_layer", from_empty_grids, "generation"),
        ("model.first_layer._embedded", lambda m, text, _: m.embed_text(text), "training's pass"),
        ("engine.packing.Pack._rotated", lambda self, x, at: -x.abs(), "patching"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(f"sudoku_interp.{name}", broken)
            with pytest.raises(InputError, match=message):
                si.verify(model)
