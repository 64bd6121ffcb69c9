"""Sites: the places at which an activation can be read or changed."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from sudoku_interp.errors import InputError, check_choice, check_int, check_type, listed
from sudoku_interp.model.devices import send
from sudoku_interp.model.network import Network
from sudoku_interp.sudoku.geometry import N_CELLS

STREAM_KINDS = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
HEAD_KINDS = ("z", "q", "k", "v", "pattern", "attn_scores")
#: These have a value for each key, and their role is that of the query.
KEY_KINDS = ("pattern", "attn_scores")
NEURON_KINDS = ("pre", "post")
#: Only the cells have these. They are the two halves of what a cell's place adds to "embed".
CELL_KINDS = ("row_embed", "column_embed")
EMBEDDING_KINDS = ("embed", "pos_embed", *CELL_KINDS)
KINDS = (*STREAM_KINDS, *HEAD_KINDS, *NEURON_KINDS, *EMBEDDING_KINDS)
DEFAULT_KINDS = ("resid_pre", "z", "mlp_out", "q", "k", "v", "pattern")


@dataclass(frozen=True)
class Site:
    """One activation at the tokens of one role. Layers, heads and neurons count from 0.

    "z" is a head's output, and "post" holds the MLP's neurons after their ReLU. The embeddings are
    in layer 0, and only cells have a "row_embed" and a "column_embed". `role` is a name or a
    `Role`. `head=None` takes all heads. `neuron`, `direction` or `subspace` narrows the site to
    that part of the activation, and leaves the rest as it is. A subspace is a matrix whose rows or
    columns span it; a square one is read by rows. `Features.site` makes the site of a `feature`.
    """

    kind: str
    layer: int
    role: str = "all"
    head: int | None = None
    neuron: int | None = None
    direction: Any = field(default=None, repr=False)
    subspace: Any = field(default=None, repr=False)
    feature: int | None = field(default=None, repr=False)
    autoencoder: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_choice("kind of site", self.kind, KINDS)
        check_type("a site's role", self.role, str, 'It is a name such as "readout", or a Role.')
        if self.kind in CELL_KINDS and self.role == "all":
            object.__setattr__(self, "role", "cells")
        last = 0 if self.kind in EMBEDDING_KINDS else None
        object.__setattr__(self, "layer", check_int("layer", self.layer, 0, last))
        for name, kinds in (("head", HEAD_KINDS), ("neuron", NEURON_KINDS)):
            if getattr(self, name) is not None:
                if self.kind not in kinds:
                    raise InputError(f"{self.kind} has no {name}s; only {', '.join(kinds)} do.")
                object.__setattr__(self, name, check_int(name, getattr(self, name), 0))
        parts = self.neuron, self.direction, self.subspace, self.feature
        if sum(part is not None for part in parts) > 1:
            raise InputError(
                "a site takes only one of neuron, direction and subspace, or a feature."
            )
        for name, ndim in (("direction", 1), ("subspace", 2)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, _frozen(name, getattr(self, name), ndim))
        if self.spans and self.kind in KEY_KINDS:
            raise InputError(f"{self.kind} has a value for each key, so it has no directions.")

    @cached_property
    def hook(self) -> str:
        return hook_name(self.kind, self.layer)

    @cached_property
    def spans(self) -> bool:
        """Whether the site is a direction, a subspace or a feature."""
        return any(part is not None for part in (self.direction, self.subspace, self.feature))

    @property
    def is_one_number(self) -> bool:
        return any(part is not None for part in (self.neuron, self.direction, self.feature))

    @property
    def unit(self) -> str:
        """Such as "L1H3", "L2N17", "L1F40" or "L0 MLP"."""
        if self.feature is not None:
            return f"L{self.layer}{'' if self.head is None else f'H{self.head}'}F{self.feature}"
        if self.head is not None or self.neuron is not None:
            return f"L{self.layer}" + (f"N{self.neuron}" if self.head is None else f"H{self.head}")
        return f"L{self.layer} MLP" if self.kind == "mlp_out" else f"L{self.layer}"

    def __str__(self) -> str:
        is_output = self.kind == "mlp_out" or (self.kind == "z" and self.head is not None)
        part = " direction" if self.direction else " subspace" if self.subspace else ""
        return f"{self.unit}{'' if is_output else ' ' + self.kind}{part} at {self.role}"

    def fields(self) -> dict[str, Any]:
        """Return the arguments that make this site again, as a result stores them.

        A feature's autoencoder is left out, since it has a file of its own.
        """
        given = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "autoencoder"}
        return {name: value for name, value in given.items() if value is not None or name == "head"}

    def shape(self, model: Network, length: int) -> tuple[int, ...]:
        """Return the shape of the whole activation at one token of a sequence of this length."""
        cfg = model.cfg
        if self.kind in HEAD_KINDS:
            return cfg.n_heads, length if self.kind in KEY_KINDS else cfg.d_head
        if self.kind in CELL_KINDS:
            table = model.embed.W_row if self.kind == "row_embed" else model.embed.W_column
            return (table.shape[-1],)
        return (cfg.d_mlp if self.kind in NEURON_KINDS else cfg.d_model,)

    def check(self, model: Network) -> None:
        check_int("layer", self.layer, 0, model.cfg.n_layers - 1)
        check_int("head", self.head or 0, 0, model.cfg.n_heads - 1)
        check_int("neuron", self.neuron or 0, 0, model.cfg.d_mlp - 1)
        if self.feature is not None:
            width = getattr(self.autoencoder, "width", None)
            if width != self.shape(model, 0)[-1]:
                raise InputError(
                    f"{self} needs an autoencoder that was trained on a model of this size. "
                    "train_features(...).site(feature) makes such a site."
                )
        elif self.spans:
            self._basis(torch.empty(self.shape(model, 0), device="cpu"))

    def check_tokens(self, where: Bool[np.ndarray, "batch pos"]) -> None:
        if self.kind in CELL_KINDS and where[:, N_CELLS:].any():
            raise InputError(f"only cells have a {self.kind}, but {self.role!r} includes words.")

    @cached_property
    def _bases(self) -> dict[int, Float[np.ndarray, "k width"]]:
        return {}

    def _basis(self, like: Tensor) -> Float[Tensor, "k width"]:
        """Return orthonormal rows that span the site. Rows that are so already stay as they are."""
        if (width := like.shape[-1]) not in self._bases:
            given = np.atleast_2d(self.direction or self.subspace)
            rows = given.T if self.subspace and given.shape[1] != width else given
            if rows.shape[1] != width:
                raise InputError(
                    f"{self} needs vectors of {width} numbers; got shape {list(given.shape)}."
                )
            if np.linalg.matrix_rank(rows, rtol=1e-6) < len(rows):
                raise InputError(f"the vectors of {self} must be independent, and not zero.")
            q, r = np.linalg.qr(rows.T)
            self._bases[width] = (q * np.sign(r.diagonal())).T
        return send(torch.as_tensor(self._bases[width], device="cpu").to(like.dtype), like.device)

    def narrow(self, whole: Tensor) -> Tensor:
        """Return the site's own part of activations, which have their head and width axes last."""
        part = whole if self.head is None else whole[..., self.head, :]
        if self.feature is not None:
            return self.autoencoder.encode(part)[..., self.feature]
        if self.spans:
            part = part @ self._basis(whole).T
        return part[..., self.neuron or 0] if self.is_one_number else part

    def widen(self, part: Tensor, like: Tensor) -> Tensor:
        """Undo `narrow`. The result broadcasts against `like`, and `blend` picks from it."""
        part = part[..., None] if self.is_one_number else part
        if self.feature is not None:
            part = part * self.autoencoder.direction(self.feature, like)
        elif self.spans:
            part = part @ self._basis(like)
        return part if self.head is None else part[..., None, :]

    def carried(self, whole: Tensor) -> Tensor:
        """Return activations as an edit's values. Of a feature, that is only what it writes."""
        return (
            whole
            if self.feature is None
            else self.widen(self.narrow(whole), whole).expand_as(whole)
        )

    def blend(self, old: Tensor, new: Tensor) -> Tensor:
        """Return `new` in the site's neuron, direction or subspace, and `old` outside it."""
        if self.feature is not None:
            return old + new - self.carried(old)
        if self.spans:
            basis = self._basis(old)
            return old + (new - old) @ basis.T @ basis
        if self.neuron is not None:
            return torch.where(
                torch.arange(old.shape[-1], device=old.device) == self.neuron, new, old
            )
        return new


def _frozen(name: str, given: Any, ndim: int) -> tuple[Any, ...]:
    values = np.array(given.tolist() if hasattr(given, "tolist") else given)
    if (
        values.ndim != ndim
        or values.dtype.kind not in "iuf"
        or not np.isfinite(values).all()
        or not values.size
    ):
        raise InputError(f"a {name} must be a {('vector', 'matrix')[ndim - 1]} of finite numbers.")
    return tuple(map(tuple, values.tolist())) if ndim == 2 else tuple(values.tolist())


def vector_width(model: Network, site: Site, subject: str) -> int:
    """Return the width of a site that is one whole vector at each token, and refuse any other."""
    shape = site.narrow(torch.zeros(site.shape(model, 1), device="cpu")).shape
    if len(shape) != 1 or site.spans or site.kind in KEY_KINDS:
        raise InputError(f"{subject} in a whole stream, MLP or single head, not in {site}.")
    return shape[0]


def hook_name(kind: str, layer: int) -> str:
    if kind in EMBEDDING_KINDS:
        return f"hook_{kind}"
    owner = "attn." if kind in HEAD_KINDS else "mlp." if kind in NEURON_KINDS else ""
    return f"blocks.{layer}.{owner}hook_{kind}"


def hook_kind(hook: str) -> str:
    """Return the kind that `hook_name` was given."""
    return hook.rpartition("hook_")[2]


def make_sites(
    model: Network, roles: Iterable[str], kinds: Iterable[str] = DEFAULT_KINDS
) -> list[Site]:
    """Return a site for every layer and every head or neuron of these kinds, at each role."""
    roles = listed(roles)
    cfg = model.cfg
    return [
        Site(kind, layer, role, head, neuron)
        for kind in listed(kinds)
        for layer in range(1 if kind in EMBEDDING_KINDS else cfg.n_layers)
        for head in (range(cfg.n_heads) if kind in HEAD_KINDS else [None])
        for neuron in (range(cfg.d_mlp) if kind in NEURON_KINDS else [None])
        for role in roles
    ]
