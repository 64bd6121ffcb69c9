"""What each step of `localise` records. These are the entries of `report.json`."""

from typing import NotRequired, TypedDict

from sudoku_interp.engine.statistics import Estimate
from sudoku_interp.model.scoring import Scores


class Mistakes(TypedDict):
    """How many greedy replies first go wrong at each kind of token, commonest first."""

    n: int
    wrong: int
    by_kind: dict[str, int]
    by_role: dict[str, int]
    mostly_elsewhere: bool


class AttentionChange(TypedDict):
    #: The role attended to.
    to: NotRequired[str]
    within: float
    held_out: float
    change: Estimate
    clear: bool


class HeadShift(TypedDict):
    layer: int
    head: int
    loss: AttentionChange
    gain: AttentionChange


class AttentionShift(TypedDict):
    n: int
    last_layer_maximum_on_blocker: AttentionChange
    #: The head that loses most attention to the blocker, and the others that lose most anywhere.
    blocker: HeadShift
    others: list[HeadShift]


class Component(TypedDict):
    name: str
    kind: str
    layer: int
    role: str
    head: int | None
    alone: Estimate | None


class RandomSets(TypedDict):
    beaten: float
    recoveries: list[float]


class UnrelatedDonors(TypedDict):
    n: int
    before: Estimate
    after: Estimate


class Recovery(TypedDict):
    """What patching the chosen components recovers. With no clear gap, it has two entries."""

    gap: Estimate
    recovery: Estimate | None
    n: NotRequired[int]
    twin_difference: NotRequired[dict[str, float]]
    components: NotRequired[list[Component]]
    leakage: NotRequired[Estimate | None]
    recovery_on_all_lines: NotRequired[Estimate | None]
    loss_in_reverse: NotRequired[Estimate | None]
    random_sets: NotRequired[RandomSets]
    with_strangers: NotRequired[UnrelatedDonors | None]


class Hypothesis(TypedDict):
    hypothesis: str
    #: What was measured, in words.
    test: str
    share: Estimate | None
    verdict: str


class CaseRecord(TypedDict):
    name: str
    digit: int | None
    #: The name of its patching result.
    sweep: str
    n: int
    whole_sequence: Estimate
    final_answer: float
    naked_singles: float | None
    falls: bool
    too_few_problems: bool
    fails: bool
    mistakes: NotRequired[Mistakes | None]
    attention: NotRequired[AttentionShift | None]
    repair: NotRequired[Recovery | None]
    hypotheses: NotRequired[list[Hypothesis] | None]
    verdict: NotRequired[str]


class BestSite(TypedDict):
    name: str
    recovery: Estimate


class LayoutRecord(TypedDict):
    twins: str
    held_out: bool
    n: int
    direction: str
    trained_layout: Estimate
    other_layout: Estimate
    best: list[BestSite]


class RotationRecord(TypedDict):
    n: int
    accuracy_by_digit: list[float]
    ablated_accuracy: dict[str, list[list[list[float]]]]


class CircuitStep(TypedDict):
    name: str
    job: str
    #: The role that a head reads most, with its attention there.
    reads: str | None
    within: NotRequired[float]
    held_out: NotRequired[float]
    breaks: NotRequired[bool]


class CircuitRecord(TypedDict):
    case: str
    n: int
    faithfulness: Estimate | None
    steps: list[CircuitStep]


class EditRecord(TypedDict):
    edits: list[str]
    accuracy: Scores


class Skipped(TypedDict):
    probe: str
    reason: str


class ModelRecord(TypedDict):
    name: str
    condition: str
    seed: int | None
    recipe: str | None
    updates: int | None
    split: str
    held_out: str


class PuzzlesRecord(TypedDict):
    given: int | None
    use: str
    sample_seed: int
    n_twins: int


class Report(TypedDict):
    finding: list[str]
    verdict: str
    model: ModelRecord
    puzzles: PuzzlesRecord
    accuracy: Scores
    #: The worst case comes first.
    cases: list[CaseRecord]
    layouts: list[LayoutRecord] | None
    rotation: RotationRecord | None
    circuit: CircuitRecord | None
    edit: EditRecord | None
    skipped: list[Skipped]
