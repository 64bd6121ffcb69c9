"""Linear probes: what can be read from the stream, and whether the same reading works elsewhere."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from sudoku_interp.errors import InputError, check_choice
from sudoku_interp.interp import roles, statistics
from sudoku_interp.interp.lens import stream_points, streams
from sudoku_interp.interp.result import Result
from sudoku_interp.interp.subjects import Subjects
from sudoku_interp.interp.twins import Twins
from sudoku_interp.model.hooked import AnyProblems, HookedSudokuTransformer
from sudoku_interp.sudoku.geometry import N_CELLS, SIZE
from sudoku_interp.tasks.generate import Seed, make_rng

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TARGETS = ("candidate", "blocked")
#: The ridge penalty, as a share of the mean variance of the stream's axes.
_RIDGE = 0.01

Labels = Int[np.ndarray, "n"]


@dataclass(frozen=True, eq=False, repr=False)
class ProbeResult(Result):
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

    def plot(self) -> Figure:
        from sudoku_interp.views.instruments import plot_probe

        return plot_probe(self)


@dataclass(frozen=True)
class _Sample:
    streams: Float[np.ndarray, "point n d_model"]
    labels: Labels
    #: A number for each combination of queried cell and candidate.
    kinds: Labels


def _sample(
    model: HookedSudokuTransformer, given: AnyProblems | Twins, target: str, role: str | None
) -> _Sample:
    subjects = Subjects.of(given)
    problems, at = subjects.problems, (np.arange(len(subjects.lines)), subjects.lines - 1)
    kept: Bool[np.ndarray, "n"] = problems.empty[at] | (target == "candidate")
    if target == "blocked" and (problems.format.task == "full_house" or not kept.any()):
        raise InputError('"blocked" needs Hidden or Naked Singles that ask about an empty cell.')
    labels = problems.digits if target == "candidate" else ~problems.line_answers[at]
    kinds = roles.queried_cells(problems, subjects.lines) * SIZE + problems.digits - 1
    found = streams(model, subjects, role).cpu().double().numpy()
    return _Sample(found[:, kept], labels[kept].astype(int), kinds[kept])


def _predict(
    known: Float[np.ndarray, "n d"], labels: Labels, asked: list[Float[np.ndarray, "m d"]]
) -> list[Labels]:
    """Ridge regression onto one-hot labels."""
    classes, centre = np.unique(labels), known.mean(axis=0)
    x, y = known - centre, (labels[:, None] == classes).astype(float)
    gram = x.T @ x
    penalty = _RIDGE * np.trace(gram) / len(gram) + 1e-9
    weights = np.linalg.solve(gram + penalty * np.eye(len(gram)), x.T @ y)
    return [classes[((some - centre) @ weights + y.mean(axis=0)).argmax(axis=1)] for some in asked]


def linear_probe(
    model: HookedSudokuTransformer,
    target: str,
    train: AnyProblems | Twins,
    tests: Mapping[str, AnyProblems | Twins],
    *,
    role: str | None = None,
    seed: Seed = 0,
) -> ProbeResult:
    """Probe for "candidate" or "blocked" at each point of the stream, and score that on `tests`.

    The token is the read-out, unless `role` names a word or "queried_cell". Twins are read at their
    own lines, and other problems at the first. "blocked" leaves out filled cells.
    """
    check_choice("target", target, TARGETS)
    if not isinstance(tests, Mapping) or not tests:
        raise InputError('tests must name at least one set, as {"held out": twins}.')
    known = _sample(model, train, target, role)
    asked = [_sample(model, test, target, role) for test in tests.values()]
    if len(np.unique(known.labels)) < 2:
        raise InputError(f"every training problem has the same label for {target!r}.")
    for name, sample in zip(tests, asked, strict=True):
        if unseen := np.setdiff1d(sample.labels, known.labels).tolist():
            raise InputError(f"{name!r} has candidates {unseen}, which no training problem has.")
    arbitrary = make_rng(seed).choice(known.labels, N_CELLS * SIZE)

    def scores(labels: Labels, truths: list[Labels]) -> Float[np.ndarray, "test point"]:
        by_point = [
            _predict(stream, labels, [sample.streams[point] for sample in asked])
            for point, stream in enumerate(known.streams)
        ]
        return np.array([[(p[i] == t).mean() for p in by_point] for i, t in enumerate(truths)])

    return ProbeResult(
        target=target,
        role=role or "readout",
        points=list(stream_points(model)),
        tests=list(map(str, tests)),
        accuracy=scores(known.labels, [sample.labels for sample in asked]),
        control=scores(arbitrary[known.kinds], [arbitrary[sample.kinds] for sample in asked]),
        chance=np.array([np.bincount(s.labels).max() / len(s.labels) for s in asked]),
        sizes=np.array([len(sample.labels) for sample in asked]),
    )
