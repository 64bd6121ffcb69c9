"""A head's QK and OV circuits for one word, split into token, position and context."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from sudoku_interp.engine.result import Result
from sudoku_interp.engine.runner import Run, as_numpy, in_runs
from sudoku_interp.engine.sites import hook_name
from sudoku_interp.errors import InputError
from sudoku_interp.model.attention import PARTS
from sudoku_interp.model.devices import send
from sudoku_interp.model.fast_paths import require_unchanged
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.plotting import style
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import AnyProblems
from sudoku_interp.tasks.problems_or_twins import Subjects
from sudoku_interp.tasks.roles import Line
from sudoku_interp.tasks.twins import Twins

#: A cell's row and column count as its token. Context is all the rest, biases included.
SOURCES = ("token", "position", "context")


@dataclass(frozen=True, eq=False, repr=False)
class SplitResult(Result):
    """The log odds of attending to the target are `terms`, summed, plus `rest`."""

    role: str
    to: str
    attention: Float[np.ndarray, "layer head"]
    #: The target's score less the attention-weighted mean of the other tokens', part by part.
    terms: Float[np.ndarray, "layer head query_source key_source"]
    #: Any position bias, less the entropy of the attention to the other tokens.
    rest: Float[np.ndarray, "layer head"]
    #: What each part of the target would write to the stream under full attention.
    written: Float[np.ndarray, "layer head source d_model"]

    def to_frame(self) -> pd.DataFrame:
        """A row for each head and part of the target: its `score`, and the length it `writes`."""
        layers, heads = map(range, self.attention.shape)
        labels = list(product(layers, heads, SOURCES))
        frame = pd.DataFrame(labels, columns=["layer", "head", "source"])
        frame["attention"] = self.attention.repeat(len(SOURCES))
        frame["score"] = self.terms.sum(axis=2).ravel()
        for index, source in enumerate(SOURCES):
            frame[f"score_from_query_{source}"] = self.terms[:, :, index].ravel()
        frame["writes"] = np.linalg.norm(self.written, axis=-1).ravel()
        return frame

    def plot(self, heads: int = 6, *, ax: Axes | None = None) -> Figure:
        """The terms of the heads that attend most to the target."""
        return plot_split(self, heads, ax)


def _inputs(
    model: HookedSudokuTransformer, cache: dict[str, Tensor]
) -> Iterator[Float[Tensor, "2 batch pos d_model"]]:
    """Yield the token and position embeddings as each layer's attention gets them."""
    parts = torch.stack([cache["hook_embed"], cache["hook_pos_embed"]])

    def normed(layer: int, name: str) -> Tensor:
        scale = cache[f"blocks.{layer}.{name}.hook_scale"]
        w = f"blocks.{layer}.{name}.w"
        return (parts - parts.mean(dim=-1, keepdim=True)) / scale * model.get_parameter(w)

    for layer in range(model.cfg.n_layers):
        if model.cfg.norm == "pre":
            # With split inputs, the norm ran once a head on the same stream.
            scale = cache[f"blocks.{layer}.ln1.hook_scale"]
            cache[f"blocks.{layer}.ln1.hook_scale"] = scale.flatten(2)[..., :1]
            yield normed(layer, "ln1")
        else:
            yield parts
            parts = normed(layer, "ln1")
            parts = normed(layer, "ln2")


def split_attention(
    model: HookedSudokuTransformer,
    problems: AnyProblems | Twins,
    to: str = "candidate",
    *,
    role: str | None = None,
    line: Line | None = None,
) -> SplitResult:
    """Return why each head attends from `role` (the read-out) to one token, and what it fetches.

    The log odds of attending to the token are split into 3 x 3 terms: the token, position and
    context parts of the query, against those of the key. Context is all that earlier layers and
    biases add. Each term is measured against the other tokens, weighted by attention. The result's
    `written` splits the OV circuit in the same way.
    """
    check_model(model)
    require_unchanged(model, "split_attention", hooks_allowed=True)
    pairs = Subjects.of(problems, line).pairs
    asks = pairs.readout if role is None else pairs.positions(role)
    told = pairs.positions(to)
    if (asks < N_CELLS).any() or (told > asks).any():
        raise InputError(f"the {role or 'readout'} must be a word that can see the {to}.")
    kinds = (*PARTS, "pattern")
    hooks = ["hook_embed", "hook_pos_embed"]
    for layer in range(model.cfg.n_layers):
        hooks += [hook_name(kind, layer) for kind in kinds]
        hooks += [f"blocks.{layer}.{end}" for end in ("ln1.hook_scale", "ln2.hook_scale")]
        hooks.append(f"blocks.{layer}.attn.hook_attn_scores")

    def work(run: Run, at: slice) -> list[Tensor]:
        cache = run.cache
        each, query, key = (
            send(x, model.device) for x in (np.arange(len(asks[at])), asks[at], told[at])
        )
        rows = []
        for (layer, block), x in zip(model.each_block(), _inputs(model, cache), strict=True):
            split = {}
            for part in PARTS:
                own = einsum(x, block.attn.weights(part)[0], "s b p d, h d e -> s b p h e")
                split[part] = torch.cat([own, (cache[hook_name(part, layer)] - own.sum(0))[None]])
            split |= {part: torch.stack(list(map(run.rotate, split[part]))) for part in PARTS[:2]}
            scores = cache[f"blocks.{layer}.attn.hook_attn_scores"][each, :, query]
            target = torch.arange(scores.shape[-1], device=model.device) == key[:, None, None]
            others = scores.masked_fill(target, -torch.inf)
            contrast = target.to(scores.dtype) - others.softmax(dim=-1)
            keys = einsum(contrast, split["k"], "b h p, s b p h e -> s b h e")
            terms = einsum(split["q"][:, each, query], keys, "r b h e, s b h e -> h r s")
            terms = terms / model.cfg.d_head**0.5
            odds = (scores[each, :, key] - others.logsumexp(dim=-1)).sum(dim=0)
            written = einsum(split["v"][:, each, key], block.attn.W_O, "s b h e, h e d -> h s d")
            attention = cache[hook_name("pattern", layer)][each, :, query, key].sum(dim=0)
            rows.append([attention, terms, odds - terms.sum(dim=(1, 2)), written])
        return [torch.stack(values).float() for values in zip(*rows, strict=True)]

    sums = in_runs(model, pairs, work, hooks, read=asks[:, None], summed=True)
    means = (as_numpy(x) / len(asks) for x in sums)
    return SplitResult(role or "readout", to, *means)


def plot_split(result: SplitResult, heads: int, ax: Axes | None = None) -> Figure:
    figure, panels = style.head_panels(result.attention, heads, ax)
    for index, (layer, head, axes) in enumerate(panels):
        terms = result.terms[layer, head]
        limit = max(np.abs(terms).max(), 1.0)
        rows = SOURCES if index % style.PANELS_ACROSS == 0 else [""] * 3
        style.heat_map(axes, terms, rows, SOURCES, cmap=style.SIGNED, vmin=-limit, vmax=limit)
        style.write_numbers(axes, terms, limit, 1)
        axes.set_title(f"L{layer}H{head}, {result.attention[layer, head]:.0%}", size=10)
    figure.supylabel("part of the query", size=10)
    figure.supxlabel("part of the key", size=10)
    figure.suptitle(f"Log odds of attending from the {result.role} to the {result.to}", size=11)
    return style.whole(figure)
