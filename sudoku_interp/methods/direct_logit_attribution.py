"""Direct logit attribution: which components write the answer."""

import torch
from torch import Tensor

from sudoku_interp.engine.metrics import default_metric, metric_name
from sudoku_interp.engine.runner import Run, as_numpy, in_runs
from sudoku_interp.methods.logit_lens import LensResult, require_the_output
from sudoku_interp.model.fast_paths import require_unchanged
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.tasks.batch import AnyProblems
from sudoku_interp.tasks.problems_or_twins import Subjects
from sudoku_interp.tasks.roles import Line
from sudoku_interp.tasks.twins import Twins


def logit_attribution(
    model: HookedSudokuTransformer, problems: AnyProblems | Twins, *, line: Line | None = None
) -> LensResult:
    """Return what each head and MLP adds directly to no minus yes at the read-out.

    The parts sum to the model's output. For twins they sum to the twin difference, and for
    minimal pairs to their token difference.
    """
    check_model(model)
    require_unchanged(model, "direct attribution", hooks_allowed=True)
    subjects = Subjects.of(problems, line)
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

    def work(run: Run, at: slice) -> list[Tensor]:
        cache = model._as_cache({hook: run.at(hook, run.pairs.readout)[:, None] for hook in hooks})
        stack, labels[:] = cache.get_full_resid_decomposition(
            expand_neurons=False, apply_ln=True, pos_slice=0, return_labels=True
        )
        # The metric is linear, so a component's part in it is the metric of its own logits.
        words = model.tokens_to_residual_directions(torch.arange(model.cfg.d_vocab))
        parts = default_metric((stack @ words.T)[:, :, None], run.pairs)[..., 0]
        nothing = model.W_U.new_zeros(len(run.pairs), 1, model.cfg.d_model)
        constant = default_metric(model.unembed(model.ln_final(nothing)), run.pairs)
        parts[labels.index("bias")] += constant[:, 0]
        require_the_output("direct attribution", parts.sum(dim=0), run)
        return [parts.T]

    values = subjects.paired(as_numpy(in_runs(model, subjects.pairs, work, hooks)[0]).T)
    names = [f"L{name.split('_')[0]} MLP" if "mlp" in name else name for name in labels]
    order = sorted(range(len(names)), key=lambda i: names[i][:2] if names[i][0] == "L" else "")
    ordered = [names[index] for index in order]
    metric = metric_name(None, subjects.pairs, subjects.are_twins)
    return LensResult("direct attribution", metric, ordered, values[order], subjects.puzzles)
