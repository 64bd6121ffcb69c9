"""Where the answer appears in the stream, and which components write it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.interp import statistics
from sudoku_interp.interp.engine import activations, logit_difference
from sudoku_interp.interp.result import Result
from sudoku_interp.interp.roles import Line
from sudoku_interp.interp.sites import hook_name
from sudoku_interp.interp.subjects import Subjects
from sudoku_interp.interp.twins import Twins
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import AnyProblems, HookedSudokuTransformer
from sudoku_interp.model.memory import chunks
from sudoku_interp.tasks.vocabulary import NO, YES

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class LensResult(Result):
    method: str
    metric: str
    labels: list[str]
    values: Float[np.ndarray, "label n"]
    puzzles: statistics.Puzzles

    def to_frame(self) -> pd.DataFrame:
        """A row for each point or component: its mean in logits, with a 95% interval."""
        mean, low, high = statistics.mean_interval(self.values, self.puzzles)
        return pd.DataFrame({"label": self.labels, "value": mean, "low": low, "high": high})

    def plot(self) -> Figure:
        from sudoku_interp.views.instruments import plot_lens

        return plot_lens(self)


def stream_points(model: HookedSudokuTransformer) -> dict[str, str]:
    """The hook on the stream after the embeddings, and after each attention and MLP."""
    points = {"embedding": hook_name("resid_pre", 0)}
    for layer in range(model.cfg.n_layers):
        points[f"L{layer} attention"] = hook_name("resid_mid", layer)
        points[f"L{layer} MLP"] = hook_name("resid_post", layer)
    return points


def streams(
    model: HookedSudokuTransformer, subjects: Subjects, role: str | None = None
) -> Float[Tensor, "point n d_model"]:
    """The stream at one token of each problem, at each of `stream_points`."""
    hooks, at, found = list(stream_points(model).values()), subjects.positions(role), []
    tokens = subjects.problems.tokens[:, : max(at.max(), subjects.positions().max()) + 1]
    for some in chunks(model, len(tokens)):
        _, cache = activations(model, tokens[some], hooks)
        index = send(at[some], model.device)[:, None, None]
        found.append(torch.stack([cache[hook].take_along_dim(index, 1)[:, 0] for hook in hooks]))
    return torch.cat(found, dim=1)


@torch.no_grad()
def logit_lens(
    model: HookedSudokuTransformer, problems: AnyProblems | Twins, *, line: Line | None = None
) -> LensResult:
    """No minus yes at the read-out, had the model stopped after each attention and MLP.

    For twins it is the twin difference. The last point is the model's own output.
    """
    subjects = Subjects.of(problems, line)
    found = streams(model, subjects)
    values = logit_difference(model.unembed(model.ln_final(found, fused=True))).float().cpu()
    labels, paired = list(stream_points(model)), subjects.paired(values.numpy())
    return LensResult("logit lens", subjects.metric, labels, paired, subjects.puzzles)


@torch.no_grad()
def logit_attribution(
    model: HookedSudokuTransformer, problems: AnyProblems | Twins, *, line: Line | None = None
) -> LensResult:
    """What each head and MLP adds directly to no minus yes at the read-out. The parts sum to it."""
    model.require_eval("a probe")
    subjects = Subjects.of(problems, line)
    read = subjects.positions()
    found: dict[int, np.ndarray] = {}
    direction = torch.sub(*(model.tokens_to_residual_directions(word) for word in (NO, YES)))
    nothing = model.W_U.new_zeros(1, 1, model.cfg.d_model)
    constant = logit_difference(model.unembed(model.ln_final(nothing, fused=True)))[0]
    for position in np.unique(read).tolist():
        rows = np.flatnonzero(read == position)
        for some in chunks(model, len(rows)):
            tokens = send(subjects.problems.tokens[rows[some], : position + 1], model.device)
            stack, labels = model.run_with_cache(tokens)[1].get_full_resid_decomposition(
                expand_neurons=False, apply_ln=True, pos_slice=position, return_labels=True
            )
            parts = stack @ direction
            parts[labels.index("bias")] += constant
            found |= dict(zip(rows[some].tolist(), parts.T.float().cpu().numpy(), strict=True))
    values = subjects.paired(np.stack([found[row] for row in range(len(read))], axis=1))
    names = [f"L{name.split('_')[0]} MLP" if "mlp" in name else name for name in labels]
    order = sorted(range(len(names)), key=lambda i: names[i][:2] if names[i][0] == "L" else "")
    labels = [names[index] for index in order]
    return LensResult(
        "direct attribution", subjects.metric, labels, values[order], subjects.puzzles
    )
