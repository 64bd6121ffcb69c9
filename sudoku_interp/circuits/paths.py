"""Path patching from a head's output to a later head's Q, K or V, and its gradient estimate."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.circuits.gradients import Point, integrate
from sudoku_interp.circuits.path_result import PathResult
from sudoku_interp.engine.edits import Edit
from sudoku_interp.engine.measure import Score
from sudoku_interp.engine.metrics import Metric, Scorer, metric_name
from sudoku_interp.engine.runner import Run, as_numpy, in_runs
from sudoku_interp.engine.sites import Site, hook_name, make_sites
from sudoku_interp.errors import InputError, check_choice, check_int, check_type, listed
from sudoku_interp.model.attention import PARTS
from sudoku_interp.model.devices import send
from sudoku_interp.model.fast_paths import require_unchanged
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.tasks.pairs import Pairs

Edge = tuple[Site, Site]
_FROZEN = ("resid_pre", "z", "attn_out", "mlp_out", *PARTS)
_INPUT = Site("resid_pre", 0)


class _Paths:
    """What later heads read when one head's output is the donor's, and no other output changes."""

    def __init__(self, run: Run, edges: list[Edge]) -> None:
        self.run = run
        self.model = run.model
        self.edges = edges
        self.patches, self.donor_logits = run.patches([_INPUT, *(s for s, _ in edges)])

    def own(self, kind: str, layer: int) -> Tensor:
        return self.run.cache[hook_name(kind, layer)]

    def inputs(self, sender: Site) -> Iterator[tuple[int, dict[str, Tensor]]]:
        """Yield each later layer's Q, K and V. The norms on the way are computed afresh."""
        blocks = dict(self.model.each_block())
        post_norm = self.model.cfg.norm == "post"
        z = self.own("z", sender.layer)
        moved = self.patches[sender].apply(z) - z
        written = einsum(
            moved, blocks[sender.layer].attn.W_O, "b p head d_head, head d_head d -> b p d"
        )
        resid = self.own("resid_pre", sender.layer) + written
        for layer in range(sender.layer, len(blocks) - 1):
            for kind, norm in (("attn_out", blocks[layer].ln1), ("mlp_out", blocks[layer].ln2)):
                resid = resid + self.own(kind, layer)
                resid = norm.quickly(resid) if post_norm else resid
            projected = blocks[layer + 1].project(resid)
            yield layer + 1, dict(zip(PARTS, projected, strict=True))

    def _received(self) -> Iterator[tuple[list[Edge], list[Edit]]]:
        """Yield, for each sender and later layer, those edges and what their receivers get."""
        groups: dict[Site, dict[int, list[Edge]]] = defaultdict(lambda: defaultdict(list))
        for sender, receiver in self.edges:
            groups[sender][receiver.layer].append((sender, receiver))
        for sender, by_layer in groups.items():
            for layer, values in self.inputs(sender):
                if some := by_layer[layer]:
                    where = self.run.where
                    yield some, [Edit(r, where(r.role), r.carried(values[r.kind])) for _, r in some]

    def exact(self, score: Score) -> dict[Edge, Float[Tensor, "batch"]]:
        effects: dict[Edge, Tensor] = {}
        plain = score(self.run.logits[None], self.run)
        for some, edits in self._received():
            scores = [score(x, self.run) for x in self.run.rerun([[edit] for edit in edits])]
            effects |= zip(some, torch.cat(scores) - plain, strict=True)
        return effects

    def estimated(self, score: Score, steps: int) -> dict[Edge, Float[Tensor, "batch"]]:
        gradients = self._gradients(score, steps)
        effects = {}
        for some, edits in self._received():
            products: dict[Site, Tensor] = {}
            for edge, edit in zip(some, edits, strict=True):
                site = edit.site
                own = self.run.cache[site.hook]
                key = replace(site, role="all", head=site.head if site.spans else None)
                if key not in products:
                    change = edit.blended(own, edit.value) - own
                    products[key] = (change * gradients[site.hook]).sum(dim=-1)
                where = send(edit.mask(self.model.cfg.n_heads)[..., 0], self.model.device)
                effects[edge] = (products[key] * where).sum(dim=(1, 2))
        return effects

    def _gradients(self, score: Score, steps: int) -> dict[str, Tensor]:
        """Return the mean gradient as the input moves from the recipient's toward the donor's."""
        run = self.run
        hooks = sorted({receiver.hook for _, receiver in self.edges})
        start = self.own("resid_pre", 0)
        end = self.patches[_INPUT].apply(start)

        def run_at(share: float) -> Point:
            between = start.lerp(end, share).requires_grad_()
            logits, seen = run.forward([Edit(_INPUT, run.where("all"), between)], hooks)
            return Point(score(run.at_read(logits)[None], run)[0], [seen[hook] for hook in hooks])

        gradients = integrate(run_at, [step / steps for step in range(steps)])
        return dict(zip(hooks, gradients, strict=True))


def path_effects(
    model: HookedSudokuTransformer,
    pairs: Pairs,
    edges: list[Edge],
    metric: Metric | None,
    all_lines: bool = False,
    steps: int | None = None,
) -> Float[np.ndarray, "2+edge n"]:
    """Return the metric of the recipients and of the donors, and then each path's effect.

    The effects are exact, unless they are to be estimated with `steps` backward passes.
    """
    score = Scorer(metric)

    def work(run: Run, at: slice) -> list[Tensor]:
        paths = _Paths(run, edges)
        plain = score(torch.stack([run.logits, paths.donor_logits]), run)
        effects = paths.estimated(score, steps) if steps else paths.exact(score)
        return [torch.stack([*plain, *(effects[edge] for edge in edges)], dim=1)]

    hooks = [hook_name(kind, layer) for kind in _FROZEN for layer in range(model.cfg.n_layers)]
    return as_numpy(in_runs(model, pairs, work, hooks, read=pairs.readouts(all_lines))[0]).T


def _sweep(
    model: HookedSudokuTransformer,
    pairs: Pairs,
    ends: tuple[Site | Sequence[Site] | None, ...],
    metric: Metric | None,
    all_lines: bool,
    steps: int | None,
) -> PathResult:
    check_model(model)
    check_type("pairs", pairs, Pairs, "Pairs(donor, recipient) makes them.")
    require_unchanged(model, "path patching, which freezes other outputs,")
    sides = []
    for name, given, kinds in zip(("sender", "receiver"), ends, (("z",), PARTS), strict=True):
        sides.append(
            list(dict.fromkeys(make_sites(model, "all", kinds) if given is None else listed(given)))
        )
        for site in sides[-1]:
            check_type(f"a {name}", site, Site)
            check_choice(f"kind of {name}", site.kind, kinds)
            site.check(model)
            pairs.check_role(site.role, needs_donor=name == "sender")
    edges = [(s, r) for s, r in product(sides[0], sides[1]) if s.layer < r.layer]
    if not edges:
        raise InputError("there is no path: a receiver must lie in a later layer than its sender.")
    values = path_effects(model, pairs, edges, metric, all_lines, steps)
    return PathResult(
        senders=[sender.fields() for sender, _ in edges],
        receivers=[receiver.fields() for _, receiver in edges],
        method={None: "exact", 1: "attribution"}.get(steps, f"integrated gradients, {steps} steps"),
        metric=metric_name(metric, pairs),
        recipient=values[0],
        donor=values[1],
        effect=values[2:],
        puzzles=pairs.puzzles,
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
    """Return the effect of giving each receiver the donor's output of each earlier sender.

    A sender is a "z" site, and a receiver a "q", "k" or "v". Nothing else sees the change until the
    receiver passes it on. By default every head sends and receives, at all tokens.

    The receiver reads the stream with that one output changed and all others held. The norms
    between are computed afresh, so the effect is exact under both pre-norm and post-norm.
    """
    return _sweep(model, pairs, (senders, receivers), metric, all_lines, None)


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
    """Return an estimate of `patch_paths` for all paths at once, from `steps` backward passes.

    One step is plain attribution patching. More integrate the gradient toward the donor's input.

    One step is the default because a single path moves the run only a little from the recipient's,
    which is where that step takes its gradient. Use the estimate to shortlist paths.
    """
    return _sweep(
        model, pairs, (senders, receivers), metric, all_lines, check_int("steps", steps, 1)
    )
