"""Where does a model hold each variable of `variables.py`, and how well do those sites carry it?

Subspaces are fitted on training puzzles, sites are chosen on validation puzzles, and the table's
figures come from test puzzles. No subspace is trained on the model's answers.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from variables import COLUMN, IN_COLUMN, IN_ROW, JUDGE, JUDGE_EMPTY, ROW, listing

import sudoku_interp as si

Model = si.HookedSudokuTransformer
Sites = list[si.Site]
#: The last site that reaches this accuracy is chosen, or else the best one.
GOOD_ENOUGH = 0.95
#: The points of the read-out's stream between the first layer and the last MLP.
AT_READOUT = [
    si.Site(kind, layer, "readout") for layer in (1, 2) for kind in ("resid_pre", "resid_mid")
]
#: The streams that enter the later layers at the digit's own token and at `can_contain`.
IN_PROMPT = [si.Site("resid_pre", i, role) for role in ("candidate", "question") for i in (1, 2)]
DIGIT_WORDS = ["candidate", "question"]
JUDGED = [name for name in JUDGE.variables if name != JUDGE.output]


def every_line(problems: si.Problems) -> Int[np.ndarray, "n"]:
    return np.arange(len(problems)) // 2 % 5 + 1


def subspaces(model: Model, problems: si.Problems) -> dict[str, Sites]:
    """Return, for each variable, the directions along which a regression says it moves a stream."""
    lines = every_line(problems)
    values = JUDGE.values(problems, lines)
    columns = [_indicators(values[name]) for name in JUDGED]
    inputs = torch.cat(columns, dim=1)
    inverse = torch.linalg.pinv(inputs - inputs.mean(dim=0))
    found: dict[str, Sites] = {name: [] for name in JUDGED}
    for site, stream in si.activations(model, problems, IN_PROMPT + AT_READOUT, line=lines).items():
        slopes = (inverse @ stream.cpu()).split([each.shape[1] for each in columns])
        for name, vectors in zip(JUDGED, slopes, strict=True):
            if name == "digit" or site.role == "readout":
                found[name].append(replace(site, subspace=vectors))
    return found


def _indicators(values: np.ndarray) -> Float[torch.Tensor, "n column"]:
    if values.dtype != bool:
        values = values[:, None] == np.unique(values)[1:]
    return torch.tensor(values.reshape(len(values), -1), dtype=torch.float32)


def first_layer_queries(model: Model, problems: si.Problems) -> Sites:
    """Return the queries of the first-layer heads that mostly attend to the grid."""
    frame = si.attention_patterns(model, problems, to=["cells"]).to_frame()
    heads = frame[(frame["layer"] == 0) & (frame["attention"] > 0.5)]["head"]
    return [si.Site("q", 0, "readout", int(head)) for head in heads]


def attention_on_digit(model: Model, twins: si.Twins) -> pd.DataFrame:
    """Return each head's attention on the digit and its copy, with a blocker and without."""
    frames = {
        side: si.attention_patterns(model, problems, line=twins.line, to=DIGIT_WORDS).to_frame()
        for side, problems in (("blocked", twins.blocked), ("free", twins.free))
    }
    return pd.DataFrame(
        {side: each.groupby(["layer", "head"])["attention"].sum() for side, each in frames.items()}
    )


def comparing_queries(model: Model, twins: si.Twins) -> Sites:
    """Return the queries of the heads whose attention on the digit depends on the blocker."""
    attention = attention_on_digit(model, twins)
    heads = attention.index[(attention["blocked"] - attention["free"]).abs() > 0.1]
    return [si.Site("q", int(layer), "readout", int(head)) for layer, head in heads]


def candidates(model: Model, problems: si.Problems, twins: si.Twins) -> dict[str, list[Sites]]:
    """Return each variable's possible sites, in the order in which information could reach them."""
    found = subspaces(model, problems)
    options = {name: [[site] for site in sites] for name, sites in found.items()}
    # Some models read both the digit's own token and its copy.
    options["digit"].insert(0, found["digit"][: len(IN_PROMPT) : 2])
    # The read-out is the column's own number, so a first-layer head can already use it.
    queries = first_layer_queries(model, problems[:32])
    options["column"].insert(0, [*queries, found["column"][0]])
    if queries := comparing_queries(model, twins):
        options["taken"].append(queries)
    return options


def rules_for(name: str) -> si.CausalModel:
    return JUDGE_EMPTY if name in ("digit", "taken") else JUDGE


def choose(model: Model, name: str, options: list[Sites], problems: si.Problems, n: int) -> Sites:
    pairs = si.make_counterfactuals(name, problems, n, rules=rules_for(name), line=2)
    result = si.patch(model, pairs.pairs, options)
    accuracy = ((result.recipient[0] + result.effect[0] < 0) == pairs.answers).mean(axis=1)
    return options[np.flatnonzero(accuracy >= min(GOOD_ENOUGH, accuracy.max()))[-1]]


def judging(model: Model, n: int, sample_seed: int) -> pd.DataFrame:
    """Return the interchange accuracy of each variable behind a line's yes or no."""
    assert model.provenance is not None
    split = model.provenance.condition.split
    some = si.hidden_singles(600, split.trained, pool="validation", seed=sample_seed)
    fitted = si.hidden_singles(6 * n + 64, pool="train", seed=sample_seed)
    puzzles = [problem.grid for problem in some[::2]]
    twins = si.make_twins(n // 8 + 2, split.trained, line=2, puzzles=puzzles, seed=sample_seed)
    options = candidates(model, fitted, twins)
    chosen = {name: choose(model, name, options[name], some, n // 2) for name in JUDGED}
    frames = []
    sides = {
        "trained": (split.trained, JUDGED),
        "held out": (si.Scope(digits=split.held_out_digits), ["digit", "taken"]),
    }
    for side, (scope, names) in sides.items():
        fresh = si.hidden_singles(1000, scope, seed=sample_seed)
        for name in names:
            alignment = {name: chosen[name]}
            found = si.interchange(
                model, rules_for(name), alignment, fresh, n, line=every_line(fresh)
            )
            frames.append(found.to_frame().assign(digits=side))
    return pd.concat(frames)


def next_cell(model: Model, n: int, sample_seed: int) -> pd.DataFrame:
    """Return the interchange accuracy of each variable behind a line's row or column number.

    A variable's site is its own words. The prompt, the earlier lines and the position each give the
    next cell away, so the test is which of them the model follows where they disagree.
    """
    assert model.provenance is not None
    fresh = si.hidden_singles(1000, model.provenance.condition.split.trained, seed=sample_seed)
    frames = []
    for line, number, word, coordinate, house in (
        (3, "row", "row", ROW, IN_COLUMN),
        (4, "column", "readout", COLUMN, IN_ROW),
    ):
        roles = {
            "house": ["house"],
            "at_goal": [f"goal_{number}"],
            "skipped": [f"line{earlier}.{word}" for earlier in range(1, line)],
        }
        rules = listing(coordinate, house)
        for name, words in roles.items():
            alignment = {name: [si.Site("embed", 0, role) for role in words]}
            # The other two variables matter only where the number counts.
            problems = fresh if name == "house" else fresh[fresh.houses == house]
            found = si.interchange(
                model, rules, alignment, problems, n, line=line, role=f"{number}_word"
            )
            frames.append(found.to_frame().assign(digits="trained", number=number))
    return pd.concat(frames)


def heads(model: Model, n: int, sample_seed: int) -> pd.DataFrame:
    """Return which layer finds a blocker in each house, and which head needs to see the digit."""
    assert model.provenance is not None
    trained = model.provenance.condition.split.trained
    some, fresh = (
        si.make_twins(size, trained, line=None, seed=2 * sample_seed + i)
        for i, size in enumerate((n // 4 + 2, n))
    )
    layers = [si.Site("pattern", layer, "text") for layer in range(model.cfg.n_layers)]
    blocker = si.knock_out(model, fresh, "blocker", layers).to_frame(by=fresh.blocking_house)
    each = si.make_sites(model, ["readout"], ["pattern"])
    reader = each[si.knock_out(model, some, DIGIT_WORDS, each).effect[0].mean(axis=1).argmin()]
    digit = si.knock_out(model, fresh, DIGIT_WORDS, [reader]).to_frame()
    attention = attention_on_digit(model, fresh).add_prefix("attention_if_")
    digit = digit.join(attention, on=["layer", "head"])
    frame = pd.concat([blocker.assign(hidden="blocker"), digit.assign(hidden="digit")])
    return frame.filter(regex="^(hidden|group|site|recovery|attention)")


def measure(model: Model, n: int = 128, sample_seed: int = 0) -> pd.DataFrame:
    parts = {judging: n, next_cell: 3 * n // 4, heads: n // 2}
    return pd.concat(
        [part(model, size, sample_seed).assign(part=part.__name__) for part, size in parts.items()]
    )
