"""Least-squares changes to each matrix in turn, from the first layer to the last.

At a held-out Hidden Single's read-outs a matrix should give what it gives in the Naked Single on
the same grid, digit and cell. At other tokens it should give what it gave before.
"""

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.interp.hooks import Change, changing
from sudoku_interp.interp.mending.design import IN_PROMPT, Design
from sudoku_interp.model.block import Block
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.sudoku.geometry import N_CELLS

#: Each matrix's input, its output, and the stream that this is added to.
_MATRICES = {
    "attn.W_Q": ("hook_resid_pre", "attn.hook_q", None),
    "attn.W_K": ("hook_resid_pre", "attn.hook_k", None),
    "attn.W_V": ("hook_resid_pre", "attn.hook_v", None),
    "attn.W_O": ("attn.hook_z", "hook_attn_out", "hook_resid_pre"),
    "mlp.W_in": ("hook_resid_mid", "mlp.hook_pre", None),
    "mlp.W_out": ("mlp.hook_post", "hook_mlp_out", "hook_resid_mid"),
}
_READ_BY_OTHERS = ("attn.W_K", "attn.W_V")
#: Weights in the regression: a token that is to change, and the held-out rows' other tokens.
_MOVED, _BESIDE = 10.0, 0.3
_RIDGE, _CELL_STRIDE = 1e-4, 3

Values = Float[Tensor, "row pos width"]
#: Takes a layer, a matrix's name, its input and its result; may give a change to that result.
Visit = Callable[[int, str, Values, Values], Values | None]


def _walk(model: HookedSudokuTransformer, tokens: Tensor, ids: Tensor, visit: Visit) -> None:
    seen: dict[str, Tensor] = {}

    def note(hook: str, value: Tensor) -> Tensor:
        seen[hook] = value.flatten(2)
        return value

    def meet(layer: int, block: Block, name: str, value: Tensor) -> Tensor:
        source, _, stream = _MATRICES[name]
        x = seen[source]
        if model.cfg.norm == "pre" and stream is None:
            x = (block.ln2 if name == "mlp.W_in" else block.ln1)(x, fused=True)
        change = visit(layer, name, x, value.flatten(2) + (seen[stream] if stream else 0))
        return value if change is None else value + change.view_as(value)

    changes: list[tuple[str, Change]] = []
    for layer, block in model.each_block():
        for source in {source for source, _, _ in _MATRICES.values()}:
            changes.append((f"blocks.{layer}.{source}", partial(note, source)))
        for name, (_, output, _) in _MATRICES.items():
            changes.append((f"blocks.{layer}.{output}", partial(meet, layer, block, name)))
    with changing(model, changes):
        model(tokens, ids)


def _regress(
    x: Float[Tensor, "n d_in"], y: Float[Tensor, "n d_out"], weights: Float[Tensor, "n"]
) -> Float[Tensor, "d_in+1 d_out"]:
    """Weighted ridge regression. The last row is the bias."""
    x = F.pad(x, (0, 1), value=1)
    gram, moments = ((x.T * weights @ other).double() for other in (x, y))
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    return torch.linalg.solve(gram, moments).to(x.dtype)


def _add(block: Block, name: str, change: Float[Tensor, "d_in+1 d_out"]) -> None:
    W, b = block.get_parameter(name), block.get_parameter(name.replace("W_", "b_"))
    by_head = b.ndim == 2
    matrix = change[:-1]
    W.add_(matrix.unflatten(1, b.shape).transpose(0, 1) if by_head else matrix.view_as(W))
    b.add_(change[-1].view_as(b))


class Refitter:
    """Holds what the unedited model does on a design, so that several edits can be tried."""

    @torch.no_grad()
    def __init__(self, model: HookedSudokuTransformer, design: Design) -> None:
        self.design, self.last = design, model.cfg.n_layers - 1
        row, position = np.indices(design.counts.shape)
        #: Cells are many and alike, so only some take part.
        self.used = design.counts & ((position >= N_CELLS) | ((row + position) % _CELL_STRIDE == 0))
        self.own: dict[tuple[int, str], Tensor] = {}
        self.naked: dict[tuple[int, str], list[Tensor]] = {}

        def keep(layer: int, name: str, _: Values, y: Values) -> None:
            if self._is_final(layer, name):
                # Nothing but the next word depends on these, and no word depends on the digit.
                y = torch.cat([y[design.n : 2 * design.n], y[design.n :]])
            if self._is_editable(layer, name):
                self.own[layer, name] = y[send(self.used, y.device)]

        def keep_naked(at: list[int], layer: int, name: str, _: Values, y: Values) -> None:
            self.naked.setdefault((layer, name), []).append(y[:, at])

        _walk(model, design.tokens, design.ids, keep)
        for tokens, ids, at in design.naked():
            _walk(model, tokens, ids, partial(keep_naked, at.tolist()))

    def _is_final(self, layer: int, name: str) -> bool:
        return layer == self.last and name not in _READ_BY_OTHERS

    @staticmethod
    def _is_editable(layer: int, name: str) -> bool:
        """The first layer's inputs are mere embeddings, which cannot tell the tasks apart."""
        return layer > 0 or _MATRICES[name][2] is not None

    def _weights(self, moved: np.ndarray, is_final: bool, care: float) -> np.ndarray:
        design = self.design
        weights = np.where(design.answers, care, 1.0)
        weights[: design.n, N_CELLS:] = 1 if is_final else _BESIDE
        weights[moved] = _MOVED
        return (weights * (design.writes | (not is_final)))[self.used].astype(np.float32)

    @torch.no_grad()
    def apply(
        self, model: HookedSudokuTransformer, layers: Collection[int], prompt: bool, care: float
    ) -> list[str]:
        """Edit `model` in place, and name the matrices that changed.

        `prompt` moves the candidate and the question too. `care` weighs the answers to be kept.
        """
        design, edited, blocks = self.design, [], dict(model.each_block())
        used = send(self.used, model.device)

        def visit(layer: int, name: str, x: Values, y: Values) -> Values | None:
            is_wanted = layer in layers and (prompt or name not in _READ_BY_OTHERS)
            if not is_wanted or not self._is_editable(layer, name):
                return None
            is_final = self._is_final(layer, name)
            first = 0 if prompt and not is_final else IN_PROMPT
            moved = np.zeros_like(self.used)
            moved[: design.n, design.anchors[first:]] = True
            target = self.own[layer, name].clone()
            naked = torch.cat(self.naked[layer, name], dim=1)[:, first:]
            target[send(moved[self.used], model.device)] = naked.flatten(0, 1)
            weights = send(self._weights(moved, is_final, care), model.device).to(x.dtype)
            change = _regress(x[used], target - y[used], weights)
            _add(blocks[layer], name, change)
            edited.append(f"blocks.{layer}.{name}")
            return x @ change[:-1] + change[-1]

        _walk(model, design.tokens, design.ids, visit)
        return edited
