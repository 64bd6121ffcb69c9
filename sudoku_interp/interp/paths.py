"""Paths from a head's output to a later head's Q, K or V: patched, or estimated all at once."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import product

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.errors import InputError, check_choice, check_int
from sudoku_interp.interp.edits import Edit
from sudoku_interp.interp.engine import pick
from sudoku_interp.interp.pairs import Pairs
from sudoku_interp.interp.patching import Metric, Patcher, metric_name, score, score_each
from sudoku_interp.interp.path_result import PathResult
from sudoku_interp.interp.sites import Site, hook_name, make_sites
from sudoku_interp.interp.statistics import puzzle_ids
from sudoku_interp.model.attention import PARTS
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.memory import chunks

Edge = tuple[Site, Site]
_FROZEN = ("resid_pre", "z", "attn_out", "mlp_out", *PARTS)


class _Paths:
    """What later heads read when one head's output is the donor's, and no other output changes."""

    def __init__(
        self, model: HookedSudokuTransformer, pairs: Pairs, senders: list[Site], all_lines: bool
    ) -> None:
        self.model, self.pairs = model, pairs
        names = [hook_name(kind, layer) for kind in _FROZEN for layer in range(model.cfg.n_layers)]
        sites = {*senders, Site("resid_pre", 0)}
        self.patcher = Patcher(model, pairs, sites, pairs.readouts(all_lines), also=names)
        self.baseline = self.patcher.baseline

    def own(self, kind: str, layer: int) -> Tensor:
        return self.baseline.cache[hook_name(kind, layer)]

    def inputs(self, sender: Site) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Each later layer's Q, K and V. The norms on the way are computed afresh."""
        blocks, post_norm = dict(self.model.each_block()), self.model.cfg.norm == "post"
        z = self.own("z", sender.layer)
        moved = self.patcher.edits[sender].apply(z) - z
        written = einsum(
            moved, blocks[sender.layer].attn.W_O, "b p head d_head, head d_head d -> b p d"
        )
        resid = self.own("resid_pre", sender.layer) + written
        for layer in range(sender.layer, len(blocks) - 1):
            for kind, norm in (("attn_out", blocks[layer].ln1), ("mlp_out", blocks[layer].ln2)):
                resid = resid + self.own(kind, layer)
                resid = norm(resid, fused=True) if post_norm else resid
            yield (
                layer + 1,
                dict(zip(PARTS, blocks[layer + 1].project(resid, fused=True), strict=True)),
            )

    def _received(self, edges: list[Edge]) -> Iterator[tuple[list[Edge], list[Edit]]]:
        """For each sender and later layer, those edges and what each one's receiver is given."""
        length = self.baseline.length
        masks = {
            role: self.pairs.tokens_with(role)[:, :length] for role in {r.role for _, r in edges}
        }
        for sender in dict.fromkeys(sender for sender, _ in edges):
            for layer, values in self.inputs(sender):
                if some := [(s, r) for s, r in edges if s == sender and r.layer == layer]:
                    yield some, [Edit(r, masks[r.role], values[r.kind]) for _, r in some]

    def exact(self, edges: list[Edge], metric: Metric | None) -> Float[Tensor, "edge batch"]:
        effects: dict[Edge, Tensor] = {}
        plain = score(metric, self.baseline.logits, self.pairs)
        for some, edits in self._received(edges):
            runs = self.baseline.rerun([[edit] for edit in edits])
            effects |= zip(some, score_each(metric, runs, self.pairs) - plain, strict=True)
        return torch.stack([effects[edge] for edge in edges])

    def estimated(
        self, edges: list[Edge], metric: Metric | None, steps: int
    ) -> Float[Tensor, "edge batch"]:
        gradients, effects = self._gradients(metric, steps), {}
        for some, edits in self._received(edges):
            products: dict[str, Tensor] = {}
            for edge, edit in zip(some, edits, strict=True):
                key = kind, _ = edit.site.kind, edit.site.layer
                if kind not in products:
                    products[kind] = ((edit.value - self.own(*key)) * gradients[key]).sum(dim=-1)
                where = send(edit.mask(self.model.cfg.n_heads)[..., 0], self.model.device)
                effects[edge] = (products[kind] * where).sum(dim=(1, 2))
        return torch.stack([effects[edge] for edge in edges])

    def _gradients(self, metric: Metric | None, steps: int) -> dict[tuple[str, int], Tensor]:
        """The metric's mean gradient as the input moves from the recipient's toward the donor's."""
        start = self.own("resid_pre", 0)
        end = self.patcher.edits[Site("resid_pre", 0)].apply(start)
        keys = list(product(PARTS, range(1, self.model.cfg.n_layers)))
        totals: dict[tuple[str, int], Tensor] = {
            key: torch.zeros_like(self.own(*key)) for key in keys
        }
        for step in range(steps):
            with torch.enable_grad():
                resid = start.lerp(end, step / steps).requires_grad_()
                seen: dict[tuple[str, int], Tensor] = {}
                for layer, block in self.model.each_block():
                    q, k, v = block.project(resid, fused=True)
                    seen |= {("q", layer): q, ("k", layer): k, ("v", layer): v}
                    resid = block.finish(resid, q, k, v, self.baseline.bias, fused=True)
                logits = self.model.unembed(self.model.ln_final(resid, fused=True))
                value = score(metric, pick(logits, self.baseline.read), self.pairs).sum()
                if not value.requires_grad:
                    raise InputError(
                        "attribution needs a metric that is differentiable in the logits."
                    )
                found = torch.autograd.grad(value, [seen[key] for key in keys])
            for key, gradient in zip(keys, found, strict=True):
                totals[key] += gradient / steps
        return totals


def _edges(
    model: HookedSudokuTransformer,
    pairs: Pairs,
    senders: Site | Sequence[Site] | None,
    receivers: Site | Sequence[Site] | None,
) -> list[Edge]:
    sides = []
    for name, given, kinds in (("sender", senders, ("z",)), ("receiver", receivers, PARTS)):
        sites = make_sites(model, "all", kinds) if given is None else given
        sides.append(list(dict.fromkeys([sites] if isinstance(sites, Site) else sites)))
        for site in sides[-1]:
            check_choice(f"kind of {name}", site.kind, kinds)
            site.check(model)
            pairs.check_role(site.role, needs_donor=name == "sender")
    edges = [(s, r) for s, r in product(sides[0], sides[1]) if s.layer < r.layer]
    if not edges:
        raise InputError("there is no path: a receiver must lie in a later layer than its sender.")
    return edges


@torch.no_grad()
def _sweep(
    model: HookedSudokuTransformer,
    pairs: Pairs,
    edges: list[Edge],
    metric: Metric | None,
    all_lines: bool,
    steps: int | None,
) -> PathResult:
    if model.is_hooked():
        raise InputError(
            "paths cannot honour hooks, since they freeze other outputs; remove yours first."
        )
    columns = []
    for at in chunks(model, len(pairs)):
        paths = _Paths(model, pairs[at], [sender for sender, _ in edges], all_lines)
        sides = [
            score(metric, x, paths.pairs)
            for x in (paths.baseline.logits, paths.patcher.donor_logits)
        ]
        effects = paths.estimated(edges, metric, steps) if steps else paths.exact(edges, metric)
        columns.append(torch.cat([torch.stack(sides), effects]))
    values: np.ndarray = torch.cat(columns, dim=1).float().cpu().numpy()
    return PathResult(
        senders=[asdict(sender) for sender, _ in edges],
        receivers=[asdict(receiver) for _, receiver in edges],
        method={None: "exact", 1: "attribution"}.get(steps, f"integrated gradients, {steps} steps"),
        metric=metric_name(metric),
        recipient=values[0],
        donor=values[1],
        effect=values[2:],
        puzzles=puzzle_ids(pairs.recipient.grids),
    )


def patch_paths(
    model: HookedSudokuTransformer,
    pairs: Pairs,
    senders: Site | Sequence[Site] | None = None,
    receivers: Site | Sequence[Site] | None = None,
    *,
    metric: Metric | None = None,
    all_lines: bool = False,
) -> PathResult:
    """Give each receiver ("q", "k" or "v") the donor's output of each earlier sender ("z").

    Nothing else sees the change until the receiver passes it on. By default every head sends and
    receives, at all tokens.
    """
    return _sweep(model, pairs, _edges(model, pairs, senders, receivers), metric, all_lines, None)


def attribute_paths(
    model: HookedSudokuTransformer,
    pairs: Pairs,
    senders: Site | Sequence[Site] | None = None,
    receivers: Site | Sequence[Site] | None = None,
    *,
    steps: int = 1,
    metric: Metric | None = None,
    all_lines: bool = False,
) -> PathResult:
    """Estimate `patch_paths` for all paths at once, from `steps` backward passes.

    One step is plain attribution patching. More integrate the gradient toward the donor's input.
    """
    edges = _edges(model, pairs, senders, receivers)
    return _sweep(model, pairs, edges, metric, all_lines, check_int("steps", steps, 1))
