"""By which route does the digit reach the read-out, and what does a held-out digit lack there?

Every figure is a twin difference in logits, measured on the same test puzzles for each digit.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float

import sudoku_interp as si

Model = si.HookedSudokuTransformer
Values = Float[np.ndarray, "twin"]
#: What later layers can read at `can_contain`, the word after the digit.
COPY = [si.Site("resid_pre", layer, "question") for layer in (1, 2)]
#: The words after the digit, in the prompt and in the line under study.
AFTER = ("question", "row_word", "row", "column_word", "readout")
GOAL = ["goal_row", "goal_column"]
#: The eight words of a Hidden Single's prompt that a Naked Single lacks.
EXTRA = ["task", "goal_word", "goal_row_word", "goal_column_word", "house_word", "house", *GOAL]


def after_the_digit(kind: str, layer: int, head: int | None = None) -> list[si.Site]:
    return [si.Site(kind, layer, role, head) for role in AFTER]


def both(twins: si.Twins) -> si.Problems:
    return si.Problems.of([twins.blocked, twins.free])


def difference(values: Float[np.ndarray, "problem"]) -> Values:
    blocked, free = np.split(values, 2)
    return blocked - free


def misasked(twins: si.Twins, trained: tuple[int, ...]) -> si.Problems:
    """Return both twins, asked about a trained digit that neither has where the two differ."""
    others = twins.free.grids[twins.free.grids != twins.blocked.grids]
    digits = [
        next(digit for digit in np.roll(trained, index) if digit not in used)
        for index, used in enumerate(zip(twins.blocked.digits, others, strict=True))
    ]
    return replace(both(twins), digits=np.tile(digits, 2).astype(twins.blocked.digits.dtype))


def routes(model: Model, twins: si.Twins, trained: tuple[int, ...]) -> dict[str, Values]:
    """Return the twin difference when the copy alone has the right digit, and when all else has."""
    pairs = si.Pairs(both(twins), misasked(twins, trained), np.tile(twins.line, 2))
    copy, rest = (si.patch(model, each, [COPY]) for each in (pairs, pairs.reversed()))
    return {
        "as it is": difference(copy.donor[0]),
        "the copy alone": difference(copy.recipient[0] + copy.effect[0, 0]),
        "all but the copy": difference(rest.recipient[0] + rest.effect[0, 0]),
    }


def hidden_from(model: Model, twins: si.Twins, words: list[str], heads: list[si.Site]) -> Values:
    result = si.knock_out(model, twins, words, [heads])
    return result.recipient[0] + result.effect[0, 0]


def cues(model: Model, twins: si.Twins) -> dict[str, Values]:
    """Return the twin difference without each of two cues that mark the digit's token."""
    problems, lines = both(twins), np.tile(twins.line, 2)
    elsewhere = si.activations(model, problems, si.Site("pos_embed", 0, "goal_row"))
    moved = si.Replace(si.Site("pos_embed", 0, "candidate"), elsewhere)
    own_heads = [si.Site("pattern", layer, "candidate") for layer in (0, 1)]
    return {
        "digit moved": difference(np.asarray(si.run(model, problems, [moved], line=lines))),
        "word before it hidden": hidden_from(model, twins, ["digit_word"], own_heads),
    }


def from_naked(
    model: Model, twins: si.Twins, naked: si.Twins, patches: dict[str, list[si.Site]]
) -> dict[str, Values]:
    """Return the twin difference under each patch from the Naked Singles, less any leakage."""
    result = si.patch_twins(model, naked, twins, list(patches.values()))
    assert result.leakage is not None
    patched = result.recipient[0] + result.effect[0] - result.leakage[0]
    return dict(zip(patches, patched, strict=True))


def repairs(model: Model, twins: si.Twins, naked: si.Twins, head: int) -> dict[str, Values]:
    """Return the twin difference under each repair and its control."""
    first = after_the_digit("pattern", 0)
    later = after_the_digit("pattern", 1) + after_the_digit("pattern", 2)
    patches = {
        "first layer attends as in the Naked Single": first,
        "copy from the Naked Single": COPY,
        "best head from the Naked Single": after_the_digit("z", 0, head),
    }
    return from_naked(model, twins, naked, patches) | {
        "extra words hidden from the first layer": hidden_from(model, twins, EXTRA, first),
        "extra words hidden from later layers": hidden_from(model, twins, EXTRA, later),
        "goal's numbers hidden from the first layer": hidden_from(model, twins, GOAL, first),
    }


def best_head(model: Model, twins: si.Twins, naked: si.Twins) -> int:
    """Return the first-layer head whose output in the Naked Single helps these twins most."""
    heads = [after_the_digit("z", 0, head) for head in range(model.cfg.n_heads)]
    result = si.patch(model, si.Pairs(both(naked), both(twins), np.tile(twins.line, 2)), heads)
    return int(np.argmax([difference(effect).mean() for effect in result.effect[0]]))


def looks(model: Model, twins: si.Twins, head: int) -> Iterator[dict[str, object]]:
    """Yield a first-layer head's attention on the digit, and on the word that gets most."""
    roles = twins.blocked[0].roles
    prompt = roles[: roles.index("question")]
    for role in ("question", "readout"):
        frame = si.attention_patterns(model, twins, role, to=prompt).to_frame()
        own = frame[(frame["layer"] == 0) & (frame["head"] == head)].set_index("to")["attention"]
        yield {"measure": f"attention from {role} on the digit", "value": own["candidate"]}
        yield {"measure": f"most attention from {role}", "value": own.max(), "on": own.idxmax()}


def summarised(found: dict[str, Values]) -> Iterator[dict[str, object]]:
    for name, values in found.items():
        mean = values.mean()
        margin = 1.96 * values.std(ddof=1) / np.sqrt(len(values))
        yield {"measure": name, "value": mean, "low": mean - margin, "high": mean + margin}


def measure(model: Model, n: int = 40, sample_seed: int = 0) -> pd.DataFrame:
    assert model.provenance is not None
    condition = model.provenance.condition
    trained, held_out = condition.split.trained.digits, condition.split.held_out_digits
    line = None if condition.naked_lines > 1 else 1

    def as_naked(twins: si.Twins) -> si.Twins:
        return twins.as_naked_singles(condition.naked_layout, condition.naked_lines)

    some = si.make_twins(n // 4 + 2, si.Scope(digits=held_out), seed=2 * sample_seed)
    head = best_head(model, some, as_naked(some))
    fresh = si.make_twins(n, condition.split.trained, line=line, seed=2 * sample_seed + 1)
    rows = []
    cases = {"trained": fresh} | {str(digit): fresh.with_digit(digit) for digit in held_out}
    for digit, twins in cases.items():
        naked = as_naked(twins)
        more = cues(model, twins) if digit == "trained" else repairs(model, twins, naked, head)
        for task, each, others in (("hidden", twins, more), ("naked", naked, {})):
            found = [*summarised(routes(model, each, trained) | others), *looks(model, each, head)]
            rows += [{"digit": digit, "task": task, "head": head, **row} for row in found]
    return pd.DataFrame(rows)
