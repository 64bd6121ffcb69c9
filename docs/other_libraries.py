"""Use the model with TransformerLens, nnsight and SAELens. This needs the ecosystem extra."""

import torch
from nnsight import NNsight
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from transformer_lens import patching

import sudoku_interp as si

model = si.HookedSudokuTransformer.from_pretrained("digits-unpadded", device="cpu")
twins = si.make_twins(4).with_digit(1)
readout = 36 + twins.blocked.format.position("line1.readout")
blocked, free = (model.to_tokens(side)[:, : readout + 1] for side in (twins.blocked, twins.free))
no, yes = map(model.to_single_token, ("no", "yes"))


def metric(logits: torch.Tensor) -> torch.Tensor:
    return (logits[:, -1, no] - logits[:, -1, yes]).mean()


# TransformerLens: patch each head from the blocked twin into the free one, and split the logit
# difference over the stream's components.
with torch.no_grad():
    logits, cache = model.run_with_cache(blocked)
    by_head = patching.get_act_patch_attn_head_out_all_pos(model, free, cache, metric)
    stack, labels = cache.decompose_resid(pos_slice=-1, return_labels=True)
    shares = cache.logit_attrs(stack, "no", "yes", pos_slice=-1).mean(dim=1)
layer, head = divmod(int(by_head.argmax()), model.cfg.n_heads)

# nnsight: every hook point is a module whose output can be read and written. This repeats the best
# patch above. nnsight leaves its hooks on the model that it wraps, so it gets a copy.
traced = NNsight(si.HookedSudokuTransformer.from_pretrained("digits-unpadded", device="cpu"))
with traced.trace(blocked):
    donor = traced.blocks[layer].attn.hook_z.output.save()
with traced.trace(free):
    traced.blocks[layer].attn.hook_z.output[:, :, head] = donor[:, :, head]
    patched = traced.output.save()

# SAELens: train a sparse autoencoder on the stream at the read-outs, and then splice it in.
# `si.train_features` does this in one call.
hook = "blocks.2.hook_resid_mid"
problems = si.hidden_singles(1024, pool="train")
readouts = 36 + problems.format.line_positions("readout")
with torch.no_grad():
    parts = model.to_tokens(problems).split(128)
    caches = (model.run_with_cache(part, names_filter=hook)[1] for part in parts)
    data = torch.cat([each[hook][:, readouts].flatten(0, 1) for each in caches])

torch.manual_seed(0)
sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=model.cfg.d_model, d_sae=256, k=24))
settings = SAETrainerConfig(150_000, train_batch_size_samples=256, lr=3e-3, lr_end=3e-3)
batches = iter(lambda: data[torch.randint(len(data), (256,))], None)
SAETrainer(settings, sae, batches).fit()


def splice(stream: torch.Tensor, hook: object) -> None:
    stream[:, -1] = sae(stream[:, -1])


with torch.no_grad(), model.hooks(fwd_hooks=[(hook, splice)]):
    spliced = metric(model(blocked)) - metric(model(free))
