"""Linear probes: what can be read from the stream, and whether the same reading works elsewhere."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from sudoku_interp.engine import statistics
from sudoku_interp.engine.measure import activations
from sudoku_interp.engine.result import Result
from sudoku_interp.errors import InputError, check_choice
from sudoku_interp.methods.logit_lens import stream_points
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.plotting import style
from sudoku_interp.sudoku.geometry import N_CELLS, SIZE
from sudoku_interp.sudoku.puzzles import require_fresh
from sudoku_interp.tasks import roles
from sudoku_interp.tasks.batch import AnyProblems, Problems
from sudoku_interp.tasks.formats import HIDDEN_SINGLE
from sudoku_interp.tasks.generate import Seed, make_rng
from sudoku_interp.tasks.problems_or_twins import Subjects
from sudoku_interp.tasks.roles import Lines
from sudoku_interp.tasks.twins import Twins

TARGETS = ("candidate", "blocked")
#: The ridge penalty, as a share of the mean variance of the stream's axes.
_RIDGE = 0.01

Labels = Int[np.ndarray, "n"]
Target = str | Callable[[Problems], Labels]


@dataclass(frozen=True, eq=False, repr=False)
class ProbeResult(Result):
    """A linear probe's accuracy at each point of the stream, beside its control task."""

    target: str
    role: str
    points: list[str]
    tests: list[str]
    accuracy: Float[np.ndarray, "test point"]
    #: The same probe on labels that are a random function of the queried cell and the candidate.
    control: Float[np.ndarray, "test point"]
    #: The share of each test set's commonest label, and the set's size.
    chance: Float[np.ndarray, "test"]
    sizes: Int[np.ndarray, "test"]

    def to_frame(self) -> pd.DataFrame:
        """A row for each test set and point. `selectivity` is accuracy less the control's."""
        rows = []
        for (test, point), accuracy in np.ndenumerate(self.accuracy):
            bounds = statistics.proportion_interval(accuracy, self.sizes[test])
            rows.append(
                {
                    "test": self.tests[test],
                    "point": self.points[point],
                    "accuracy": accuracy,
                    "low": bounds["low"],
                    "high": bounds["high"],
                    "control": self.control[test, point],
                    "selectivity": accuracy - self.control[test, point],
                    "chance": self.chance[test],
                }
            )
        return pd.DataFrame(rows)

    def plot(self, *, ax: Axes | None = None) -> Figure:
        return plot_probe(self, ax)


@dataclass(frozen=True)
class _Sample:
    streams: Float[np.ndarray, "point n d_model"]
    labels: Labels
    #: A number for each combination of queried cell and candidate.
    kinds: Labels


def _labels(
    target: Target, problems: Problems, lines: Lines
) -> tuple[Labels, Bool[np.ndarray, "n"]]:
    """Return each problem's label, and whether it has one."""
    at = (np.arange(len(lines)), lines - 1)
    every = np.ones(len(lines), dtype=bool)
    if callable(target):
        labels = np.asarray(target(problems))
        if labels.shape != (len(problems),) or labels.dtype.kind not in "biuU":
            raise InputError(
                f"a target must return a whole number, bool or name for each of {len(problems)} "
                f"problems, not {labels.dtype} of shape {labels.shape}."
            )
        return labels, every
    if target == "candidate":
        return problems.digits, every
    if (
        problems.format.rules.question != HIDDEN_SINGLE.rules.question
        or not problems.empty[at].any()
    ):
        raise InputError('"blocked" needs Hidden or Naked Singles that ask about an empty cell.')
    return ~problems.line_answers[at], problems.empty[at]


def _sample(
    model: HookedSudokuTransformer, given: AnyProblems | Twins, target: Target, role: str | None
) -> _Sample:
    pairs = Subjects.of(given).pairs
    labels, kept = _labels(target, pairs.recipient, pairs.line)
    kinds = roles.queried_cells(pairs.recipient, pairs.line) * SIZE + pairs.recipient.digits - 1
    role = role or roles.readout_role(pairs.recipient.format)
    # This refuses a role that is not one token in every problem.
    pairs.positions(role)
    found = activations(model, pairs, list(stream_points(model, role).values()))
    streams = np.stack([each.cpu().double().numpy() for each in found.values()])
    return _Sample(streams[:, kept], labels[kept], kinds[kept])


def _predict(
    known: Float[np.ndarray, "n d"], labels: Labels, asked: list[Float[np.ndarray, "m d"]]
) -> list[Labels]:
    """Return the labels that a ridge regression onto one-hot labels predicts."""
    classes = np.unique(labels)
    centre = known.mean(axis=0)
    x = known - centre
    y = (labels[:, None] == classes).astype(float)
    gram = x.T @ x
    penalty = _RIDGE * np.trace(gram) / len(gram) + 1e-9
    weights = np.linalg.solve(gram + penalty * np.eye(len(gram)), x.T @ y)
    return [classes[((some - centre) @ weights + y.mean(axis=0)).argmax(axis=1)] for some in asked]


def linear_probe(
    model: HookedSudokuTransformer,
    target: Target,
    train: AnyProblems | Twins,
    tests: Mapping[str, AnyProblems | Twins],
    *,
    role: str | None = None,
    seed: Seed = 0,
) -> ProbeResult:
    """Return the accuracy on `tests` of a linear probe at each point of the stream.

    `target` is "candidate", "blocked", or your own function from problems to their labels.
    The token is the read-out, unless `role` names a word or "queried_cell". Twins are read at their
    own lines, and other problems at the first. "blocked" leaves out filled cells. The tests need
    puzzles of their own.

    The probe is a ridge regression onto one-hot labels, so give it more problems than the model's
    width. Its control task has labels that are a random function of the queried cell and the
    candidate. A probe shows what can be read, and not what the model uses.
    """
    check_model(model)
    if not callable(target):
        check_choice("target", target, TARGETS)
    name = target if isinstance(target, str) else getattr(target, "__name__", "labels")
    if not isinstance(tests, Mapping) or not tests:
        raise InputError('tests must name at least one set, as {"held out": twins}.')
    grids = Subjects.of(train).pairs.grids
    for test, given in tests.items():
        require_fresh(grids, Subjects.of(given).pairs.grids, ("train", f"the test {test!r}"))
    known = _sample(model, train, target, role)
    asked = [_sample(model, test, target, role) for test in tests.values()]
    if len(np.unique(known.labels)) < 2:
        raise InputError(f"every training problem has the same label for {name!r}.")
    for test, sample in zip(tests, asked, strict=True):
        if unseen := np.setdiff1d(sample.labels, known.labels).tolist():
            raise InputError(
                f"{test!r} has {'candidates' if target == 'candidate' else 'labels'} "
                f"{unseen}, which no training problem has."
            )
    arbitrary = make_rng(seed).choice(np.sort(known.labels), N_CELLS * SIZE)

    def scores(labels: Labels, truths: list[Labels]) -> Float[np.ndarray, "test point"]:
        by_point = [
            _predict(stream, labels, [sample.streams[point] for sample in asked])
            for point, stream in enumerate(known.streams)
        ]
        return np.array([[(p[i] == t).mean() for p in by_point] for i, t in enumerate(truths)])

    return ProbeResult(
        target=name,
        role=role or "readout",
        points=list(stream_points(model)),
        tests=list(map(str, tests)),
        accuracy=scores(known.labels, [sample.labels for sample in asked]),
        control=scores(arbitrary[known.kinds], [arbitrary[sample.kinds] for sample in asked]),
        chance=np.array([np.unique_counts(s.labels).counts.max() / len(s.labels) for s in asked]),
        sizes=np.array([len(sample.labels) for sample in asked]),
    )


def plot_probe(result: ProbeResult, ax: Axes | None = None) -> Figure:
    axes = style.one_panel(7.5, 3.4, ax)
    places = np.arange(len(result.points))
    looks = cycle(zip(style.SERIES, "osD^v", strict=True))
    for index, (test, (colour, marker)) in enumerate(zip(result.tests, looks, strict=False)):
        axes.plot(places, result.accuracy[index], color=colour, marker=marker, label=f" {test}")
        axes.plot(places, result.control[index], color=colour, linestyle=":")
    axes.plot([], [], color=style.INK, linestyle=":", label=" control task")
    axes.set_xticks(places, result.points, rotation=30, ha="right", rotation_mode="anchor", size=9)
    axes.set(ylim=(-0.03, 1.03), ylabel="accuracy")
    axes.set_title(f"Reading {result.target} at {result.role}", size=10, parse_math=False)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    style.plain_legend(axes, loc="center left", bbox_to_anchor=(1, 0.5))
    return style.whole(axes)
