"""What each picture of the page draws. A caption is written here, from those same numbers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sudoku_interp.diagnosis.mechanism import favourite
from sudoku_interp.diagnosis.records import CaseRecord, Mechanism, PromptAttention
from sudoku_interp.methods.attention_patterns import RotatedAttention
from sudoku_interp.report.sentences.cause import loses_attention
from sudoku_interp.report.wording import NOTABLE_ATTENTION, and_list, describe_role, rate
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.vocabulary import text_lines, to_words

#: A line of text. Each word comes with whether it differs from the solver's.
Line = list[tuple[str, bool]]


@dataclass(frozen=True)
class Board:
    grid: list[int]
    #: Each cell's role.
    marks: list[str]
    title: str = ""
    #: The attention that each cell gets.
    shades: list[float] | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Example:
    board: Board
    right: list[Line]
    #: The model's own reply, if that differs.
    own: list[Line] | None
    caption: str


@dataclass(frozen=True)
class Rotations:
    boards: list[Board]
    caption: str


def _board(shown: RotatedAttention, index: int, **more: Any) -> Board:
    marks = [shown.role_names[role] for role in shown.key_roles[index, :N_CELLS]]
    return Board(shown.tokens[index, :N_CELLS].tolist(), marks, **more)


def example(shown: RotatedAttention, digit: int, reply: np.ndarray | None) -> Example:
    """Return one problem with its right text, beside the model's `reply` if that is known."""
    right = to_words(shown.tokens[digit - 1, N_CELLS:])
    own = right if reply is None else to_words(reply)

    def in_lines(words: list[str]) -> list[Line]:
        marked = zip(words, (a != b for a, b in zip(words, right, strict=True)), strict=True)
        return [[next(marked) for _ in line.split()] for line in text_lines(" ".join(right))]

    caption = f"The example, which asks about digit {digit}."
    if wrong := sum(a != b for a, b in zip(own, right, strict=True)):
        words = "1 word is" if wrong == 1 else f"{wrong} words are"
        caption += f" In the model's own reply, {words} not the solver's (✗)."
    elif reply is not None:
        caption += " The model writes the right reply to this one."
    board = _board(shown, digit - 1)
    return Example(board, in_lines(right), in_lines(own) if wrong else None, caption)


def _blocker_head(shown: RotatedAttention, case: CaseRecord | None) -> tuple[int, int]:
    """Return the head that loses the blocker in this case, or else that looks most at it here."""
    if case and (shift := case.get("attention")) and loses_attention(shift["blocker"]):
        return shift["blocker"]["layer"], shift["blocker"]["head"]
    seen = shown.by_role()[:, :, shown.role_names.index("blocker")].mean(axis=-1)
    return divmod(int(seen.argmax()), seen.shape[1])


def _answer(label: str, no_minus_yes: float, truth: bool) -> str:
    says_yes = no_minus_yes < 0
    return f"{label}: {'yes' if says_yes else 'no'} {'✓' if says_yes == truth else '✗'}"


def rotations(shown: RotatedAttention, case: CaseRecord | None) -> Rotations | None:
    """Return the paper's Figure 2 for one head, if digits are held out and a head has one to show.

    Many models judge a cell with no head that looks at the blocker.
    """
    if shown.without_blocker is None or not shown.held_out_digits:
        return None
    layer, head = _blocker_head(shown, case)
    is_blocker = shown.key_roles[:, :N_CELLS] == shown.role_names.index("blocker")
    shades = shown.on_cells(layer, head)
    shares = dict(
        zip(shown.digits.tolist(), (shades * is_blocker).sum(axis=1).tolist(), strict=True)
    )
    boards = [
        _board(
            shown,
            index,
            title=f"Digit {digit}, {'held out' if digit in shown.held_out_digits else 'trained'}",
            shades=shades[index].tolist(),
            notes=[
                f"blocker: {rate(share, 0)}",
                _answer("with it", shown.logit_difference[index], shown.truth[index]),
                _answer("without it", shown.without_blocker[index], True),
            ],
        )
        for index, (digit, share) in enumerate(shares.items())
    ]
    trained = [share for digit, share in shares.items() if digit not in shown.held_out_digits]
    if max(trained) < NOTABLE_ATTENTION:
        return None
    span = " to ".join(dict.fromkeys(rate(each(trained), 0) for each in (min, max)))
    held_out = [f"{rate(shares[digit], 0)} for digit {digit}" for digit in shown.held_out_digits]
    return Rotations(
        boards,
        f"The example with its digits relabelled in six ways, as in the paper's Figure 2. The "
        f"deeper the blue, the more attention L{layer}H{head} gives a cell from the read-out. In "
        f"this one problem the blocker gets {span} for trained digits, against "
        f"{and_list(held_out)}. Under each board are that share, and the model's yes or no for "
        "the queried cell with the blocker and without it. For these the model was fed the right "
        "text up to the read-out, so a tick does not mean that its own reply is right.",
    )


def _looks_most_at(prompt: PromptAttention) -> str:
    place = favourite(prompt)
    if isinstance(place, int):
        return f"word {place} ({rate(prompt['attention'][place], 0)})"
    if place == "the grid":
        return f"the grid ({rate(prompt['on_grid'], 0)})"
    return f"the later words ({rate(prompt['on_reply'], 0)})"


def _name(prompt: PromptAttention) -> str:
    return prompt["name"] if prompt["name"].istitle() else prompt["name"].lower()


def mechanism_caption(found: Mechanism) -> str:
    """Say how to read the picture of one head's attention to each prompt, and what it shows."""
    source = describe_role(found["role"])
    if found["role"] == "readout":
        source += ", the word just before a line's yes or no"
    first, second = found["prompts"]
    places = [f"{_looks_most_at(prompt)} in the {_name(prompt)}" for prompt in (first, second)]
    at = favourite(first)
    differs = ""
    if (
        isinstance(at, int)
        and at == favourite(second)
        and first["words"][at] != second["words"][at]
    ):
        differs = ", and that word differs"
    return (
        f"Where {found['head']} looks from {source}. Each word has its position above it, and "
        f"below it the head's mean attention over {found['n']} problems. It looks most at "
        f"{and_list(places)}{differs}. The words are those of one pair of problems, and the board "
        "is that of the second."
    )
