"""SOAP (Vyas et al. 2024): Adam, in the eigenbasis of each matrix's gradient covariances."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sudoku_interp.training.muon import _as_matrix, _input_first

_REFRESH = 10


class Soap(torch.optim.Optimizer):
    def __init__(self, named: Iterable[tuple[str, Tensor]], lr: float, momentum: float, memory: float) -> None:
        super().__init__(list(named), {"lr": lr, "momentum": momentum, "memory": memory})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            b1, b2 = group["momentum"], group["memory"]
            for name, weight in zip(group["param_names"], group["params"], strict=True):
                g, s = _as_matrix(name, weight.grad), self.state[weight]
                if not s:
                    s.update(step=0, m=torch.zeros_like(g), v=torch.zeros_like(g), L=g @ g.T, R=g.T @ g)
                    s["QL"], s["QR"] = (torch.linalg.eigh(s[k] + 1e-12 * torch.eye(len(s[k])))[1].flip(1) for k in "LR")
                    continue
                s["step"] += 1
                t, QL, QR = s["step"], s["QL"], s["QR"]
                s["m"].lerp_(g, 1 - b1)
                s["v"].lerp_((QL.T @ g @ QR).square(), 1 - b2)
                u = QL @ ((QL.T @ s["m"] @ QR) / (s["v"].sqrt() + 1e-10)) @ QR.T
                view = _input_first(name, weight)
                view.sub_(u.reshape(view.shape), alpha=group["lr"] * (1 - b2**t) ** 0.5 / (1 - b1**t))
                s["L"].addmm_(g, g.T, beta=b2, alpha=1 - b2)
                s["R"].addmm_(g.T, g, beta=b2, alpha=1 - b2)
                if t % _REFRESH == 0 or t < _REFRESH:
                    for axis, k in enumerate("LR"):
                        power = s[k] @ s["Q" + k]
                        order = (s["Q" + k] * power).sum(0).argsort(descending=True)
                        s["v"] = s["v"].index_select(axis, order)
                        s["Q" + k] = torch.linalg.qr(power[:, order])[0]
