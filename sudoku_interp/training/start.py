"""Beginning a run from another model's weights."""

import os

import torch

from sudoku_interp.errors import InputError
from sudoku_interp.model.fast_paths import require_unchanged
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.record import condition_of
from sudoku_interp.storage.files import PathLike
from sudoku_interp.storage.shipped import locate_start
from sudoku_interp.tasks.vocabulary import D_VOCAB, word_id

_SIZES = ("d_model", "n_heads", "d_head", "d_mlp", "n_layers", "norm", "final_norm")
#: The weights that have an entry for each word, and the axis on which they do.
_WORD_AXES = {"embed.W_E": 0, "unembed.W_U": 1, "unembed.b_U": 0}


def starting_model(
    start: HookedSudokuTransformer | PathLike, recipe: str
) -> HookedSudokuTransformer:
    """Return the model that a run of the recipe with this name begins from."""
    if isinstance(start, str | os.PathLike):
        path = locate_start(start, recipe, start)
        start = HookedSudokuTransformer.from_pretrained(path, device="cpu", fold_ln=False)
    # The run can call nothing held out without knowing what this model has seen.
    condition_of(start)
    require_unchanged(start, "training from a model's weights")
    return start


@torch.no_grad()
def copy_weights(start: HookedSudokuTransformer, model: HookedSudokuTransformer) -> None:
    """What `start` lacks, such as a new word's embedding, keeps its random values."""
    ours, theirs, given = model.cfg, start.cfg, start.state_dict()
    for name in _SIZES:
        if getattr(theirs, name) != getattr(ours, name):
            raise InputError(
                f"the starting model's {name} is {getattr(theirs, name)}, and the recipe's is "
                f"{getattr(ours, name)}. Pass a recipe of the model's own size."
            )
    shared = [word for word in ours.new_words if word in theirs.new_words]
    to, source = (
        [*range(D_VOCAB), *(word_id(w, cfg.new_words) for w in shared)] for cfg in (ours, theirs)
    )
    for name, weight in model.state_dict().items():
        if (axis := _WORD_AXES.get(name)) is not None:
            weight.movedim(axis, 0)[to] = given[name].movedim(axis, 0)[source].to(weight)
        elif name in given and (
            theirs.positions == ours.positions or not name.startswith("positions.")
        ):
            weight.copy_(given[name])
