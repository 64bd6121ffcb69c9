"""Make the first layer's digit heads look at a held-out candidate in a Hidden Single."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.interp.mending.design import Design
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer

#: A head reads the digit if it gives it this share of its attention in a Naked Single.
_READS, _MOST_HEADS = 0.1, 3
_ROWS, _STEPS, _RIDGE = 48, 60, 1e-4
_STREAM, _QUERIES, _SCORES = "hook_resid_pre", "attn.hook_q", "attn.hook_attn_scores"


def _first_layer(model: HookedSudokuTransformer, tokens: Tensor, ids: Tensor) -> list[Tensor]:
    names = [f"blocks.0.{name}" for name in (_STREAM, _QUERIES, _SCORES)]
    _, cache = model.run_with_cache(tokens, position_ids=ids, names_filter=names)
    return [cache[name] for name in names]


def _fit_keys(
    x: Float[Tensor, "row key d_model"],
    queries: Float[Tensor, "row query d_head"],
    scores: Float[Tensor, "row query key"],
    wanted: Float[Tensor, "row query key"],
) -> Float[Tensor, "d_model d_head"]:
    """The change in W_K that brings one head nearest to a pattern: a logistic regression."""
    change = x.new_zeros(x.shape[-1], queries.shape[-1], requires_grad=True)
    solver = torch.optim.LBFGS([change], max_iter=_STEPS, line_search_fn="strong_wolfe")
    scores, queries = scores.clamp(min=-1e4), queries / queries.shape[-1] ** 0.5

    def loss() -> Tensor:
        solver.zero_grad()
        pattern = (scores + queries @ (x @ change).mT).log_softmax(dim=-1)
        value = -(wanted * pattern).sum(dim=-1).mean() + _RIDGE * change.square().sum()
        value.backward()
        return value

    solver.step(loss)
    return change.detach()


@torch.no_grad()
def aim_heads(model: HookedSudokuTransformer, design: Design) -> list[int]:
    """Refit the keys of heads that read the digit in Naked Singles only. Returns those heads."""
    few, block = min(_ROWS, design.n), next(model.each_block())[1]
    tokens, ids, at = next(design.naked())
    patterns = _first_layer(model, tokens[:few], ids[:few])[2].softmax(dim=-1)
    in_naked = patterns[:, :, at[1:].tolist(), at[0]].mean(dim=(0, 2))

    subtasks = np.arange(2 * design.n, len(design.tokens))
    rows = np.r_[:few, design.n : design.n + few, subtasks[:: -(-len(subtasks) // _ROWS)]]
    x, queries, scores = _first_layer(model, design.tokens[rows], design.ids[rows])
    x = block.ln1(x) if model.cfg.norm == "pre" else x
    counts, candidate = send(design.counts[rows], model.device), int(design.anchors[0])
    in_hidden = scores[:few].softmax(dim=-1)[:, :, design.anchors[1:].tolist(), candidate]
    astray = (in_naked >= _READS) & (in_hidden.mean(dim=(0, 2)) < in_naked / 2)
    heads = [h for h in in_naked.argsort(descending=True).tolist() if astray[h]][:_MOST_HEADS]
    for head in heads:
        wanted = scores[:, head].softmax(dim=-1)
        later = wanted[:few, candidate + 1 :]
        later[..., candidate] = 0
        later *= (1 - in_naked[head]) / later.sum(dim=-1, keepdim=True).clamp(min=1e-30)
        later[..., candidate] = in_naked[head]
        wanted *= counts[..., None]
        block.attn.W_K[head] += _fit_keys(x, queries[:, :, head], scores[:, head], wanted)
    return sorted(heads)
