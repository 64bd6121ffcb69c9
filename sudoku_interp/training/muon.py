"""Muon: momentum, orthogonalised.

`torch.optim.Muon` always works in bfloat16, which is very slow on processors without it, and
rejects the three-axis attention weights. Here each is one [d_model, heads x d_head] matrix.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

# Jordan et al.'s quintic Newton-Schulz iteration, which brings every singular value near to 1.
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def orthogonalise(x: Float[Tensor, "n rows columns"]) -> Float[Tensor, "n rows columns"]:
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT
    if len(x) > 1 and x.is_cpu and x.dtype == torch.float32:
        # One matrix at a time stays in the processor's cache. In bfloat16, the calls cost more.
        return torch.cat([orthogonalise(one) for one in x.split(1)])
    a, b, c = _COEFFICIENTS
    x = x.contiguous() / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _input_first(name: str, weight: Tensor) -> Tensor:
    """A view with the weight's input axes first and its output axes last."""
    return weight.transpose(0, 1) if name.endswith(("W_Q", "W_K", "W_V")) else weight


def _as_matrix(name: str, weight: Tensor) -> Float[Tensor, "d_in d_out"]:
    view = _input_first(name, weight)
    return view.flatten(0, 1) if name.endswith("W_O") else view.flatten(1)


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        named: Iterable[tuple[str, Tensor]],
        lr: float,
        momentum: float,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`dtype` is that of the orthogonalisation."""
        super().__init__(list(named), {"lr": lr, "momentum": momentum})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for name, weight in zip(group["param_names"], group["params"], strict=True):
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                state["momentum"].lerp_(weight.grad, 1 - group["momentum"])
                nesterov = _as_matrix(name, weight.grad.lerp(state["momentum"], group["momentum"]))
                by_shape[nesterov.shape].append((_input_first(name, weight), nesterov))
            for (d_in, d_out), pairs in by_shape.items():
                updates = orthogonalise(torch.stack([update for _, update in pairs]).to(self.dtype))
                rate = group["lr"] * max(1, d_out / d_in) ** 0.5
                for (view, _), update in zip(pairs, updates, strict=True):
                    view.sub_(update.reshape(view.shape), alpha=rate)
