"""Running a model with only some of its heads and MLPs, by hooks on its own forward pass."""

from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.circuits.edge_graph import EdgeGraph, Nodes
from sudoku_interp.engine.runner import ReadLogits, Run
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooks import changing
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

    def logits(self, nodes: Nodes) -> ReadLogits:
        return self.gated(send(nodes[None].astype(np.float32), self.run.model.device))

    def gated(self, gates: Gates) -> ReadLogits:
        """Return the logits when each output lies between its stand-in (0) and its own (1)."""
        run = self.run
        each = torch.arange(len(self._roles), device=gates.device)[:, None]
        by_token = gates.expand(len(each), -1, -1)[each, self._roles]
        shares = by_token.split([len(stage) for stage in self.graph.senders[1:-1]], dim=2)
        stages = zip(self.graph.outputs[1:], self.stand_ins[1:], shares, strict=True)
        changes = [(site.hook, partial(self._mixed, other, share)) for site, other, share in stages]
        with changing(run.model, changes):
            if self._start:
                logits = quick_pass(run.model, run.tokens, run.ids, self._columns, self._start)
            else:
                logits = run.forward()[0][:, self._columns]
        return run.from_columns(logits)

    def _mixed(
        self, stand_in: Tensor, share: Float[Tensor, "batch pos node"], own: Tensor
    ) -> Tensor:
        # A quick pass gives the last layer's outputs at the read-outs alone.
        at = self._columns if own.shape[1] < self.run.length else slice(None)
        share = share[:, at, :, None] if own.ndim == 4 else share[:, at]
        return stand_in[:, at].lerp(own, share.to(own.dtype))
