"""Direct logit attribution: which components write the answer."""

import torch
from jaxtyping import Float
from torch import Tensor

from sudoku_interp.engine.metrics import Metric
from sudoku_interp.engine.runner import Run
from sudoku_interp.errors import InputError
from sudoku_interp.methods.logit_lens import LensResult, Reading, rounding_error
from sudoku_interp.model.fast_paths import require_unchanged
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.tasks.batch import AnyProblems
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.roles import Line
from sudoku_interp.tasks.twins import Twins


def logit_attribution(
    model: HookedSudokuTransformer,
    problems: AnyProblems | Twins | Pairs,
    *,
    line: Line | None = None,
    role: str | None = None,
    metric: Metric | None = None,
) -> LensResult:
    """Return what each head and MLP adds directly to no minus yes at the read-out.

    The parts sum to the model's output. For twins they sum to the twin difference, and for
    minimal pairs to their token difference. `role` reads another token. `metric` must be linear
    in the logits, such as one logit minus another, since no other is a sum of parts.
    """
    check_model(model)
    require_unchanged(model, "direct attribution", hooks_allowed=True)
    reading = Reading(model, problems, line, role, metric)
    labels: list[str] = []
    needed = (
        "hook_embed",
        "pos_embed",
        "hook_z",
        "mlp_out",
        "hook_scale",
        "resid_pre",
        "resid_mid",
        "resid_post",
    )
    hooks = [name for name in model.hook_dict if name.endswith(needed)]

    def work(run: Run) -> Float[Tensor, "part batch"]:
        cache = model._as_cache({hook: run.at(hook, run.read[:, 0])[:, None] for hook in hooks})
        stack, labels[:] = cache.get_full_resid_decomposition(
            expand_neurons=False, apply_ln=True, pos_slice=0, return_labels=True
        )
        # The metric is linear, so a component's part in it is the metric of its own logits.
        words = model.tokens_to_residual_directions(torch.arange(model.cfg.d_vocab))
        logits = (stack @ words.T)[:, :, None]
        nothing = model.W_U.new_zeros(len(run.pairs), 1, model.cfg.d_model)
        logits[labels.index("bias")] += model.unembed(model.ln_final(nothing))
        total = logits.sum(dim=0)
        reading.require_the_output("direct attribution", total, run)
        parts = reading.score(logits, run)
        if metric is not None:
            _require_a_sum(parts, reading.score(total[None], run)[0], rounding_error(logits))
        return parts

    values = reading.values(work, hooks)
    names = [f"L{name.split('_')[0]} MLP" if "mlp" in name else name for name in labels]
    order = sorted(range(len(names)), key=lambda i: names[i][:2] if names[i][0] == "L" else "")
    ordered = [names[index] for index in order]
    puzzles = reading.subjects.puzzles
    return LensResult("direct attribution", reading.name, ordered, values[order], puzzles)


def _require_a_sum(
    parts: Float[Tensor, "part batch"], whole: Float[Tensor, "batch"], rounding: float
) -> None:
    parts = parts.float()
    if not ((parts.sum(dim=0) - whole.float()).abs() <= rounding * parts.abs().sum(dim=0)).all():
        raise InputError(
            "direct attribution needs a metric that is linear in the logits, such as one logit "
            "minus another. This one's parts do not sum to its whole; logit_lens takes any metric."
        )
