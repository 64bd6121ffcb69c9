"""Least-squares changes to each matrix in turn, from the first layer to the last.

At a held-out Hidden Single's read-outs a matrix should give what it gives in the Naked Single on
the same grid, digit and cell, plus the mean by which the two tasks differ for trained digits.
At other tokens it should give what it gave before.
"""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.engine.metrics import logit_difference
from sudoku_interp.extras.editing.fitting_problems import FittingProblems
from sudoku_interp.model.affine import affine
from sudoku_interp.model.block import Block
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.hooks import Change, changing
from sudoku_interp.model.quick_pass import quick_pass
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems

#: Each matrix's input, its output, and the stream that this is added to.
_MATRICES = {
    "attn.W_Q": ("hook_resid_pre", "attn.hook_q", None),
    "attn.W_O": ("attn.hook_z", "hook_attn_out", "hook_resid_pre"),
    "mlp.W_in": ("hook_resid_mid", "mlp.hook_pre", None),
    "mlp.W_out": ("mlp.hook_post", "hook_mlp_out", "hook_resid_mid"),
}
#: Weights in the regression: a token that is to change, and the held-out rows' other tokens.
_MOVED, _BESIDE = 10.0, 0.3
_RIDGE, _CELL_STRIDE = 1e-4, 3
#: The emphasis on a clear answer and on a wrong one, and the lead in logits that lies midway.
_CLEAR, _DOUBTFUL, _LEAD = 0.5, 6.5, 4.0

Values = Float[Tensor, "row pos width"]
Weights = Float[np.ndarray, "row pos"]
#: A layer, and the name of a matrix in it.
Key = tuple[int, str]
#: Takes a layer, a matrix's name, its input and its result; may give a change to that result.
Visit = Callable[[int, str, Values, Values], Values | None]


def _walk(model: HookedSudokuTransformer, tokens: Tensor, ids: Tensor, visit: Visit) -> Tensor:
    """Return the logit difference (no minus yes) at each position."""
    seen: dict[str, Tensor] = {}

    def note(hook: str, value: Tensor) -> Tensor:
        seen[hook] = value.flatten(2)
        return value

    def meet(layer: int, block: Block, name: str, value: Tensor) -> Tensor:
        source, _, stream = _MATRICES[name]
        x = seen[source] if stream is None else seen.pop(source)
        if model.cfg.norm == "pre" and stream is None:
            x = (block.ln2 if name == "mlp.W_in" else block.ln1).quickly(x)
        y = value.flatten(2) + seen.pop(stream) if stream else value.flatten(2)
        change = visit(layer, name, x, y)
        return value if change is None else change.view_as(value).add_(value)

    changes: list[tuple[str, Change]] = []
    for layer, block in model.each_block():
        for source in {source for source, _, _ in _MATRICES.values()}:
            changes.append((f"blocks.{layer}.{source}", partial(note, source)))
        for name, (_, output, stream) in _MATRICES.items():
            # The first layer's inputs are little but embeddings, which cannot tell the tasks apart.
            if layer == 0 and stream is None:
                continue
            changes.append((f"blocks.{layer}.{output}", partial(meet, layer, block, name)))
    with changing(model, changes):
        return logit_difference(quick_pass(model, tokens, ids))


def _regress(
    x: Float[Tensor, "n d_in"], y: Float[Tensor, "n d_out"], weights: Float[Tensor, "n"]
) -> Float[Tensor, "d_in+1 d_out"]:
    """Weighted ridge regression. The last row is the bias."""
    x = F.pad(x, (0, 1), value=1)
    # Apple's MPS has no float64.
    where = "cpu" if x.device.type == "mps" else x.device
    weighted = (x * weights[:, None]).T
    gram, moments = ((weighted @ other).to(where).double() for other in (x, y))
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    return torch.linalg.solve(gram, moments).to(x.dtype).to(x.device)


def _add(block: Block, name: str, change: Float[Tensor, "d_in+1 d_out"]) -> None:
    W = block.get_parameter(name)
    b = block.get_parameter(name.replace("W_", "b_"))
    by_head = b.ndim == 2
    matrix = change[:-1]
    W.add_(matrix.unflatten(1, b.shape).transpose(0, 1) if by_head else matrix.view_as(W))
    b.add_(change[-1].view_as(b))


def _in_naked_singles(
    model: HookedSudokuTransformer, fitting: FittingProblems, hidden: Problems
) -> tuple[dict[Key, Values], Float[Tensor, "row at"]]:
    """Each matrix's result, and no minus yes, at the prompt and the read-outs."""
    parts: dict[Key, list[Tensor]] = {}
    leanings = []

    def keep(at: list[int], layer: int, name: str, _: Values, y: Values) -> None:
        parts.setdefault((layer, name), []).append(y[:, at])

    for tokens, ids, at in fitting.naked(hidden):
        leanings.append(_walk(model, tokens, ids, partial(keep, at.tolist()))[:, at.tolist()])
    return {key: torch.cat(each, 1) for key, each in parts.items()}, torch.cat(leanings, 1)


class Refitter:
    """Holds what the unedited model does on some problems, so that several edits can be tried."""

    @torch.no_grad()
    def __init__(self, model: HookedSudokuTransformer, fitting: FittingProblems) -> None:
        self.fitting = fitting
        self.last = model.cfg.n_layers - 1
        n = fitting.n
        row, position = np.indices(fitting.counts.shape)
        #: Cells are many and alike, so only some take part.
        self.used = fitting.counts & (
            (position >= N_CELLS) | ((row + position) % _CELL_STRIDE == 0)
        )
        self.places = np.r_[fitting.prompt, fitting.readouts]
        #: Each matrix's targets: at used tokens that stay, and at the places of held-out rows.
        self.kept: dict[Key, Tensor] = {}
        self.wanted, naked_leanings = _in_naked_singles(model, fitting, fitting.held_out)
        trained = _in_naked_singles(model, fitting, fitting.trained)[0]

        def keep(layer: int, name: str, _: Values, y: Values) -> None:
            offset = y[n : 2 * n, self.places.tolist()] - trained[layer, name]
            self.wanted[layer, name] += offset.mean(dim=0)
            if layer == self.last:
                # Nothing but the next word depends on these, and no word depends on the digit.
                y = torch.cat([y[n : 2 * n], y[n:]])
            self.kept[layer, name] = y[send(self.used, y.device)]

        self.leanings = _walk(model, fitting.tokens, fitting.ids, keep)
        self.leanings[:n, self.places.tolist()] = naked_leanings

    @torch.no_grad()
    def emphasis(self, edited: HookedSudokuTransformer) -> Weights:
        """More weight for answers where an edit nears or crosses the unedited model's verdict."""
        fitting = self.fitting
        lead = (
            logit_difference(quick_pass(edited, fitting.tokens, fitting.ids)) * self.leanings.sign()
        )
        doubt = ((_LEAD - lead) / 2).sigmoid().float().cpu().numpy()
        return np.where(fitting.answers, _CLEAR + (_DOUBTFUL - _CLEAR) * doubt, 1)

    def _weights(self, layer: int, moved: np.ndarray, care: float) -> Weights:
        fitting = self.fitting
        is_last = layer == self.last
        weights = np.where(fitting.answers, care, 1.0)
        weights[: fitting.n, N_CELLS:] = 1 if is_last else _BESIDE
        weights[moved] = _MOVED
        return weights * (fitting.writes | (not is_last))

    @torch.no_grad()
    def apply(
        self,
        model: HookedSudokuTransformer,
        layers: Collection[int],
        care: float,
        prompt: bool = False,
        emphasis: Weights | float = 1.0,
    ) -> int:
        """Edit `model` in place, and count the matrices.

        `care` weighs the answers to be kept. With `prompt`, the candidate and question move too.
        """
        edited = []
        blocks = dict(model.each_block())

        def visit(layer: int, name: str, x: Values, y: Values) -> Values | None:
            if layer not in layers:
                return None
            first = 0 if prompt and layer != self.last else len(self.fitting.prompt)
            moved = np.zeros_like(self.used)
            moved[: self.fitting.n, self.places[first:]] = True
            target = self.kept[layer, name].clone()
            wanted = self.wanted[layer, name][:, first:]
            target[send(moved[self.used], model.device)] = wanted.flatten(0, 1)
            weights = self._weights(layer, moved, care) * emphasis * self.used
            # In the last layer, most tokens have no weight.
            counted, among_used = (send(w > 0, y.device) for w in (weights, weights[self.used]))
            target = target[among_used].sub_(y[counted])
            change = _regress(x[counted], target, send(weights[weights > 0], y.device).to(x.dtype))
            del target
            _add(blocks[layer], name, change)
            edited.append(name)
            return affine(x, change[:-1], change[-1])

        _walk(model, self.fitting.tokens, self.fitting.ids, visit)
        return len(edited)
