"""Is the copy of a held-out digit poor because Naked Singles can do without it?

Train a model a little longer on its own tasks, with every word but `can_contain` kept from seeing a
Naked Single's digit. The control is the same training with nothing hidden. Neither sees a Hidden
Single about a held-out digit.
"""

from copy import deepcopy

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

import sudoku_interp as si

Model = si.HookedSudokuTransformer
CELLS = 36
#: The rate is that of the models' own training.
RATE, NAKED, HIDDEN = 3e-4, 24, 12


def loss(model: Model, problems: si.Problems, forced: bool) -> Float[Tensor, ""]:
    """Return the loss on the reply's answers. If `forced`, only the copy can carry the digit."""
    roles = problems[0].roles
    digit = CELLS + roles.index("candidate")

    def hide(scores: Float[Tensor, "batch head query key"], hook: object) -> Tensor:
        scores = scores.clone()
        scores[:, :, digit + 2 :, digit] = -torch.inf
        return scores

    hooks = [(lambda name: name.endswith("hook_attn_scores"), hide)] if forced else []
    tokens = model.to_tokens(problems)
    logits = model.run_with_hooks(tokens, fwd_hooks=hooks)
    # A Naked Single's cells are drawn at random, so only its answers can be learned.
    is_naked = "task" not in roles
    scored = torch.tensor(
        [
            at
            for at, role in enumerate(roles, CELLS)
            if at > digit + 1 and (role.endswith("answer") or not is_naked)
        ]
    )
    return F.cross_entropy(logits[:, scored - 1].flatten(0, 1), tokens[:, scored].flatten())


def taught(model: Model, forced: bool, updates: int, seed: int) -> Model:
    assert model.provenance is not None
    condition = model.provenance.condition
    form = {"lines": condition.naked_lines, "layout": condition.naked_layout}
    naked = si.naked_singles(NAKED * updates, pool="train", seed=seed, **form)  # type: ignore[arg-type]
    hidden = si.hidden_singles(HIDDEN * updates, condition.split.trained, pool="train", seed=seed)
    model = deepcopy(model).requires_grad_()
    optimiser = torch.optim.Adam(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, RATE, updates, pct_start=0.15, cycle_momentum=False
    )
    for update in range(updates):
        optimiser.zero_grad()
        loss(model, naked[update::updates], forced).backward()
        loss(model, hidden[update::updates], forced=False).backward()
        optimiser.step()
        schedule.step()
    return model


def measure(model: Model, updates: int = 100, n: int = 400, sample_seed: int = 0) -> pd.DataFrame:
    assert model.provenance is not None
    split = model.provenance.condition.split
    models = {
        "none": model,
        "control": taught(model, False, updates, sample_seed),
        "through the copy": taught(model, True, updates, sample_seed),
    }
    rows = []
    for side, scope in (("trained", split.trained), ("held out", split.held_out)):
        problems = si.hidden_singles(n, scope, strict=True, seed=sample_seed)
        for training, each in models.items():
            replies = zip(each.solve(problems), problems.answers, strict=True)
            right = sum(reply.answer == answer for reply, answer in replies)
            rows.append({"training": training, "digits": side, "final_answer": right / n, "n": n})
    return pd.DataFrame(rows)
