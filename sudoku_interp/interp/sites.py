"""Sites: the places at which an activation can be replaced."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sudoku_interp.errors import InputError, check_choice, check_int
from sudoku_interp.model.network import Network

STREAM_KINDS = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
HEAD_KINDS = ("z", "q", "k", "v", "pattern")
DEFAULT_KINDS = ("resid_pre", "z", "mlp_out", "q", "k", "v", "pattern")


@dataclass(frozen=True)
class Site:
    """One activation at the tokens of one role. Layers and heads count from 0.

    "z" is a head's output. For "pattern", the role is that of the query. `head=None` takes all
    heads.
    """

    kind: str
    layer: int
    role: str = "all"
    head: int | None = None

    def __post_init__(self) -> None:
        check_choice("kind of site", self.kind, (*STREAM_KINDS, *HEAD_KINDS))
        object.__setattr__(self, "layer", check_int("layer", self.layer, 0))
        if self.head is not None:
            if self.kind not in HEAD_KINDS:
                raise InputError(f"{self.kind} has no heads; only {', '.join(HEAD_KINDS)} do.")
            object.__setattr__(self, "head", check_int("head", self.head, 0))

    @property
    def hook(self) -> str:
        return hook_name(self.kind, self.layer)

    @property
    def unit(self) -> str:
        """Such as "L1H3" or "L0 MLP"."""
        if self.head is not None:
            return f"L{self.layer}H{self.head}"
        return f"L{self.layer} MLP" if self.kind == "mlp_out" else f"L{self.layer}"

    def __str__(self) -> str:
        is_output = self.kind == "mlp_out" or (self.kind == "z" and self.head is not None)
        return f"{self.unit}{'' if is_output else ' ' + self.kind} at {self.role}"

    def check(self, model: Network) -> None:
        check_int("layer", self.layer, 0, model.cfg.n_layers - 1)
        check_int("head", self.head or 0, 0, model.cfg.n_heads - 1)


def hook_name(kind: str, layer: int) -> str:
    return f"blocks.{layer}.{'attn.' if kind in HEAD_KINDS else ''}hook_{kind}"


def make_sites(
    model: Network, roles: Iterable[str], kinds: Iterable[str] = DEFAULT_KINDS
) -> list[Site]:
    """Every layer and head of these kinds, at each of these roles."""
    roles = [roles] if isinstance(roles, str) else list(roles)
    return [
        Site(kind, layer, role, head)
        for kind in ([kinds] if isinstance(kinds, str) else kinds)
        for layer in range(model.cfg.n_layers)
        for head in (range(model.cfg.n_heads) if kind in HEAD_KINDS else [None])
        for role in roles
    ]


#: What a sweep takes: each item is a site, or several that are patched together.
Sweep = Sequence[Site | Sequence[Site]]


def as_groups(model: Network, sweep: Site | Sweep) -> list[tuple[Site, ...]]:
    items = [sweep] if isinstance(sweep, Site) else sweep
    groups = [(item,) if isinstance(item, Site) else tuple(item) for item in items]
    if not groups or not all(groups):
        raise InputError("a sweep needs at least one site, and so does each group in it.")
    for site in {site for group in groups for site in group}:
        if not isinstance(site, Site):
            raise InputError(f"expected a Site, not {site!r}.")
        site.check(model)
    return groups
