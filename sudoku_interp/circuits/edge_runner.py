"""Running a model with only some of its edges, and estimating what each edge is worth.

Each receiver gets a residual stream of its own. A sender adds its output to that stream if their
edge is in the circuit, and otherwise the output that it had on the donor. Every norm on the way is
computed afresh for that stream, which makes the result exact under post-norm too.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.circuits.edge_graph import EdgeGraph, Mask
from sudoku_interp.engine.runner import ReadLogits, Run
from sudoku_interp.engine.sites import hook_name
from sudoku_interp.errors import InputError
from sudoku_interp.model.attention import PARTS
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.layers import LayerNorm, NoNorm
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.pairs import Pairs

#: A stage's output at each token: the heads' z for an attention layer, and otherwise a stream.
Output = Float[Tensor, "batch pos ..."]
#: What each of some senders adds to the stream, beyond what it added on the donor.
Changes = Float[Tensor, "batch pos sender d_model"]
Streams = Float[Tensor, "batch pos stream d_model"]


class EdgeRun:
    """One batch of recipients, with the outputs of every stage on their donors."""

    def __init__(self, model: HookedSudokuTransformer, pairs: Pairs, graph: EdgeGraph) -> None:
        self.model, self.graph, self.run = model, graph, Run(model, pairs)
        self.blocks = [block for _, block in model.each_block()]
        length, device, tokens = self.run.length, model.device, self.run.tokens
        source = pairs.source[:, :length]
        donors = Run(
            model,
            pairs.reversed(),
            read=np.full((len(pairs), 1), source.max()),
            lends_to=pairs.grids,
        )
        index, shared = send(source.clip(min=0), device), send(source >= 0, device)
        each = torch.arange(len(pairs), device=device)[:, None]
        (own, keys_and_values), (theirs, _) = self._outputs(self.run), self._outputs(donors)
        donor = [
            torch.where(shared.view(*shared.shape, *[1] * (a.ndim - 2)), b[each, index], a)
            for a, b in zip(own, theirs, strict=True)
        ]
        # Cells see no text. So if both sides have the same grids, only the text needs computing.
        grid, other = pairs.grids, donors.pairs.grids
        start = N_CELLS if np.array_equal(grid, other) and not model.cfg.grid_sees_prompt else 0
        self.own, self.donor = ([x[:, start:].contiguous() for x in side] for side in (own, donor))
        self._cells = [x[:, :start].clone() for x in keys_and_values]
        #: If so, a sender that reads only the donor's activations gives the donor's output.
        self.same_layout = pairs.same_layout
        roles = np.zeros(source.shape, dtype=int)
        for number, role in enumerate(graph.roles):
            roles[self.run.where(role)] = number
        self._roles: Int[Tensor, "batch pos"] = send(roles[:, start:], device)
        self._readout = each, send(self.run.read - start, device)
        bias = model.attention_bias(tokens[:, N_CELLS:], self.run.ids)
        self._bias = bias[:, :, start:]

    def _outputs(self, run: Run) -> tuple[list[Output], list[Tensor]]:
        """Return each stage's output, and each layer's keys followed by its values."""
        layers = range(len(self.blocks))
        outputs, inputs = (
            [hook_name(kind, layer) for layer in layers for kind in kinds]
            for kinds in (("z", "mlp_out"), ("k", "v"))
        )
        outputs.insert(0, hook_name("resid_pre", 0))
        cache = run.quickly((), [*outputs, *inputs])[1]
        return [cache[hook] for hook in outputs], [cache[hook] for hook in inputs]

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

    def _changes(self, stage: int, output: Output, heads: Any = slice(None)) -> Changes:
        change = output - self.donor[stage]
        if stage % 2 == 0:
            return change[:, :, None]
        W_O = self.blocks[stage // 2].attn.W_O[heads]
        return einsum(change[:, :, heads], W_O, "b p head d_head, head d_head d -> b p head d")

    def _attend(self, stage: int, q: Tensor, k: Tensor, v: Tensor) -> Output:
        attn, rotate = self.blocks[stage // 2].attn, self.run.rotate
        k, v = (torch.cat([self._cells[stage - 1 + n], x], dim=1) for n, x in enumerate((k, v)))
        return attn.attend(rotate(q), rotate(k), v, self._bias)

    @cached_property
    def _donor_written(self) -> list[Tensor]:
        return [self._written(stage, output) for stage, output in enumerate(self.donor)]

    @cached_property
    def _donor_streams(self) -> list[Tensor]:
        """The stream after each stage, when every output is the donor's."""
        streams = [self.donor[0]]
        for stage, written in list(enumerate(self._donor_written))[1:]:
            streams.append(self._norms(stage)[1].quickly(streams[-1] + written))
        return streams

    @cached_property
    def _donor_projections(self) -> list[Float[Tensor, "batch pos receiver d_head"]]:
        streams = zip(self.blocks, self._donor_streams[::2], strict=False)
        return [torch.cat(block.project(x), dim=2) for block, x in streams]

    def logits(self, mask: Mask) -> ReadLogits:
        """Return the logits of the circuit, with every other edge carrying the donor's output."""
        graph, device = self.graph, self.model.device
        mask = graph.connected(mask, from_embeddings=self.same_layout)
        is_read = np.asarray(mask.any(axis=(0, 1)))
        changes: dict[int, tuple[np.ndarray, Changes]] = {}
        for stage, (rows, columns) in enumerate(zip(graph.received, graph.sent, strict=True)):
            if not len(senders := np.flatnonzero(is_read[columns])):
                continue
            if not stage:
                output = self.own[0]
            elif stage % 2:
                output = self._attention(stage, mask[:, rows], changes)
            else:
                mlp = self.blocks[stage // 2 - 1].mlp
                output = mlp(self._streams(stage, mask[:, rows], changes)[:, :, 0])
            found = self._changes(stage, output, send(senders, device))
            changes[stage] = columns.start + senders, found
        final = self._streams(len(self.own), mask[:, -1:], changes, self._readout)
        return self.model.unembed(final[:, :, 0])

    def _attention(self, stage: int, mask: Mask, changes: Any) -> Output:
        projected, device = self._donor_projections[stage // 2], self.model.device
        if len(fed := np.flatnonzero(mask.any(axis=(0, 2)))):
            # Receivers with the same senders share a stream.
            distinct, which = np.unique(mask[:, fed], axis=1, return_inverse=True)
            streams, rows = self._streams(stage, distinct, changes), send(fed, device)
            W, b = (each[rows] for each in self._projection(stage))
            if streams.shape[2] > 1:
                streams = streams[:, :, send(which.ravel(), device)]
            new = torch.einsum("bprd,rdh->bprh", streams, W) + b
            projected = projected.index_copy(2, rows, new)
        return self._attend(stage, *projected.chunk(len(PARTS), dim=2))

    def _projection(self, stage: int) -> list[Tensor]:
        """Return the weights and the biases of all the receivers of an attention layer."""
        weights = map(self.blocks[stage // 2].attn.weights, PARTS)
        return [torch.cat(parts) for parts in zip(*weights, strict=True)]

    def _streams(self, stage: int, mask: Mask, changes: Any, tokens: Any = ...) -> Streams:
        """Return what each receiver reads at these tokens, given its row of `mask`."""
        fed = [n for n, (senders, _) in changes.items() if mask[..., senders].any()]
        first = min(fed, default=stage)
        x = self._donor_streams[first - 1][tokens][:, :, None] if first else 0
        for earlier in range(first, stage):
            x = x + self._donor_written[earlier][tokens][:, :, None]
            if earlier in fed:
                senders, change = changes[earlier]
                kept = send(mask[..., senders], change.device).to(change.dtype)
                x = x + kept[self._roles[tokens]] @ change[tokens]
            x = self._norms(earlier)[1].quickly(x)
        return self._norms(stage)[0].quickly(x)

    def _pass(self, adjust: Callable[[int, Output], Output]) -> tuple[ReadLogits, list[Any]]:
        """Run the whole graph on one stream, and pass each stage's output through `adjust`.

        Return the logits, and for each stage from the second on: the stream before it, what its
        receivers read, and the stream before the norm that follows it.
        """
        x, seen = adjust(0, self.own[0]), []
        for stage in range(1, len(self.own)):
            block, (before, after) = self.blocks[(stage - 1) // 2], self._norms(stage)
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
        """How each output differs from the donor's, even when it reads the donor's activations.

        Between two layouts, one side has words that the other lacks. That difference counts as an
        input too, so that the path of integration starts exactly at the donor.
        """
        found: list[Output | float] = [0.0] * len(self.own)

        def freeze(stage: int, output: Output) -> Output:
            found[stage] = self.donor[stage] - output
            return self.donor[stage]

        if self.same_layout:
            freeze(0, self.own[0])
        else:
            self._pass(freeze)
        return found

    def attribution(
        self, score: Callable[[ReadLogits], Tensor], along: Float[Tensor, "step batch"]
    ) -> Float[Tensor, "batch edge"]:
        """Return each edge's change in output times the gradient, averaged over some inputs.

        Those lie `along` the straight line from the donor's embeddings (0) to the recipient's (1).
        """
        graph, differences = self.graph, self._unexplained
        batch, length = self._roles.shape
        changes = [self._changes(stage, output) for stage, output in enumerate(self.own)]
        by_token = along.new_zeros(batch, length, *graph.every.shape[1:])
        for share in along.to(self.own[0].dtype):

            def adjust(stage: int, output: Output, share: Tensor = share) -> Output:
                rest = (1 - share).view(-1, *[1] * (output.ndim - 1))
                moved = output + rest * differences[stage]
                return moved if stage else moved.requires_grad_()

            with torch.enable_grad():
                logits, seen = self._pass(adjust)
                if not (value := score(logits).sum()).requires_grad:
                    raise InputError(
                        "attribution needs a metric that is differentiable in the logits."
                    )
                gradients = torch.autograd.grad(value, [read for _, read, _ in seen])
            self._credit(by_token, changes, seen, gradients)
        roles = self._roles[:, None] == torch.arange(len(graph.roles), device=along.device)[:, None]
        by_role = (roles.to(by_token.dtype) @ by_token.flatten(2)).flatten(1)
        return by_role[:, send(np.flatnonzero(graph.every), along.device)] / len(along)

    def _credit(self, total: Tensor, changes: list[Changes], seen: Any, gradients: Any) -> None:
        """Add one point's attributions to `total`, following each change through every norm."""
        graph, carried = self.graph, changes[0]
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
                tokens, carried = self._readout, carried[self._readout]
            if stage < len(changes):
                carried = torch.cat([carried, changes[stage][tokens]], dim=2)
                carried = _through(after, summed[tokens], carried)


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
