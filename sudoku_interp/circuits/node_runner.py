"""Running a model with only some of its heads and MLPs, by hooks on its own forward pass."""

from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from sudoku_interp.circuits.edge_graph import EdgeGraph, Nodes
from sudoku_interp.engine.runner import ReadLogits, Run
from sudoku_interp.model.devices import runs_eagerly_on_cpu, send
from sudoku_interp.model.hooks import changing
from sudoku_interp.model.layers import MLP, Stream
from sudoku_interp.model.quick_pass import Start, quick_pass

#: How much of its own output each head and MLP keeps, from 0 to 1, at the tokens of each role.
Gates = Float[Tensor, "#batch role node"]


class NodeRun:
    """One batch of recipients, and what stands in for each stage's output outside a circuit.

    All receivers read the same stream. So this equals an `EdgeRun` that keeps every edge out of
    the circuit's nodes and the embeddings, and it also honours a changed model.
    """

    #: One pair needs as much memory as this many plain pairs.
    cost = 1

    def __init__(self, run: Run, graph: EdgeGraph, stand_ins: list[Tensor] | None = None) -> None:
        self.run = run
        self.graph = graph
        self.stand_ins = graph.from_donors(run) if stand_ins is None else stand_ins
        model = run.model
        self._roles = send(graph.role_numbers(run.pairs)[:, : run.length], model.device)
        self._columns = send(run.columns, model.device)
        self._start = None
        if run.packs:
            resid = model(run.tokens, run.ids, stop_at_layer=0)
            self._start = Start(0, resid, *dict(model.each_block())[0].project(resid))

    def effective(self, nodes: Nodes) -> Nodes:
        return nodes

    def logits(self, nodes: Nodes | Bool[Tensor, "role node"]) -> ReadLogits:
        gates = nodes if isinstance(nodes, Tensor) else send(nodes, self.run.model.device)
        return self.gated(gates[None].float())

    def gated(self, gates: Gates) -> ReadLogits:
        """Return the logits when each output lies between its stand-in (0) and its own (1).

        An MLP may be skipped where its gate is 0, so the gradient of such a gate means nothing.
        """
        run = self.run
        each = torch.arange(len(self._roles), device=gates.device)[:, None]
        by_token = gates.expand(len(each), -1, -1)[each, self._roles]
        shares = by_token.split([len(stage) for stage in self.graph.senders[1:-1]], dim=2)
        stages = zip(self.graph.outputs[1:], self.stand_ins[1:], shares, strict=True)
        changes = [(site.hook, partial(self._mixed, other, share)) for site, other, share in stages]
        with changing(run.model, changes):
            if self._start:
                blocks = zip(run.model.each_block(), shares[1::2], strict=True)
                mlps = [partial(self._where_open, block.mlp, share) for (_, block), share in blocks]
                logits = quick_pass(
                    run.model, run.tokens, run.ids, self._columns, self._start, mlps
                )
            else:
                logits = run.forward()[0][:, self._columns]
        return run.from_columns(logits)

    def _mixed(
        self, stand_in: Tensor, share: Float[Tensor, "batch pos node"], own: Tensor
    ) -> Tensor:
        at = self._tokens_of(own)
        share = share[:, at, :, None] if own.ndim == 4 else share[:, at]
        return stand_in[:, at].lerp(own, share.to(own.dtype))

    def _where_open(self, mlp: MLP, share: Float[Tensor, "batch pos 1"], x: Stream) -> Stream:
        """Return the MLP's output, or zeros where none of it is kept. A GPU would wait to know."""
        if not runs_eagerly_on_cpu(x):
            return mlp(x)
        rows = x.flatten(0, 1)
        (kept,) = share[:, self._tokens_of(x)].flatten().nonzero(as_tuple=True)
        if len(kept) == len(rows):
            return mlp(x)
        found = torch.zeros_like(rows).index_copy_(0, kept, mlp(rows.index_select(0, kept)))
        return found.view(x.shape)

    def _tokens_of(self, output: Tensor) -> Tensor | slice:
        """A quick pass gives the last layer's outputs at the read-outs alone."""
        return self._columns if output.shape[1] < self.run.length else slice(None)
