"""The graph of a model: who writes to the residual stream, who reads it, and the edges between."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from sudoku_interp.engine.runner import Run
from sudoku_interp.engine.sites import Site
from sudoku_interp.errors import unknown
from sudoku_interp.model.attention import PARTS
from sudoku_interp.model.devices import send
from sudoku_interp.model.network import Network
from sudoku_interp.tasks.pairs import Pairs

#: Which edges are in a circuit, at the tokens of each role.
Mask = Bool[np.ndarray, "role receiver sender"]
#: Which heads and MLPs are in a circuit, at the tokens of each role.
Nodes = Bool[np.ndarray, "role node"]


def edge_name(sender: str, receiver: str, role: str) -> str:
    return f"{sender} -> {receiver}" + ("" if role == "all" else f" at {role}")


@dataclass(frozen=True)
class EdgeGraph:
    """The model as a row of stages: the embeddings, each attention layer and MLP, and the logits.

    A receiver has an edge from every sender of an earlier stage, once for each role.
    """

    n_layers: int
    n_heads: int
    #: The roles that the tokens are divided into. The last one includes the read-out.
    roles: tuple[str, ...] = ("all",)

    @classmethod
    def of(cls, model: Network, pairs: Pairs, by_role: bool) -> Self:
        roles = tuple(pairs.separate_roles) if by_role else ("all",)
        return cls(model.cfg.n_layers, model.cfg.n_heads, roles)

    @cached_property
    def outputs(self) -> list[Site]:
        """What each stage but the last puts out: the heads' z, or else a stream."""
        later = [Site(kind, n) for n in range(self.n_layers) for kind in ("z", "mlp_out")]
        return [Site("resid_pre", 0), *later]

    @cached_property
    def nodes(self) -> list[Site]:
        """Each head and MLP. These are the senders after the embeddings."""
        return [
            replace(site, head=head)
            for site in self.outputs[1:]
            for head in (range(self.n_heads) if site.kind == "z" else [None])
        ]

    @cached_property
    def senders(self) -> list[list[str]]:
        """The senders of each stage."""
        stages = [["embed"]]
        for layer in range(self.n_layers):
            stages += [[f"L{layer}H{head}" for head in range(self.n_heads)], [f"L{layer} MLP"]]
        return [*stages, []]

    @cached_property
    def receivers(self) -> list[list[str]]:
        """The receivers of each stage. An attention layer has all Qs, then all Ks, then all Vs."""
        stages: list[list[str]] = [[]]
        for heads, mlp in zip(self.senders[1::2], self.senders[2::2], strict=False):
            stages += [[f"{head} {part.upper()}" for part in PARTS for head in heads], mlp]
        return [*stages, ["logits"]]

    @cached_property
    def sent(self) -> list[slice]:
        """Where each stage's senders stand among all senders."""
        return _slices(self.senders)

    @cached_property
    def received(self) -> list[slice]:
        return _slices(self.receivers)

    @cached_property
    def every(self) -> Mask:
        """All edges, less those at tokens from which nothing can reach the logits any more."""
        mask = np.zeros((len(self.roles), self.received[-1].stop, self.sent[-1].stop), dtype=bool)
        for rows, own in zip(self.received, self.sent, strict=True):
            mask[:, rows, : own.start] = True
        last_queries = self.received[-3].start
        mask[:-1, last_queries : last_queries + self.n_heads] = False
        mask[:-1, self.received[-2].start :] = False
        return mask

    @cached_property
    def every_node(self) -> Nodes:
        return np.asarray(self.every.any(axis=1))[:, 1:]

    @cached_property
    def owners(self) -> Int[np.ndarray, "receiver"]:
        """The sender that each receiver feeds. The logits count as one after the last."""
        stages = zip(self.sent[1:-1], self.receivers[1:-1], strict=True)
        own = [np.resize(np.arange(sent.start, sent.stop), len(names)) for sent, names in stages]
        return np.concatenate([*own, [self.sent[-1].stop]])

    @cached_property
    def paths(self) -> dict[int, tuple[Site, Site]]:
        """The sites at the two ends of each edge that joins two heads, by the edge's number."""
        heads = {site.unit: site for site in self.nodes if site.kind == "z"}
        paths = {}
        for number, (sender, receiver, role) in enumerate(self.ends):
            head, _, part = receiver.partition(" ")
            if sender in heads and head in heads:
                end = replace(heads[head], kind=part.lower(), role=role)
                paths[number] = replace(heads[sender], role=role), end
        return paths

    @cached_property
    def ends(self) -> list[tuple[str, str, str]]:
        """Each edge's sender, receiver and role, in the order that `every` lists them."""
        senders, receivers = (np.concatenate(each) for each in (self.senders, self.receivers))
        roles, rows, columns = self.every.nonzero()
        names = senders[columns], receivers[rows], np.array(self.roles)[roles]
        return list(zip(*(each.tolist() for each in names), strict=True))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {edge_name(*ends): number for number, ends in enumerate(self.ends)}

    def indices(self, names: Iterable[str]) -> Int[np.ndarray, "edge"]:
        for name in names:
            if name not in self._numbers:
                raise unknown("edge", name, self._numbers)
        return np.array([self._numbers[name] for name in names], dtype=int)

    def role_numbers(self, pairs: Pairs) -> Int[np.ndarray, "n pos"]:
        """Return each token's index into `roles`. It means nothing after the read-out."""
        return np.asarray(np.argmax([pairs.tokens_with(role) for role in self.roles], axis=0))

    def from_donors(self, run: Run) -> list[Tensor]:
        """Return each stage's output on the donors. A token that they lack keeps its own."""
        values = run.from_donors(self.outputs)[0]
        if run.pairs.same_layout:
            return list(values.values())
        own = run.activations(values)
        shared = send(run.pairs.source[:, : run.length] >= 0, run.model.device)
        return [
            torch.where(shared.view(*shared.shape, *[1] * (value.ndim - 2)), value, own[hook])
            for hook, value in values.items()
        ]

    def mask(self, edges: Int[np.ndarray, "edge"]) -> Mask:
        mask = np.zeros(self.every.shape, dtype=bool)
        mask.flat[np.flatnonzero(self.every)[edges]] = True
        return mask

    def connected(self, mask: Mask, from_embeddings: bool) -> Mask:
        """Drop the edges that lead to no logit, and if asked those that no input leads to."""
        mask = mask.copy()
        stages = list(zip(self.received, self.sent, strict=True))[1:-1]
        for rows, columns in stages if from_embeddings else ():
            is_fed = mask[:, rows].any(axis=(0, 2)).reshape(-1, columns.stop - columns.start)
            mask[:, :, columns] &= is_fed.any(axis=0)
        for rows, columns in reversed(stages):
            is_read = mask[:, :, columns].any(axis=(0, 1))
            mask[:, rows] &= np.resize(is_read, rows.stop - rows.start)[:, None]
        return mask


def _slices(stages: list[list[str]]) -> list[slice]:
    ends = np.cumsum([len(stage) for stage in stages]).tolist()
    return [slice(end - len(stage), end) for stage, end in zip(stages, ends, strict=True)]
