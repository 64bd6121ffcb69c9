"""What a user of TransformerLens would try: it works, or is refused by name."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from conftest import tiny_model
from torch.testing import assert_close
from transformer_lens import patching

import sudoku_interp as si
from sudoku_interp import InputError

load = si.HookedSudokuTransformer.from_pretrained
TWINS = si.make_twins(3)
PROBLEMS = TWINS.blocked


@pytest.mark.parametrize(
    "attach",
    [
        lambda m, names: m.add_hook(names, lambda x, hook: x),
        lambda m, names: m.run_with_hooks(m.to_tokens(PROBLEMS), fwd_hooks=[(names, print)]),
        lambda m, names: m.run_with_cache(m.to_tokens(PROBLEMS), names_filter=names),
        lambda m, names: m.add_caching_hooks(names),
    ],
)
def test_hooks_that_could_never_fire_are_refused(model, attach):
    with pytest.raises(InputError, match="set_use_attn_result"):
        attach(model, lambda name: name.endswith("hook_result"))
    with pytest.raises(InputError, match="Did you mean 'hook_embed'"):
        attach(model, "hook_embd")
    with pytest.raises(InputError, match="matches no hook"):
        attach(model, lambda name: False)


@pytest.mark.parametrize("recipe", ["fast-1", "fast-2"])
def test_attributions_add_up_or_are_refused(recipe):
    model, unfolded = (load("digits-unpadded", recipe=recipe, fold_ln=x) for x in (True, False))
    logits, cache = model.run_with_cache(model.to_tokens(PROBLEMS))
    stack, no = cache.decompose_resid(pos_slice=51), model.to_single_token("no")
    for parts in (stack, cache["resid_post", 2][None, :, 51]):
        total = cache.logit_attrs(parts, "no", pos_slice=51).sum(dim=0)
        assert_close(total + model.b_U[no], logits[:, 51, no], atol=1e-4, rtol=0)
    for raw in (cache["mlp_out", 2][None, :, 51], cache.decompose_resid(2, pos_slice=51)):
        with pytest.raises(InputError, match="not passed through the later norms"):
            cache.logit_attrs(raw, "no", pos_slice=51)
    cache = unfolded.run_with_cache(model.to_tokens(PROBLEMS))[1]
    with pytest.raises(InputError, match="fold_ln=True"):
        cache.logit_attrs(cache.decompose_resid(pos_slice=51), "no", pos_slice=51)


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_transformer_lens_s_direct_paths_refuse_post_norm_only(norm):
    model = tiny_model(norm, n_layers=2)
    tokens = model.to_tokens(PROBLEMS)
    caches = [model.run_with_cache(tokens)[1]] * 2
    refusal = pytest.raises(ValueError, match="normalized or scaled before the residual add")
    with refusal if norm == "post" else nullcontext():
        patching.get_act_patch_direct_path(model, tokens, *caches, torch.mean, 0, 0, verbose=False)


def test_transformer_lens_s_idioms(model):
    tokens = model.to_tokens(PROBLEMS)
    loss, cache = model.run_with_cache(tokens, incl_bwd=True, return_type="loss")
    chosen = model(tokens).log_softmax(dim=-1)[:, 36:-1].take_along_dim(tokens[:, 37:, None], 2)
    assert_close(loss, -chosen.mean())
    assert_close(cache["hook_pos_embed_grad"], cache["hook_embed_grad"])
    assert_close(model(tokens, stop_at_layer=-1), cache["resid_pre", 2])
    assert_close(model.W_pos, cache["hook_pos_embed"][0])
    attention = model.blocks[1].attn
    assert_close(model.QK.AB[1], attention.W_Q @ attention.W_K.mT)
    assert_close(model.OV.AB[1], attention.W_V @ attention.W_O)
    assert (model.W_in.shape, model.W_out.shape) == ((3, 16, 24), (3, 24, 16))
    onto = torch.randn(16, 2)
    for project in (cache.stack_neuron_results, cache.get_full_resid_decomposition):
        assert_close(
            *(project(2, pos_slice=51, project_output_onto=x) for x in (onto, onto.double()))
        )


@pytest.mark.parametrize("batched", [True, False])
def test_split_inputs_do_not_change_a_decomposition(batched):
    model, found = tiny_model("pre"), []
    for split in (False, True):
        model.set_use_split_qkv_input(split)
        cache = model.run_with_cache(model.to_tokens(PROBLEMS[0]), remove_batch_dim=not batched)[1]
        found.append(cache.decompose_resid(1, apply_ln=True, pos_slice=-1))
    assert_close(*found)


def test_a_query_with_every_key_masked_attends_to_nothing(model):
    def blind(scores, hook):
        scores[:, 1, 51] = -torch.inf

    tokens = model.to_tokens(PROBLEMS)
    with model.hooks([("blocks.0.attn.hook_attn_scores", blind)]):
        found = si.run(model, PROBLEMS)
        assert model(tokens).isfinite().all()
    np.testing.assert_allclose(
        found, si.run(model, PROBLEMS, [si.Zero(si.Site("z", 0, "readout", 1))]), atol=1e-5
    )
