"""One model's diagnosis while it is being made."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from sudoku_interp.diagnosis.cases import Case, has_learned
from sudoku_interp.diagnosis.components import Components
from sudoku_interp.diagnosis.records import CaseRecord, Report
from sudoku_interp.diagnosis.shift import Sides
from sudoku_interp.diagnosis.sources import make_sources
from sudoku_interp.engine.result import Result
from sudoku_interp.methods.evaluation import sets_to_score
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.record import condition_of
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.sudoku.puzzles import stack_grids
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.scored_sets import Sets
from sudoku_interp.tasks.twins import NoTwinsError, Twins

T = TypeVar("T")
#: Twins in a sweep, and problems in a test set.
USUAL_TWINS = 32
_PROBLEMS = 2000


class Study:
    """One model's diagnosis, as far as it has got."""

    def __init__(
        self,
        model: HookedSudokuTransformer,
        puzzles: Sequence[Grid] | None,
        n: int,
        seed: int,
        thorough: bool,
        progress: Callable[[str], None],
    ) -> None:
        self.model = model
        self.puzzles = puzzles
        self.n = n
        self.seed = seed
        self.thorough = thorough
        self.progress = progress
        self.condition = condition_of(model)
        self.sources = make_sources(puzzles, seed)
        self.choose = self.sources.choose
        self.confirm = self.sources.confirm
        self.results: dict[str, Result] = {}
        #: Worst first. `falling` has those whose accuracy falls, in a model that has learned.
        self.cases: dict[Case, CaseRecord] = {}
        self.falling: list[Case] = []
        #: The components that best restore each case from its Naked Singles.
        self.chosen: dict[Case, Components] = {}
        #: The problem that the pictures show.
        self.example: Twins | Problems | None = None
        source = model.provenance
        self.report = Report(
            verdict="",
            model={
                "name": str(source or "an untrained model"),
                "condition": self.condition.name,
                "seed": source.seed if source else None,
                "recipe": source.recipe.get("name") if source else None,
                "updates": source.updates if source else None,
                "split": self.condition.split.kind,
                "held_out": str(self.condition.split),
            },
            puzzles={
                "given": None if puzzles is None else len(stack_grids(puzzles)),
                "use": "",
                "sample_seed": seed,
                "n_twins": n,
            },
            accuracy={},
            cases=[],
            mechanism=None,
            layouts=None,
            rotation=None,
            circuit=None,
            edit=None,
            skipped=[],
        )

    @property
    def worst(self) -> Case | None:
        return next(iter(self.cases), None)

    @property
    def blamed(self) -> Components:
        """The worst case's chosen components, unless its verdict rests on a wrong token."""
        if self.worst is None or "wrong_token" in self.cases[self.worst]:
            return ()
        return self.chosen.get(self.worst, ())

    @property
    def has_learned(self) -> bool:
        return has_learned(self.report["accuracy"])

    @cached_property
    def scored_sets(self) -> Sets:
        """The problems on which the model is scored, and then its edited copy."""
        n = _PROBLEMS * min(self.n, USUAL_TWINS) // USUAL_TWINS
        return sets_to_score(self.condition, self.puzzles, n, self.seed)

    def watched(self, case: Case) -> Sides:
        """Return the twins on which all attention is measured, so that it has one value."""
        return case.twins(self.confirm, 4 * self.n, None)

    def skip(self, name: str, reason: str) -> None:
        self.report["skipped"].append({"probe": name, "reason": reason})

    def attempt(self, name: str, work: Callable[..., T], *arguments: Any) -> T | None:
        """Return `work(self, *arguments)`, or None if these puzzles or this model cannot serve."""
        self.progress(name)
        try:
            return work(self, *arguments)
        except NoTwinsError as error:
            self.skip(name, str(error).rstrip("."))
            return None
