"""`localise`: run the steps that apply to a model, and report what they found."""

from collections.abc import Callable, Sequence

from sudoku_interp.diagnosis.steps import FIRST_STEPS, LATER_STEPS
from sudoku_interp.diagnosis.study import USUAL_TWINS, Study
from sudoku_interp.engine.reuse import reusing_passes
from sudoku_interp.errors import check_int
from sudoku_interp.methods.cross_task_patching import at_every_line
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.measuring import check_model
from sudoku_interp.report.diagnosis import Diagnosis
from sudoku_interp.report.explorer import explore, opened_on_the_cause
from sudoku_interp.report.narrator import write_finding, write_headline
from sudoku_interp.report.sentences.follow_up import describe_sources
from sudoku_interp.sudoku.grid import Grid
from sudoku_interp.tasks.twins import Twins

#: With more twins than this, one sweep's result would not fit in a file.
_MOST_TWINS = 100_000


def localise(
    model: HookedSudokuTransformer,
    puzzles: Sequence[Grid] | None = None,
    *,
    n_twins: int | None = None,
    sample_seed: int = 0,
    progress: Callable[[str], None] | None = None,
    thorough: bool = False,
    announce: Callable[[str], None] | None = None,
) -> Diagnosis:
    """Return a diagnosis: where accuracy falls, where attention strays, and what restores it.

    `n_twins` is the size of each patching sweep, and the other samples scale with it. The default
    is 32 on every device. A sweep patches single heads only where all of a layer's heads together
    change most. `thorough` patches them everywhere, and searches longer for the circuit and the
    edit. `progress` is told each step as it starts, and `announce` is given the headline as soon
    as that is known.
    """
    check_model(model)
    model.require_eval("localise")
    n_twins = USUAL_TWINS if n_twins is None else n_twins
    n = check_int("the number of twins", n_twins, 2, _MOST_TWINS)
    seed = check_int("the sample seed", sample_seed, 0)
    study = Study(model, puzzles, n, seed, thorough, progress or (lambda step: None))
    study.report["puzzles"]["use"] = describe_sources(study.sources)
    with reusing_passes(model):
        for step in FIRST_STEPS:
            step(study)
        headline = write_headline(study.report)
        if announce:
            announce(headline)
        for step in (_add_explorer, *LATER_STEPS):
            step(study)
    report = {"headline": headline, "finding": write_finding(study.report), **study.report}
    return Diagnosis(report, study.results)


def _add_explorer(study: Study) -> None:
    if study.example is None:
        return
    problems = study.example.blocked if isinstance(study.example, Twins) else study.example
    chosen = () if at_every_line(study.model, study.blamed) is None else study.blamed
    exploration = explore(study.model, problems[0], patch=chosen)
    study.results["explorer"] = opened_on_the_cause(exploration, study.report)
