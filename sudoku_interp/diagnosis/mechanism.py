"""Where the head at fault looks in each of two prompts, and what follows from that."""

import numpy as np
from torch import Tensor

from sudoku_interp.diagnosis.components import Components, acting_role
from sudoku_interp.diagnosis.mistakes import first_wrong_tokens
from sudoku_interp.diagnosis.records import HeadShift, Mechanism, Mistakes, PromptAttention, Symptom
from sudoku_interp.diagnosis.wrong_tokens import writing_role
from sudoku_interp.engine.measure import activations
from sudoku_interp.engine.runner import Run, as_numpy, in_batches
from sudoku_interp.engine.sites import Site, hook_name
from sudoku_interp.methods.cross_task_patching import naked_twins
from sudoku_interp.model.devices import send
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks import roles
from sudoku_interp.tasks.formats import HIDDEN_SINGLE, Format
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.twins import Twins
from sudoku_interp.tasks.vocabulary import to_words

#: The example is one of this many twins.
_CANDIDATES = 24


def typical_example(
    model: HookedSudokuTransformer, twins: Twins, lost: np.ndarray, mistakes: Mistakes | None
) -> int:
    """Return the twin to draw: one that makes the commonest mistake, and is otherwise ordinary.

    `lost` is the attention to its blocker that each twin loses. Those nearest the median are tried.
    """
    ordinary = np.argsort(np.abs(lost - np.median(lost)), kind="stable")[:_CANDIDATES]
    if not mistakes or not mistakes["wrong"]:
        return int(ordinary[0])
    first = first_wrong_tokens(model, twins.blocked[ordinary])[0]
    commonest = twins.blocked.format.position(next(iter(mistakes["by_role"])))
    return int(ordinary[np.argmax(2 * (first == commonest) + (first >= 0))])


def _pattern_of_first_head(chosen: Components, writer: str) -> Site | None:
    """Return the pattern of the earliest head, since a later one may only pass its fault on."""
    for site in sorted(chosen, key=lambda site: site.layer):
        if site.head is not None:
            return Site("pattern", site.layer, acting_role(site.kind, site.role, writer), site.head)
    return None


def _on_prompt(
    model: HookedSudokuTransformer,
    site: Site,
    pairs: Pairs,
    shown: np.ndarray,
    form: Format,
    name: str,
) -> PromptAttention:
    mean = as_numpy(activations(model, pairs, site).cpu()).mean(axis=0)
    end = N_CELLS + form.position("candidate") + 1
    return {
        "name": name,
        "words": to_words(shown[N_CELLS:end]),
        "attention": mean[N_CELLS:end].tolist(),
        "on_grid": float(mean[:N_CELLS].sum()),
        "on_reply": float(mean[end:].sum()),
    }


def favourite(prompt: PromptAttention) -> int | str:
    """Return the number of the prompt's word that gets most attention, or the part that does."""
    shares: dict[int | str, float] = dict(enumerate(prompt["attention"]))
    shares |= {"the grid": prompt["on_grid"], "the reply": prompt["on_reply"]}
    return max(shares, key=lambda place: shares[place])


def _symptom(
    model: HookedSudokuTransformer, chosen: Components, pairs: Pairs, shift: HeadShift
) -> Symptom | None:
    """Return the head that loses the blocker, if patching the others gives most of it back."""
    layer, head, loss = shift["layer"], shift["head"], shift["loss"]
    if not loss["clear"] or loss["change"]["value"] > 0:
        return None
    if any((site.layer, site.head) == (layer, head) for site in chosen):
        return None
    hook = hook_name("pattern", layer)

    def work(at: slice) -> list[Tensor]:
        run = Run(model, pairs[at], {site.hook for site in chosen})
        pattern = run.activations([hook], list(run.patches(chosen)[0].values()))[hook][:, head]
        wanted = run.where("readout")[:, :, None] & run.where("blocker")[:, None]
        return [(pattern.float() * send(wanted, model.device)).sum(dim=(1, 2))]

    patched = float(in_batches(model, len(pairs), work)[0].mean())
    if patched < (loss["within"] + loss["held_out"]) / 2:
        return None
    return {"layer": layer, "head": head, "patched": patched}


def between_tasks(
    model: HookedSudokuTransformer,
    chosen: Components,
    twins: Twins,
    example: Twins,
    shift: HeadShift | None,
) -> Mechanism:
    """Compare held-out Hidden Singles with their Naked Singles. `example` is the one to draw."""
    naked, site = naked_twins(model, twins), _pattern_of_first_head(chosen, "readout")
    pairs = Pairs(naked.blocked, twins.blocked, twins.line, naked.line)
    sides = {
        "Naked Single": (pairs.reversed(), naked_twins(model, example).blocked),
        "Hidden Single": (pairs, example.blocked),
    }
    marks = roles.cell_roles(example.blocked, example.line)[0]
    return {
        "head": site.unit if site else None,
        "role": site.role if site else "readout",
        "n": len(twins),
        "prompts": [
            _on_prompt(model, site, some, one.tokens[0], one.format, name)
            for name, (some, one) in sides.items()
            if site
        ],
        "grid": example.blocked.grids[0].tolist(),
        "marks": [roles.CELL_ROLES[mark] for mark in marks],
        "symptom": shift and _symptom(model, chosen, pairs, shift),
    }


def between_problems(model: HookedSudokuTransformer, chosen: Components, pairs: Pairs) -> Mechanism:
    """Compare problems within distribution with the held-out ones that go wrong."""
    site = _pattern_of_first_head(chosen, writing_role(pairs))
    sides = {"Trained problem": pairs, "Held-out problem": pairs.reversed()}
    tokens = pairs.reversed().tokens()[0]
    goal = tuple(
        to_words(tokens[N_CELLS:])[HIDDEN_SINGLE.position(f"goal_{k}")] for k in ("row", "column")
    )
    return {
        "head": site.unit if site else None,
        "role": site.role if site else writing_role(pairs),
        "n": len(pairs),
        "prompts": [
            _on_prompt(model, site, some, some.tokens()[0], HIDDEN_SINGLE, name)
            for name, some in sides.items()
            if site
        ],
        "grid": tokens[:N_CELLS].tolist(),
        "marks": ["goal_cell" if at == "r{}c{}".format(*goal) else "" for at in roles.PLACES],
        "symptom": None,
    }
