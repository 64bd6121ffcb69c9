"""The contract with TransformerLens: its tools run on our model, and give true answers."""

import pytest
import torch
from conftest import ARCHITECTURES, tiny_model
from torch.testing import assert_close
from transformer_lens import ActivationCache, HookedRootModule, patching

import sudoku_interp as si
from sudoku_interp import InputError, Site
from sudoku_interp.tasks.vocabulary import NO, YES

PROBLEMS = si.hidden_singles(3)
NORMS = pytest.mark.parametrize("norm", ["pre", "post"])


def close(actual, expected):
    assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def switched_on(model):
    model.set_use_attn_result(True)
    model.set_use_split_qkv_input(True)
    model.set_use_hook_mlp_in(True)
    return model


@pytest.mark.parametrize(("norm", "positions"), ARCHITECTURES)
def test_every_hook_fires_and_feeds_the_output(norm, positions):
    model = tiny_model(norm, positions)
    tokens = model.to_tokens(PROBLEMS)
    plain = model(tokens)
    logits, cache = switched_on(model).run_with_cache(tokens)
    assert isinstance(model, HookedRootModule)
    assert isinstance(cache, ActivationCache)
    assert set(cache) == set(model.hook_dict)
    close(logits, plain)
    close(cache["hook_embed"] + cache["hook_pos_embed"], cache["resid_pre", 0])
    close(torch.cat([cache["hook_grid_embed"], cache["hook_text_embed"]], 1), cache["hook_embed"])
    place = torch.cat([cache["hook_row_embed"], cache["hook_column_embed"]], -1)
    close(place + cache["hook_digit_embed"], cache["hook_grid_embed"])
    assert cache["q", 0].shape == cache["z", 0].shape == (3, 76, 2, 8)
    assert cache["pattern", 0].shape == cache["attn_scores", 0].shape == (3, 2, 76, 76)
    assert cache["result", 0].shape == cache["q_input", 0].shape == (3, 76, 2, 16)

    def disturb(value, hook):
        return value.add_(torch.rand_like(value))

    with torch.no_grad():
        for name in model.hook_dict:
            assert not torch.allclose(
                model.run_with_hooks(tokens, fwd_hooks=[(name, disturb)]), plain
            ), name
        close(model(tokens), plain)


@NORMS
def test_its_patching_functions_agree_with_ours(norm):
    model, twins = tiny_model(norm, n_layers=2), si.make_twins(2)
    donor, recipient = twins.blocked.rotate(1), twins.free
    pairs = si.Pairs(donor, recipient)
    roles = recipient.format.roles[: recipient.format.position("line1.readout") + 1]
    tokens = model.to_tokens(recipient)[:, : 36 + len(roles)]
    _, cache = model.run_with_cache(model.to_tokens(donor)[:, : tokens.shape[1]])

    def theirs(name):
        def metric(logits):
            return (logits[:, -1, NO] - logits[:, -1, YES]).mean()

        with torch.no_grad():
            return getattr(patching, f"get_act_patch_{name}")(model, tokens, cache, metric)

    def ours(kinds, roles):
        result = si.patch(model, pairs, si.make_sites(model, roles, kinds))
        assert result.effect.std() > 1e-3
        return torch.tensor(result.effect[0] + result.recipient[0]).mean(dim=-1)

    head_kinds = ["z", "q", "k", "v", "pattern"]
    close(
        ours(["resid_pre", "attn_out", "mlp_out"], roles), theirs("block_every")[..., 36:].flatten()
    )
    close(ours(["resid_mid"], roles), theirs("resid_mid")[..., 36:].flatten())
    close(ours(head_kinds, ["all"]), theirs("attn_head_all_pos_every").flatten())
    close(ours(head_kinds, roles), theirs("attn_head_by_pos_every")[:, :, 36:].mT.flatten())


def test_its_direct_path_patching_runs_under_pre_norm():
    model = tiny_model("pre", n_layers=2)
    tokens = model.to_tokens(PROBLEMS)
    caches = [model.run_with_cache(t)[1] for t in (tokens.flip(0), tokens)]
    found = patching.get_act_patch_direct_path(
        model, tokens, *caches, lambda logits: logits[0, -1, NO], 0, 1, "v", verbose=False
    )
    delta = (caches[0]["z", 0] - caches[1]["z", 0])[:, :, 1] @ model.blocks[0].attn.W_O[1]
    block = model.blocks[1]
    value = block.attn.project("v", block.ln1(caches[1]["resid_pre", 1] + delta))

    def put(v, hook):
        return torch.stack([value[:, :, 0], v[:, :, 1]], dim=2)

    expected = model.run_with_hooks(tokens, fwd_hooks=[(Site("v", 1).hook, put)])
    close(found[1, 0], expected[0, -1, NO].detach())

    def metric(logits):
        return (logits[:, 51, NO] - logits[:, 51, YES]).mean()

    found = patching.get_act_patch_direct_path(model, tokens, *caches, metric, 0, 1, "k", False)
    pairs = si.Pairs(PROBLEMS[::-1], PROBLEMS)
    ours = si.patch_paths(model, pairs, Site("z", 0, head=1), Site("k", 1, head=0))
    close(found[1, 0], torch.tensor(ours.effect[0] + ours.recipient).mean())


@pytest.mark.parametrize(
    ("layer", "mlp_input"), [(0, False), (0, True), (2, False), (2, True), (3, False)]
)
@pytest.mark.parametrize("pos", [None, 51, [40, 51]])
@NORMS
def test_residual_decompositions_sum_to_the_stream(norm, layer, mlp_input, pos):
    model = tiny_model(norm)
    _, cache = model.run_with_cache(model.to_tokens(PROBLEMS))
    key = ("resid_post", 2) if layer == 3 else ("resid_mid" if mlp_input else "resid_pre", layer)
    stream = cache[key] if pos is None else cache[key][:, pos]
    stack, labels = cache.decompose_resid(layer, mlp_input, pos_slice=pos, return_labels=True)
    close(stack.sum(0), stream)
    assert labels == cache.decompose_resid_labels(layer, mlp_input)
    for expand in (True, False):
        stack, labels = cache.get_full_resid_decomposition(
            layer, mlp_input, expand, False, pos, True
        )
        close(stack.sum(0), stream)
        assert len(labels) == len(stack)


@pytest.mark.parametrize("final_norm", [True, False])
@NORMS
def test_logit_attribution_sums_to_the_logit_difference(tmp_path, norm, final_norm):
    original = tiny_model(norm, final_norm=final_norm)
    original.save(tmp_path / "m")
    model = si.HookedSudokuTransformer.from_pretrained(tmp_path / "m", device="cpu")
    tokens = model.to_tokens(PROBLEMS)
    logits, cache = model.run_with_cache(tokens)
    close(logits, original(tokens))
    truth = logits[:, 51, NO] - logits[:, 51, YES] - (model.b_U[NO] - model.b_U[YES])
    for part, rows in ((cache, slice(None)), (cache.apply_slice_to_batch_dim(1), 1)):
        stacks = [
            part.decompose_resid(pos_slice=51),
            part.get_full_resid_decomposition(pos_slice=51),
            part.stack_head_results(pos_slice=51, incl_remainder=True),
        ]
        for stack in stacks:
            shares = part.logit_attrs(
                stack, "no", "yes", pos_slice=51, has_batch_dim=part.has_batch_dim
            )
            close(shares.sum(0), truth[rows])
    direction = model.tokens_to_residual_directions("no") - model.tokens_to_residual_directions(
        "yes"
    )
    options = {"pos_slice": 51, "apply_ln": True, "project_output_onto": direction}
    close(cache.get_full_resid_decomposition(**options).sum(0), truth)
    close(cache.stack_neuron_results(3, incl_remainder=True, **options).sum(0), truth)


def test_under_post_norm_a_heads_share_is_its_effect_with_the_rest_frozen(model):
    tokens = model.to_tokens(PROBLEMS)
    _, cache = model.run_with_cache(tokens)

    def freeze(value, hook):
        return cache[hook.name]

    def silence(z, hook):
        return z * torch.tensor([1.0, 0.0])[:, None]

    frozen = [
        n for n in cache if n.endswith(("scale", "mlp_out", "1.hook_attn_out", "2.hook_attn_out"))
    ]
    with model.hooks([("blocks.0.attn.hook_z", silence), *((name, freeze) for name in frozen)]):
        _, without = model.run_with_cache(tokens)
    stack, labels = cache.stack_head_results(return_labels=True)
    close(stack[labels.index("L0H1")], cache["resid_post", 2] - without["resid_post", 2])
    with pytest.raises(InputError, match="post-norm"):
        model.accumulated_bias(1)


def test_cached_values_are_copies(model):
    tokens = model.to_tokens(PROBLEMS)
    expected = model.run_with_cache(tokens)[1]["resid_post", 0]
    with (
        torch.no_grad(),
        model.hooks([("blocks.1.hook_resid_pre", lambda value, hook: value.zero_())]),
    ):
        _, cache = model.run_with_cache(tokens)
    close(cache["resid_post", 0], expected)


def test_pos_slice_cuts_positions_only(model):
    _, cache = switched_on(model).run_with_cache(model.to_tokens(PROBLEMS), pos_slice=[50, 51, 70])
    assert cache["q_input", 0].shape == (3, 3, 2, 16)
    assert cache["pattern", 0].shape == (3, 2, 3, 76)
    assert cache["hook_grid_embed"].shape == (3, 36, 16)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("blocks.0.attn.hook_patern", "Did you mean 'blocks.0.attn.hook_pattern'"),
        ("blocks.0.attn.hook_result", "set_use_attn_result"),
        (lambda name: False, "matches no hook"),
    ],
)
def test_a_hook_that_cannot_fire_is_an_error(model, name, message):
    tokens = model.to_tokens(PROBLEMS)
    with pytest.raises(InputError, match=message):
        model.run_with_cache(tokens, names_filter=name)
    if isinstance(name, str):
        with pytest.raises(InputError, match=message):
            model.run_with_hooks(tokens, fwd_hooks=[(name, lambda value, hook: None)])
    assert not model.is_hooked()
