"""The graph of a model: who writes to the residual stream, who reads it, and the edges between."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from sudoku_interp.errors import unknown
from sudoku_interp.model.attention import PARTS

#: Which edges are in a circuit, at the tokens of each role.
Mask = Bool[np.ndarray, "role receiver sender"]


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
    def ends(self) -> list[tuple[str, str, str]]:
        """Each edge's sender, receiver and role, in the order that `every` lists them."""
        senders, receivers = (np.concatenate(each) for each in (self.senders, self.receivers))
        roles, rows, columns = self.every.nonzero()
        names = senders[columns], receivers[rows], np.array(self.roles)[roles]
        return list(zip(*(each.tolist() for each in names), strict=True))

    def indices(self, names: Iterable[str]) -> Int[np.ndarray, "edge"]:
        known = {edge_name(*ends): index for index, ends in enumerate(self.ends)}
        for name in names:
            if name not in known:
                raise unknown("edge", name, known)
        return np.array([known[name] for name in names], dtype=int)

    def mask(self, edges: Int[np.ndarray, "edge"]) -> Mask:
        mask = np.zeros(self.every.shape, dtype=bool)
        mask.flat[np.flatnonzero(self.every)[edges]] = True
        return mask

    def connected(self, mask: Mask, from_embeddings: bool) -> Mask:
        """Drop the edges that lead to no logit, and if asked those that no input leads to."""
        mask, stages = mask.copy(), list(zip(self.received, self.sent, strict=True))[1:-1]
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
