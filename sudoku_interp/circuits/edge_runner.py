"""Running a model with only some of its edges, and estimating what each edge is worth.

Each receiver gets a residual stream of its own. A sender adds its output to that stream if their
edge is in the circuit, and otherwise a stand-in: its output on the donor, its mean, or zero. Every
norm on the way is computed afresh for that stream, so the result is exact under post-norm too.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.circuits.edge_graph import EdgeGraph, Mask
from sudoku_interp.circuits.gradients import Point, integrate
from sudoku_interp.engine.runner import ReadLogits, Run
from sudoku_interp.engine.sites import hook_name
from sudoku_interp.model.attention import PARTS
from sudoku_interp.model.devices import send
from sudoku_interp.model.layers import LayerNorm, NoNorm
from sudoku_interp.sudoku.geometry import N_CELLS

#: A stage's output at each token: the heads' z for an attention layer, and otherwise a stream.
Output = Float[Tensor, "batch pos ..."]
#: What each of some senders adds to the stream, beyond what its stand-in adds.
Changes = Float[Tensor, "batch pos sender d_model"]
Streams = Float[Tensor, "batch pos stream d_model"]
Strengths = Float[Tensor, "role receiver sender"]
Score = Callable[[ReadLogits], Float[Tensor, "batch"]]


class _Circuit(NamedTuple):
    """The mask stays on the host, so that choosing what to compute never waits for the device."""

    mask: Mask
    strengths: Strengths

    def into(self, receivers: slice | np.ndarray) -> "_Circuit":
        rows = receivers if isinstance(receivers, slice) else send(receivers, self.strengths.device)
        return _Circuit(self.mask[:, receivers], self.strengths[:, rows])


class _Sent(NamedTuple):
    """The changes that the stages so far have sent, at some tokens."""

    tokens: Any
    by_stage: dict[int, tuple[Int[np.ndarray, "sender"], Changes]]


class EdgeRun:
    """One batch of recipients, and what stands in for each stage's output outside a circuit.

    Unless `stand_ins` are given, those are the outputs on the donors.
    """

    #: One pair with a stream for each receiver needs as much memory as this many plain pairs.
    cost = 4

    def __init__(self, run: Run, graph: EdgeGraph, stand_ins: list[Tensor] | None = None) -> None:
        self.run = run
        self.graph = graph
        self.model = model = run.model
        self.blocks = [block for _, block in model.each_block()]
        pairs = run.pairs
        has_donors = stand_ins is None
        #: If so, a sender that reads only stand-ins puts out its own stand-in.
        self.same_layout = has_donors and pairs.same_layout
        # Cells see no text. So if both sides have the same grids, only the text needs computing.
        same_grids = has_donors and np.array_equal(pairs.grids, pairs.reversed().grids)
        start = N_CELLS if same_grids and not model.cfg.grid_sees_prompt else 0

        outputs = [site.hook for site in graph.outputs]
        inputs = [hook_name(kind, layer) for layer in range(graph.n_layers) for kind in "kv"]
        cache = run.activations([*outputs, *inputs])
        self.own = [cache[hook][:, start:].contiguous() for hook in outputs]
        self.stand_ins = [x[:, start:].contiguous() for x in stand_ins or graph.from_donors(run)]
        self._cells = [cache[hook][:, :start].clone() for hook in inputs]
        each = torch.arange(len(pairs), device=model.device)[:, None]
        self._roles = send(graph.role_numbers(pairs)[:, start : run.length], model.device)
        self._readout = each, send(run.read - start, model.device)
        self._bias = model.attention_bias(run.tokens[:, N_CELLS:], run.ids)[:, :, start:]

    def _norms(self, stage: int) -> tuple[Any, Any]:
        """Return the norm that a stage's receivers read through, and the one after its output."""
        if stage == len(self.own):
            return self.model.ln_final, _NO_NORM
        block = self.blocks[(stage - 1) // 2]
        norm = _NO_NORM if not stage else block.ln1 if stage % 2 else block.ln2
        return (norm, _NO_NORM) if self.model.cfg.norm == "pre" else (_NO_NORM, norm)

    def _written(self, stage: int, output: Output) -> Float[Tensor, "batch pos d_model"]:
        if stage % 2 == 0:
            return output
        attn = self.blocks[stage // 2].attn
        return output.flatten(2) @ attn.W_O.flatten(0, 1) + attn.b_O

    def _changes(
        self, stage: int, output: Output, heads: Any = slice(None), tokens: Any = ...
    ) -> Changes:
        """`output` is the stage's at these tokens."""
        change = output - self.stand_ins[stage][tokens]
        if stage % 2 == 0:
            return change[:, :, None]
        W_O = self.blocks[stage // 2].attn.W_O[heads]
        return einsum(change[:, :, heads], W_O, "b p head d_head, head d_head d -> b p head d")

    def _attend(self, stage: int, q: Tensor, k: Tensor, v: Tensor) -> Output:
        attn = self.blocks[stage // 2].attn
        rotate = self.run.rotate
        k, v = (torch.cat([self._cells[stage - 1 + n], x], dim=1) for n, x in enumerate((k, v)))
        return attn.attend(rotate(q), rotate(k), v, self._bias)

    @cached_property
    @torch.no_grad()
    def _ablated_written(self) -> list[Tensor]:
        return [self._written(stage, output) for stage, output in enumerate(self.stand_ins)]

    @cached_property
    @torch.no_grad()
    def _ablated_streams(self) -> list[Tensor]:
        """The stream after each stage, when every output is its stand-in."""
        streams = [self.stand_ins[0]]
        for stage, written in list(enumerate(self._ablated_written))[1:]:
            streams.append(self._norms(stage)[1].quickly(streams[-1] + written))
        return streams

    @cached_property
    @torch.no_grad()
    def _ablated_projections(self) -> list[Float[Tensor, "batch pos receiver d_head"]]:
        streams = zip(self.blocks, self._ablated_streams[::2], strict=False)
        return [torch.cat(block.project(x), dim=2) for block, x in streams]

    def effective(self, mask: Mask) -> Mask:
        """Return a circuit without the edges that can do nothing in it."""
        return self.graph.connected(mask, from_embeddings=self.same_layout)

    def logits(self, mask: Mask, strengths: Strengths | None = None) -> ReadLogits:
        """Return the logits of the circuit, with every other edge carrying its stand-in.

        With `strengths`, each of the circuit's edges carries that share of its sender's change.
        """
        graph = self.graph
        device = self.model.device
        mask = self.effective(mask)
        circuit = _Circuit(mask, send(mask, device) if strengths is None else strengths)
        is_read = np.asarray(mask.any(axis=(0, 1)))
        is_wide = self._matters_everywhere(mask)
        everywhere, at_readout = _Sent(..., {}), _Sent(self._readout, {})
        for stage, (rows, columns) in enumerate(zip(graph.received, graph.sent, strict=True)):
            if not len(senders := np.flatnonzero(is_read[columns])):
                continue
            sent = everywhere if is_wide[stage] else at_readout
            if not stage:
                output = self.own[0][sent.tokens]
            elif stage % 2:
                is_exact = strengths is None
                output = self._attention(stage, circuit.into(rows), everywhere, sent, is_exact)
            else:
                mlp = self.blocks[stage // 2 - 1].mlp
                output = mlp(self._streams(stage, circuit.into(rows), sent)[:, :, 0])
            found = self._changes(stage, output, send(senders, device), sent.tokens)
            if is_wide[stage]:
                everywhere.by_stage[stage] = columns.start + senders, found
                found = found[self._readout]
            at_readout.by_stage[stage] = columns.start + senders, found
        final = self._streams(len(self.own), circuit.into(graph.received[-1]), at_readout)
        return self.model.unembed(final[:, :, 0])

    def _matters_everywhere(self, mask: Mask) -> list[bool]:
        """Return whether each stage's output reaches a key or a value of the circuit.

        If it does not, it can reach the logits only from the read-out's own token.
        """
        edges = np.asarray(mask.any(axis=0))
        reads_everywhere = np.zeros(len(edges), dtype=bool)
        found = [False] * len(self.own)
        for stage in reversed(range(len(self.own))):
            rows = self.graph.received[stage]
            found[stage] = bool(edges[reads_everywhere, self.graph.sent[stage]].any())
            reads_everywhere[rows] = found[stage]
            if stage % 2:
                reads_everywhere[rows.start + self.model.cfg.n_heads : rows.stop] = True
        return found

    def _attention(
        self, stage: int, circuit: _Circuit, everywhere: _Sent, asking: _Sent, may_share: bool
    ) -> Output:
        """Return the heads' outputs at the tokens of `asking`."""
        projected = self._ablated_projections[stage // 2].clone()
        fed = np.flatnonzero(circuit.mask.any(axis=(0, 2)))
        is_narrow = (fed < self.model.cfg.n_heads) & (asking is not everywhere)
        if len(wide := fed[~is_narrow]):
            rows = send(wide, self.model.device)
            projected[:, :, rows] = self._received(stage, circuit, wide, everywhere, may_share)
        if len(narrow := fed[is_narrow]):
            at = *(index[..., None] for index in self._readout), send(narrow, self.model.device)
            projected[at] = self._received(stage, circuit, narrow, asking, may_share)
        return self._attend(stage, *projected.chunk(len(PARTS), dim=2))[asking.tokens]

    def _received(
        self, stage: int, circuit: _Circuit, fed: np.ndarray, sent: _Sent, may_share: bool
    ) -> Float[Tensor, "batch pos receiver d_head"]:
        """Return the queries, keys or values of the receivers in `fed`."""
        device = self.model.device
        firsts = which = np.arange(len(fed))
        if may_share:
            # Receivers with the same senders share a stream.
            _, firsts, which = np.unique(
                circuit.mask[:, fed], axis=1, return_index=True, return_inverse=True
            )
        streams = self._streams(stage, circuit.into(fed[firsts]), sent)
        if may_share and len(firsts) > 1:
            streams = streams[:, :, send(which.ravel(), device)]
        rows = send(fed, device)
        W, b = (each[rows] for each in self._projection(stage))
        return torch.einsum("bprd,rdh->bprh", streams, W) + b

    def _projection(self, stage: int) -> list[Tensor]:
        """Return the weights and the biases of all the receivers of an attention layer."""
        weights = map(self.blocks[stage // 2].attn.weights, PARTS)
        return [torch.cat(parts) for parts in zip(*weights, strict=True)]

    def _streams(self, stage: int, circuit: _Circuit, sent: _Sent) -> Streams:
        """Return what each receiver of the circuit reads at the tokens of `sent`."""
        tokens, changes = sent
        fed = [n for n, (senders, _) in changes.items() if circuit.mask[..., senders].any()]
        first = min(fed, default=stage)
        x = self._ablated_streams[first - 1][tokens][:, :, None] if first else 0
        for earlier in range(first, stage):
            x = x + self._ablated_written[earlier][tokens][:, :, None]
            if earlier in fed:
                senders, change = changes[earlier]
                kept = circuit.strengths[..., send(senders, change.device)].to(change.dtype)
                shares = kept[self._roles[tokens]]
                # With one sender, a matrix product is several times slower than this.
                x = x.addcmul(shares, change) if len(senders) == 1 else x + shares @ change
            x = self._norms(earlier)[1].quickly(x)
        return self._norms(stage)[0].quickly(x)

    def _pass(self, adjust: Callable[[int, Output], Output]) -> tuple[ReadLogits, list[Any]]:
        """Run the whole graph on one stream, and pass each stage's output through `adjust`.

        Return the logits, and for each stage from the second on: the stream before it, what its
        receivers read, and the stream before the norm that follows it.
        """
        x = adjust(0, self.own[0])
        seen = []
        for stage in range(1, len(self.own)):
            block = self.blocks[(stage - 1) // 2]
            before, after = self._norms(stage)
            if stage % 2:
                read = torch.cat(block.project(x), dim=2)
                output = self._attend(stage, *read.chunk(len(PARTS), dim=2))
            else:
                output = block.mlp(read := before.quickly(x).clone())
            summed = x + self._written(stage, adjust(stage, output))
            seen.append((x, read, summed))
            x = after.quickly(summed)
        read = self.model.ln_final.quickly(x).clone()
        return self.model.unembed(read[self._readout]), [*seen, (x, read, x)]

    @cached_property
    def _unexplained(self) -> list[Output | float]:
        """How each output differs from its stand-in, even when it reads only stand-ins.

        Between two layouts, one side has words that the other lacks, and a mean is no real output.
        That difference counts as an input too, so that integration starts exactly at no edges.
        """
        found: list[Output | float] = [0.0] * len(self.own)

        def freeze(stage: int, output: Output) -> Output:
            found[stage] = self.stand_ins[stage] - output
            return self.stand_ins[stage]

        if self.same_layout:
            freeze(0, self.own[0])
        else:
            self._pass(freeze)
        return found

    def attribution(
        self, score: Score, along: Float[Tensor, "step batch"]
    ) -> Float[Tensor, "batch edge"]:
        """Return each edge's change in output times the gradient, averaged over some inputs.

        Those lie `along` the straight line from the stand-ins (0) to the recipient's own (1).
        """
        differences = self._unexplained
        changes = [self._changes(stage, output) for stage, output in enumerate(self.own)]

        def run_at(share: Float[Tensor, "batch"]) -> Point:
            def adjust(stage: int, output: Output) -> Output:
                rest = (1 - share).view(-1, *[1] * (output.ndim - 1))
                moved = output + rest * differences[stage]
                return moved if stage else moved.requires_grad_()

            logits, seen = self._pass(adjust)
            reads = [read for _, read, _ in seen]
            return Point(score(logits), reads, partial(self._credit, changes, seen))

        (by_role,) = integrate(run_at, along.to(self.own[0].dtype))
        return by_role[:, send(np.flatnonzero(self.graph.every), along.device)]

    def gradient(
        self, score: Score, edges: Int[np.ndarray, "edge"], strengths: Float[Tensor, "edge"]
    ) -> Float[Tensor, "edge"]:
        """Return the gradient of the summed score in the strength of each edge of a circuit."""
        every = self.graph.every
        mask = self.graph.mask(edges)
        if not self.effective(mask).any():
            return torch.zeros_like(strengths)
        places = send(np.flatnonzero(every)[edges], strengths.device)

        def run_at(own: Float[Tensor, "edge"]) -> Point:
            laid_out = own.new_zeros(every.size).index_copy(0, places, own)
            return Point(score(self.logits(mask, laid_out.view(every.shape))), [own])

        return integrate(run_at, [strengths.clone().requires_grad_()])[0]

    def _credit(
        self, changes: list[Changes], seen: Any, gradients: Sequence[Tensor]
    ) -> list[Float[Tensor, "batch role*receiver*sender"]]:
        """Return one point's attributions, following each change through every norm."""
        graph = self.graph
        carried = changes[0]
        dtype = torch.promote_types(carried.dtype, torch.float32)
        total = carried.new_zeros(*self._roles.shape, *graph.every.shape[1:], dtype=dtype)
        tokens: Any = (slice(None), slice(None))
        for stage, ((x, _, summed), gradient) in enumerate(zip(seen, gradients, strict=True), 1):
            before, after = self._norms(stage)
            if stage % 2 and stage < len(changes):
                gradient = torch.einsum("bprh,rdh->bprd", gradient, self._projection(stage)[0])
            else:
                gradient = gradient[tokens][:, :, None]
            products = gradient @ _through(before, x[tokens], carried).mT
            total[(*tokens, graph.received[stage], slice(carried.shape[2]))] += products
            if stage == len(changes) - 2:
                # After the last attention layer, only the read-out can reach the logits.
                tokens = self._readout
                carried = carried[self._readout]
            if stage < len(changes):
                carried = torch.cat([carried, changes[stage][tokens]], dim=2)
                carried = _through(after, summed[tokens], carried)
        roles = self._roles[:, None] == torch.arange(len(graph.roles), device=total.device)[:, None]
        return [(roles.to(dtype) @ total.flatten(2)).flatten(1)]


_NO_NORM = NoNorm()


def _through(norm: Any, x: Float[Tensor, "batch pos d_model"], changes: Changes) -> Changes:
    """Return what small changes to a norm's input at `x` become in its output."""
    if not isinstance(norm, LayerNorm):
        return changes
    x = x - x.mean(dim=-1, keepdim=True)
    scale = (x.square().mean(dim=-1, keepdim=True) + norm.eps).rsqrt()
    # A norm takes away the parts of a change that lie along the ones and along its own input.
    removed = torch.stack([torch.ones_like(x), x * scale], dim=2)
    kept = (changes @ removed.mT @ (removed / -x.shape[-1])).add_(changes)
    return kept.mul_((scale * norm.w)[:, :, None])
