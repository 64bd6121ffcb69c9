"""Make the first layer's digit heads look at a held-out candidate in a Hidden Single."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.extras.editing.fitting_problems import FittingProblems
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.formats import HIDDEN_SINGLE, Format, naked_single_format

#: A head reads the digit if it gives it this share of its attention in a Naked Single.
_READS, _MOST_HEADS = 0.1, 3
_ROWS, _STEPS, _RIDGE = 48, 80, 1e-5
#: A Naked Single that loses its digit cannot be mended later.
_NAKED_WEIGHT = 10
_STREAM, _QUERIES, _SCORES = "hook_resid_pre", "attn.hook_q", "attn.hook_attn_scores"


def _first_layer(model: HookedSudokuTransformer, tokens: Tensor, ids: Tensor) -> list[Tensor]:
    names = [f"blocks.0.{name}" for name in (_STREAM, _QUERIES, _SCORES)]
    _, cache = model.run_with_cache(tokens, position_ids=ids, names_filter=names, stop_at_layer=1)
    return [cache[name] for name in names]


def _fit_keys(
    x: Float[Tensor, "row key d_model"],
    queries: Float[Tensor, "row query d_head"],
    scores: Float[Tensor, "row query key"],
    wanted: Float[Tensor, "row query key"],
) -> Float[Tensor, "d_model d_head"]:
    """The change in W_K that brings one head nearest to a pattern: a logistic regression."""
    # Neighbouring positions differ little, so the solver works on whitened inputs.
    sizes, axes = torch.linalg.eigh(x.flatten(0, 1).T.cov())
    whiten = axes / (sizes + 1e-4 * sizes.mean()).sqrt()
    x = x @ whiten
    change = x.new_zeros(x.shape[-1], queries.shape[-1], requires_grad=True)
    solver = torch.optim.LBFGS([change], max_iter=_STEPS, line_search_fn="strong_wolfe")
    scores = scores.clamp(min=-1e4)
    queries = queries / queries.shape[-1] ** 0.5

    def loss() -> Tensor:
        solver.zero_grad()
        pattern = (scores + queries @ (x @ change).mT).log_softmax(dim=-1)
        value = -(wanted * pattern).sum(dim=-1).mean() + _RIDGE * (whiten @ change).square().sum()
        value.backward()
        return value

    solver.step(loss)
    return whiten @ change.detach()


def _attention(
    model: HookedSudokuTransformer, tokens: Tensor, ids: Tensor, form: Format
) -> Float[Tensor, "head"]:
    """From the question and the read-outs to the candidate."""
    asking = N_CELLS + np.array([form.position("question"), *form.line_positions("readout")])
    patterns = _first_layer(model, tokens, ids)[2].softmax(dim=-1)
    return patterns[:, :, asking.tolist(), N_CELLS + form.position("candidate")].mean(dim=(0, 2))


@torch.no_grad()
def heads_to_aim(
    model: HookedSudokuTransformer, fitting: FittingProblems
) -> list[tuple[int, float]]:
    """Heads that read the digit in Naked Singles only, with their attention there, most first."""
    few = min(_ROWS, fitting.n)
    tokens, ids, _ = next(fitting.naked(fitting.held_out))
    form = naked_single_format(fitting.condition.naked_lines, fitting.condition.naked_layout)
    in_naked = _attention(model, tokens[:few], ids[:few], form).tolist()
    in_hidden = _attention(model, fitting.tokens[:few], fitting.ids[:few], HIDDEN_SINGLE).tolist()
    least = max(_READS, max(in_naked) / 3)
    astray = [
        (h, share) for h, share in enumerate(in_naked) if share >= max(least, 2 * in_hidden[h])
    ]
    return sorted(astray, key=lambda pair: -pair[1])[:_MOST_HEADS]


@torch.no_grad()
def aim_head(
    model: HookedSudokuTransformer, fitting: FittingProblems, head: int, share: float
) -> None:
    """Refit a head's keys to give a held-out candidate this share, and otherwise stay alike."""
    few = min(_ROWS, fitting.n)
    block = next(model.each_block())[1]
    # This layer cannot tell a Full House from a Hidden Single, so later ones must make up for it.
    rows = np.r_[:few, fitting.n : fitting.n + few, fitting.naked_rows[:few]]
    x, queries, scores = _first_layer(model, fitting.tokens[rows], fitting.ids[rows])
    x = block.ln1(x) if model.cfg.norm == "pre" else x
    wanted = scores[:, head].softmax(dim=-1)
    candidate = N_CELLS + HIDDEN_SINGLE.position("candidate")
    later = wanted[:few, candidate + 1 :]
    later[..., candidate] = 0
    later *= (1 - share) / later.sum(dim=-1, keepdim=True).clamp(min=1e-30)
    later[..., candidate] = share
    wanted *= send(fitting.counts[rows], model.device)[..., None]
    wanted[2 * few :] *= _NAKED_WEIGHT
    block.attn.W_K[head] += _fit_keys(x, queries[:, :, head], scores[:, head], wanted)
