"""Match the heads of two models by what they compute, and show where the two differ."""

from dataclasses import dataclass
from itertools import cycle

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.optimize import linear_sum_assignment

from sudoku_interp.engine.interventions import Mean
from sudoku_interp.engine.measure import activations, measure
from sudoku_interp.engine.metrics import Scorer
from sudoku_interp.engine.result import Result
from sudoku_interp.engine.sites import Site, make_sites
from sudoku_interp.errors import InputError, check_int
from sudoku_interp.methods.attention_patterns import attention_patterns
from sudoku_interp.methods.cross_task_patching import naked_twins
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.record import condition_of, has_condition
from sudoku_interp.plotting import style
from sudoku_interp.sudoku.geometry import DIGITS
from sudoku_interp.tasks.formats import HIDDEN_SINGLE
from sudoku_interp.tasks.generate import Seed, make_rng
from sudoku_interp.tasks.problems_or_twins import blocked_minus_free, both_twins
from sudoku_interp.tasks.twins import Twins, check_twins

_RANDOM_MODELS = 3


@dataclass(frozen=True, eq=False, repr=False)
class ComparisonResult(Result):
    """Each head of the first model with its match in the second, and what each does."""

    names: list[str]
    #: The heads of each model, and the indices into them of each matched pair.
    heads: list[list[str]]
    matches: Int[np.ndarray, "2 pair"]
    #: Linear CKA between any two heads' outputs.
    similarity: Float[np.ndarray, "first second"]
    #: The kinds of problem, such as "Hidden Single, digit 4", and the roles that are attended to.
    groups: list[str]
    roles: list[str]
    attention: Float[np.ndarray, "2 pair group role"]
    #: The twin difference that is lost when the head is mean-ablated at the read-out.
    effect: Float[np.ndarray, "2 pair"]
    #: Each model's twin difference in each kind of problem.
    twin_difference: Float[np.ndarray, "2 group"]
    #: How alike either head is to its best match among models with random weights, at most.
    #: Files of result format 2 have none.
    control: Float[np.ndarray, "pair"] | None = None

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each pair of heads, with the place where their attention differs most.

        The pairs are in the order of that difference times the larger of their two effects.
        """
        gaps = np.abs(self.attention[0] - self.attention[1])
        each = np.arange(len(gaps))
        group, role = np.divmod(gaps.reshape(len(gaps), -1).argmax(axis=1), len(self.roles))
        frame = pd.DataFrame(
            {
                "first": np.array(self.heads[0])[self.matches[0]],
                "second": np.array(self.heads[1])[self.matches[1]],
                "similarity": self.similarity[*self.matches],
                "control": np.nan if self.control is None else self.control,
                "first_effect": self.effect[0],
                "second_effect": self.effect[1],
                "differs_in": np.array(self.groups)[group],
                "attention_to": np.array(self.roles)[role],
                "first_attention": self.attention[0, each, group, role],
                "second_attention": self.attention[1, each, group, role],
            }
        )
        weight = gaps[each, group, role] * np.abs(self.effect).max(axis=0)
        return frame.iloc[np.argsort(-weight, kind="stable")].reset_index(drop=True)

    def plot(self, pairs: int = 8, *, ax: Axes | None = None) -> Figure:
        """Draw how alike the heads are, and the attention of the pairs that differ most."""
        figure = style.new_figure(11.5, 5.2, ax)
        table, dots = figure.subplots(1, 2, width_ratios=[1.5, 1])
        image = style.heat_map(
            table, self.similarity, *self.heads, cmap=style.AMOUNT, vmin=0, vmax=1
        )
        table.plot(*self.matches[::-1], ".", color=style.WRONG, ms=5)
        table.tick_params(labelsize=6.5)
        table.set_ylabel(self.names[0], parse_math=False)
        table.set_xlabel(self.names[1], parse_math=False)
        table.set_title("Dots mark the matched heads", size=10)
        figure.colorbar(image, ax=table, pad=0.01, label="similarity of outputs (CKA)")
        rows = self.to_frame().head(check_int("pairs", pairs, 1))
        sides = rows["first_attention"], rows["second_attention"]
        dots.hlines(rows.index, *sides, color=style.FAINT)
        for side, name, colour, marker in zip(sides, self.names, style.SERIES, "os", strict=False):
            dots.plot(side, rows.index, marker, color=colour, label=f" {name}")
        labels = [
            f"{r.first} and {r.second}, to {str(r.attention_to).replace('_', ' ')}\n{r.differs_in}"
            for r in rows.itertuples()
        ]
        dots.set_yticks(rows.index, labels, size=8)
        dots.set(xlim=(-0.04, 1.04), ylim=(len(rows) - 0.5, -0.5))
        dots.set_xlabel("attention from the read-out")
        dots.xaxis.set_major_formatter(PercentFormatter(1))
        style.plain_legend(dots, loc="lower center", bbox_to_anchor=(0.5, 1))
        return style.whole(figure)


def _outputs(
    model: HookedSudokuTransformer, sets: list[Twins]
) -> Float[np.ndarray, "n head d_head"]:
    return np.concatenate([_outputs_in_task(model, twins) for twins in sets])


def _outputs_in_task(
    model: HookedSudokuTransformer, twins: Twins
) -> Float[np.ndarray, "n head d_head"]:
    sites = [Site("z", layer, "readout") for layer in range(model.cfg.n_layers)]
    found = torch.cat([*activations(model, twins, sites).values()], dim=1).cpu().double().numpy()
    # What is constant within a task says where a head stands in the text, not what it computes.
    return found - found.mean(axis=0)


def _alignment(
    first: Float[np.ndarray, "n a d"], second: Float[np.ndarray, "n b e"]
) -> Float[np.ndarray, "a b"]:
    """Return linear centred kernel alignment, which no rotation of a head's axes changes."""

    def shared(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.square(np.tensordot(x, y, axes=(0, 0))).sum(axis=(1, 3))

    sizes = np.sqrt(np.outer(shared(first, first).diagonal(), shared(second, second).diagonal()))
    return shared(first, second) / np.where(sizes > 0, sizes, 1)


def _attention(
    model: HookedSudokuTransformer, twins: Twins
) -> dict[str, Float[np.ndarray, "head digit"]]:
    found = attention_patterns(model, twins)
    by_role = found.by_role().reshape(-1, len(found.role_names), len(twins))
    means = np.stack([by_role[..., found.digits == d].mean(axis=-1) for d in DIGITS], axis=-1)
    return dict(zip(found.role_names, means.transpose(1, 0, 2), strict=True))


def compare_models(
    model: HookedSudokuTransformer, other: HookedSudokuTransformer, twins: Twins, *, seed: Seed = 0
) -> ComparisonResult:
    """Match the two models' heads one to one, and return where each pair differs.

    Heads match if their outputs at the read-out vary alike over the same problems, whatever their
    layer or number. Even untrained heads are alike, since they read the same tokens. So the control
    is the best match that either head finds in models with random weights, and only a similarity
    above it shows something that both have learned. The twins, six or more, take the six digits in
    turn, and are also run as Naked Singles if both models were trained on those.
    """
    models = model, other
    if check_twins(twins).blocked.format != HIDDEN_SINGLE or len(twins) < len(DIGITS):
        raise InputError("comparing models needs six or more Hidden Single twins.")
    twins = twins[twins.order]
    turns = np.fromiter(cycle(DIGITS), int, len(twins)) - twins.blocked.digits
    twins = Twins(twins.blocked.rotate(turns), twins.free.rotate(turns), twins.line)
    tasks = {"Hidden Single": [twins, twins]}
    if all(has_condition(each) and condition_of(each).has_subtasks for each in models):
        tasks["Naked Single"] = [naked_twins(each, twins) for each in models]
    sides = [(each, [own[i] for own in tasks.values()]) for i, each in enumerate(models)]

    first, second = (_outputs(*side) for side in sides)
    similarity = _alignment(first, second)
    matches = np.array(linear_sum_assignment(similarity, maximize=True))
    seeds = make_rng(seed).integers(2**32, size=_RANDOM_MODELS).tolist()
    by_chance = [
        _alignment(outputs, _outputs(m._untrained(each), sets)).max(axis=1)[matched]
        for outputs, matched, (m, sets) in zip((first, second), matches, sides[::-1], strict=True)
        for each in seeds
    ]
    looks = [[_attention(m, own) for own in sets] for m, sets in sides]
    roles = list(dict.fromkeys(role for side in looks for task in side for role in task))
    attention = []
    effects = []
    differences = []
    heads = []
    for (each, sets), side, matched in zip(sides, looks, matches, strict=True):
        sites = make_sites(each, "readout", "z")
        absent = np.zeros((len(sites), len(DIGITS)))
        by_task = [np.stack([task.get(role, absent) for role in roles], axis=-1) for task in side]
        attention.append(np.concatenate(by_task, axis=1)[matched])
        ablations = [(Mean(site),) for site in sites]
        found = [measure(each, both_twins(own), ablations, Scorer(None)) for own in sets]
        values = blocked_minus_free(np.array(found))
        effects.append((values[:, :1] - values[:, 1:]).mean(axis=(0, 2))[matched])
        differences.append(
            [v[twins.blocked.digits == d].mean() for v in values[:, 0] for d in DIGITS]
        )
        heads.append([site.unit for site in sites])
    names = [str(each.provenance or "model") for each in models]
    return ComparisonResult(
        names=names if names[0] != names[1] else [f"{names[0]} (first)", f"{names[1]} (second)"],
        heads=heads,
        matches=matches,
        similarity=similarity,
        control=np.max(by_chance, axis=0),
        groups=[f"{task}, digit {digit}" for task in tasks for digit in DIGITS],
        roles=roles,
        attention=np.array(attention),
        effect=np.array(effects),
        twin_difference=np.array(differences),
    )
