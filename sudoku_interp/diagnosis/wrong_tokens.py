"""The components behind a mistake that twins do not measure, such as a wrong row number.

Each held-out problem that goes wrong is paired with the nearest problem within distribution. The
components are those that, patched from the first into the second, bring the wrong token with them.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from sudoku_interp.diagnosis.components import (
    Components,
    as_components,
    random_sets,
    search_components,
    share_of_gap,
)
from sudoku_interp.diagnosis.mistakes import first_wrong_tokens
from sudoku_interp.diagnosis.records import WrongToken
from sudoku_interp.engine.metrics import next_tokens
from sudoku_interp.engine.sites import Site, make_sites
from sudoku_interp.engine.statistics import as_estimate, mean_interval
from sudoku_interp.methods.activation_patching import patch
from sudoku_interp.methods.patch_result import PatchResult
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.record import condition_of
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.minimal_pairs import make_minimal_pairs
from sudoku_interp.tasks.pairs import Pairs
from sudoku_interp.tasks.roles import EARLIER
from sudoku_interp.tasks.twins import NoTwinsError
from sudoku_interp.tasks.vocabulary import to_words


def mistaken_pairs(
    model: HookedSudokuTransformer, problems: Problems, role: str, n: int, rng: np.random.Generator
) -> Pairs:
    """Return up to `n` pairs whose donors first go wrong at `role`, with what the model wrote."""
    if len(problems) < 2:
        raise NoTwinsError("these grids hold fewer than two held-out problems.")
    first, written = first_wrong_tokens(model, problems)
    wrong = np.flatnonzero(first == problems.format.position(role))
    if len(wrong) >= 2:
        trained = condition_of(model).split.trained
        pairs = make_minimal_pairs(problems[wrong], role, trained, written=written[wrong], seed=rng)
        if len(pairs) >= 2:
            return pairs[:n]
    raise NoTwinsError(f"fewer than two replies first go wrong at {role}.")


def _changed_roles(pairs: Pairs) -> Counter[str]:
    """Count the pairs that differ in the grid, in each word of the prompt, and in the lines."""
    differs = pairs.tokens() != pairs.reversed().tokens()
    roles = ["cells", *(role for role in pairs.shared_roles if "." not in role)]
    return +Counter({r: int((differs & pairs.tokens_with(r)).any(axis=1).sum()) for r in roles})


def writing_role(pairs: Pairs) -> str:
    """Return the role of the token after which the wrong one is written."""
    return pairs.shared_roles[pairs.readout[0] - N_CELLS]


def sweep_wrong_token(model: HookedSudokuTransformer, pairs: Pairs) -> PatchResult:
    """Patch what writes the token, and what other tokens offer it where the two problems differ."""
    writer = writing_role(pairs)
    changed = [role for role in _changed_roles(pairs) if role != writer]
    words = [role for role in changed if role not in ("cells", EARLIER)]
    sites = [
        *make_sites(model, changed, ("k", "v")),
        *make_sites(model, words, ("z", "mlp_out")),
        *make_sites(model, writer, ("z", "mlp_out", "q", "k", "v", "pattern")),
    ]
    return patch(model, pairs, sites)


def _effects(
    model: HookedSudokuTransformer, pairs: Pairs, groups: Sequence[Components]
) -> np.ndarray:
    return np.asarray(patch(model, pairs, groups).effect[0])


def choose_carriers(model: HookedSudokuTransformer, sweep: PatchResult, pairs: Pairs) -> Components:
    gap = sweep.gap[0].mean()
    sites = [group[0] for group in sweep.groups]
    alone = dict(zip(sites, sweep.effect[0].mean(axis=1) / gap, strict=True))
    return search_components(alone, lambda sets: _effects(model, pairs, sets).mean(axis=1) / gap)


def _writes_the_donors_token(logits: Tensor, pairs: Pairs) -> Tensor:
    return (logits.argmax(dim=-1) == next_tokens(pairs.reversed(), logits)).float()


def confirm_carriers(
    model: HookedSudokuTransformer,
    chosen: Components,
    pool: list[Site],
    pairs: Pairs,
    role: str,
    rng: np.random.Generator,
) -> WrongToken:
    """Return how much of the mistake the components bring with them on fresh pairs."""
    result = patch(model, pairs, [chosen, *((site,) for site in chosen)])
    gap, effects, puzzles = result.gap[0], result.effect[0], pairs.puzzles
    shares = [share_of_gap(each, gap, puzzles) for each in effects]
    random = _effects(model, pairs, random_sets(chosen, pool, rng)).mean(axis=1)
    writes = patch(model, pairs, [chosen], metric=_writes_the_donors_token)
    changed = _changed_roles(pairs).most_common()
    written = pairs.reversed().tokens()[:, pairs.readout[0] + 1]
    return {
        "role": role,
        "n": len(pairs),
        "written": dict(Counter(to_words(written, model.cfg.new_words)).most_common()),
        "changed": [name for name, count in changed if name != EARLIER and 2 * count >= len(pairs)],
        "gap": as_estimate(mean_interval(gap, puzzles)),
        "components": as_components(chosen, shares[1:]),
        "recovery": shares[0],
        "random_sets": {
            "beaten": float((effects[0].mean() > random).mean()),
            "recoveries": (random / gap.mean()).tolist() if shares[0] else [],
        },
        "reproduced": float((writes.recipient[0] + writes.effect[0, 0]).mean()),
    }
