"""Token ids: a cell's content (0 is empty) and then the words. Checkpoints rely on the order."""

from collections.abc import Iterable, Sequence

from sudoku_interp.errors import unknown
from sudoku_interp.sudoku.geometry import DIGITS, N_CELLS, SIZE, cell_at

FIRST_WORD = SIZE + 1
WORDS = (
    *("<PAD>", "<SOS>", "<EOS>", "hidden_single", "full_house", "goal_cell", "house_type"),
    *("row", "column", "box", "digit", "can_contain", "is_filled", "solution", "yes", "no"),
    *map(str, DIGITS),
)
D_VOCAB = FIRST_WORD + len(WORDS)
#: The longest text: a Hidden Single with its five lines.
MAX_TEXT = 40

_IDS = {word: FIRST_WORD + index for index, word in enumerate(WORDS)}


def word_id(word: str, new_words: Sequence[str] = ()) -> int:
    """Return a word's id. A model's or a task's `new_words` follow the built-in ones."""
    if word in new_words:
        return D_VOCAB + new_words.index(word)
    if word not in _IDS:
        raise unknown("word", word, (*WORDS, *new_words))
    return _IDS[word]


def to_words(ids: Iterable[int], new_words: Sequence[str] = ()) -> list[str]:
    words = dict(enumerate((*(f"<cell {i}>" for i in range(FIRST_WORD)), *WORDS, *new_words)))
    return [words.get(i, f"<word {i}>") for i in ids]


def token_labels(ids: Sequence[int], new_words: Sequence[str] = ()) -> list[str]:
    """Return labels for a whole sequence: "r2c1=3" for each cell, then the words."""
    cells = ["r{}c{}={}".format(*cell_at(i), ids[i] or ".") for i in range(N_CELLS)]
    return cells + to_words(ids[N_CELLS:], new_words)


def text_lines(text: str) -> list[str]:
    """Break a text into lines as the paper's tables do."""
    openers = ("goal_cell", "house_type", "digit", "can_contain", "is_filled", "solution", "row")
    lines: list[str] = []
    for word in text.split():
        continues_prompt = word == "row" and lines[-1:] in (["goal_cell"], ["house_type"])
        ends_list = word == "<EOS>" and bool(lines) and not lines[-1].startswith("solution")
        if not lines or ends_list or (word in openers and not continues_prompt):
            lines.append(word)
        else:
            lines[-1] += f" {word}"
    return lines


PAD, EOS, YES, NO = map(word_id, ("<PAD>", "<EOS>", "yes", "no"))
#: Add a number from 1 to 6 to get its id, whether it is a row, a column or a digit.
NUMERAL = word_id("1") - 1
