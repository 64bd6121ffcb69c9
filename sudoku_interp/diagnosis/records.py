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


class WrongToken(TypedDict):
    """What patching the chosen components from problems that go wrong does to trained ones."""

    role: str
    n: int
    #: The words that the model wrote there, and the roles in which most pairs differ.
    written: dict[str, int]
    changed: list[str]
    #: The wrong token's lead over the trained problem's own, in the donor minus in the recipient.
    gap: Estimate
    components: list[Component]
    recovery: Estimate | None
    random_sets: RandomSets
    #: The share of trained problems that write the wrong token once they are patched.
    reproduced: float


class PromptAttention(TypedDict):
    """A head's mean attention to each word of a prompt, with one example's words."""

    name: str
    words: list[str]
    attention: list[float]
    on_grid: float
    on_reply: float


class Symptom(TypedDict):
    layer: int
    head: int
    #: Its attention to the blocker on held-out problems, once the chosen components are patched.
    patched: float


class Mechanism(TypedDict):
    """The earliest head among the worst case's components, if there is one, and an example."""

    head: str | None
    #: The role from which the head attends.
    role: str
    n: int
    prompts: list[PromptAttention]
    grid: list[int]
    #: Each cell's role in the example.
    marks: list[str]
    symptom: Symptom | None


class Carried(TypedDict):
    """The twin difference in logits: as it is, and when only one route has the right digit."""

    whole: Estimate
    routes: dict[str, Estimate]


class DigitRoutes(TypedDict):
    """The same twins with trained digits, with a held-out one, and as its Naked Singles."""

    digit: int
    n: int
    trained: Carried
    held_out: Carried
    naked: Carried | None
    #: The held-out twin difference if the first layer cannot see the words that those lack.
    without_extra_words: Estimate | None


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
    #: Final answers to strict problems, and how many those were. None if the grids hold none.
    final_answer: Estimate | None
    strict_n: NotRequired[int]
    #: The same for the usual problems, with their whole sequences.
    n: int
    whole_sequence: Estimate
    usual_final_answer: float
    naked_singles: float | None
    falls: bool
    too_few_problems: bool
    fails: bool
    mistakes: NotRequired[Mistakes | None]
    attention: NotRequired[AttentionShift | None]
    repair: NotRequired[Recovery | None]
    wrong_token: NotRequired[WrongToken | None]
    routes: NotRequired[DigitRoutes | None]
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
    #: The role that a head at a word reads most, or one that it loses, with its attention there.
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
    #: How many puzzles the edit was fitted on.
    n: NotRequired[int]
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
    #: Which puzzles chose the components and which confirmed them. The narrator writes this.
    use: str
    sample_seed: int
    n_twins: int
    #: Set when a report before format 5 is read, if its two kinds of twins differ in geometry.
    unmatched: NotRequired[bool]


class Report(TypedDict):
    """All of `report.json` but its `headline` and `finding`, which are written from these."""

    verdict: str
    model: ModelRecord
    puzzles: PuzzlesRecord
    accuracy: Scores
    #: The worst case comes first.
    cases: list[CaseRecord]
    mechanism: NotRequired[Mechanism | None]
    layouts: list[LayoutRecord] | None
    rotation: RotationRecord | None
    circuit: CircuitRecord | None
    edit: EditRecord | None
    skipped: list[Skipped]
