"""Models whose weights are set by construction, so that a method can be checked against the truth.

In layer 0, heads 0 to 5 fetch the candidate digit, the line's row number, the goal's row, its
column, the house and the task. The MLP notes the position and lists the goal's housemates. In layer
1, head 0 looks for a blocker, head 1 at whether the queried cell is filled, and head 2 for an
earlier yes. The MLP writes the next word.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, Literal, get_args

import numpy as np
import torch
from jaxtyping import Float
from scipy.optimize import linprog

from sudoku_interp.errors import check_choice
from sudoku_interp.extras import planted_parts as parts
from sudoku_interp.extras.planted_parts import WIDTH, Neuron, Weights, waves_at
from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.model.devices import Device, resolve_device
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.model.modes import seeded
from sudoku_interp.storage.checkpoints import Provenance
from sudoku_interp.sudoku.geometry import COLUMN_OF, HOUSEMATES, HOUSES, ROW_OF
from sudoku_interp.tasks.conditions import CONDITIONS
from sudoku_interp.tasks.experience import Experience
from sudoku_interp.tasks.formats import HIDDEN_SINGLE, naked_single_format
from sudoku_interp.tasks.vocabulary import WORDS, word_id

Fault = Literal["addressing", "transport", "matching", "context"]

_CONDITION = CONDITIONS["digits-unpadded"]
_NAKED, _SIX = naked_single_format(5, "unpadded"), range(6)
_HELD_OUT = [digit - 1 for digit in _CONDITION.split.held_out_digits]
#: What the digit head's key gives to the digit's position in each task.
_AT_NAKED, _AT_HIDDEN = 5, 2


def planted_model(
    fault: Fault | None = "addressing", *, device: Device = None
) -> HookedSudokuTransformer:
    """Return a two-layer model that fails on held-out Hidden Singles for one known reason.

    It is right on trained digits and on every Naked Single, and it does not do Full Houses. L0H0
    fetches the digit, L0H1 the row and L0H5 the task, and L1H0 looks for a blocker. With a held-out
    digit in a Hidden Single, each `fault` does this:

    - "addressing": L0H0 attends to `<SOS>` and not to the digit.
    - "transport": L0H0 attends to the digit, but its value there is empty.
    - "matching": L1H0 cannot match the digit. Naked Singles have their own head, L1H3, which can.
    - "context": a neuron of the first MLP erases the digit when it sees the task word.
    - None: nothing, so the model generalises.
    """
    check_choice("fault", fault, (*get_args(Fault), None))
    sizes: dict[str, Any] = {"d_model": WIDTH, "n_heads": 6, "d_head": parts.D_HEAD, "d_mlp": 160}
    config = SudokuConfig(**sizes, n_layers=2, norm="pre", final_norm=False, device="cpu")
    with seeded(0):
        model = HookedSudokuTransformer(config).eval()
    weights = Weights({name: tuple(w.shape) for name, w in model.state_dict().items()})
    _embed(weights)
    _fetch_digit(weights, fault)
    _fetch_places(weights)
    _search(weights, fault)
    weights.neurons(0, _note(weights, fault))
    weights.neurons(1, _speak(weights))
    for word in WORDS:
        weights.values["unembed.W_U"][:, word_id(word)] = 5 * weights.read("say", word)
    for name, weight in weights.values.items():
        if name.endswith((".ln1.w", ".ln2.w")):
            weight += parts.ANCHOR * (2 / WIDTH) ** 0.5
    model.load_state_dict({name: torch.tensor(w) for name, w in weights.values.items()})
    edits = [f"set by construction, with {f'a fault in {fault}' if fault else 'no fault'}"]
    known = Experience((HIDDEN_SINGLE, _NAKED), _CONDITION.split)
    record = _CONDITION, {"name": "planted"}, 0, 0, "float32"
    model.provenance = Provenance(*record, edits=edits, experience=known)
    return model.to(resolve_device(device))


def _embed(weights: Weights) -> None:
    table = weights.values["embed.W_E"]
    table[:, -2:] = parts.ANCHOR, -parts.ANCHOR
    for word in WORDS:
        table[word_id(word)] += weights.write("word", word)
    for i in _SIX:
        table[1 + i] += weights.write("digit", i)
        weights.values["embed.W_row"][i] = weights.write("row", i)[: WIDTH // 2]
        weights.values["embed.W_column"][i] = weights.write("column", i)[WIDTH // 2 :]


def _numerals(weights: Weights) -> list[parts.Vector]:
    return [weights.read("word", str(i + 1)) for i in _SIX]


def _digit_key() -> Float[np.ndarray, "wave"]:
    """Return a small key that favours the digit's two positions over every other numeral's."""
    places = np.array([waves_at(at) for at in range(40)])
    forms = (_NAKED, HIDDEN_SINGLE)
    wanted = [form.position("candidate") for form in forms]
    open_slots = {at for form in forms for at, (_, word) in enumerate(form.slots) if word is None}
    rivals = sorted(open_slots - set(wanted))
    both = np.hstack([places, -places])
    limits = both[rivals], np.zeros(len(rivals)), both[wanted], [_AT_NAKED, _AT_HIDDEN]
    found: Any = linprog(np.ones(both.shape[1]), *limits)
    return np.subtract(*found.x.reshape(2, -1))


def _fetch_digit(weights: Weights, fault: Fault | None) -> None:
    key = _digit_key()
    values = _numerals(weights)
    place = key @ parts.wave_readers()
    any_numeral = sum(values)
    score = place + 100 * any_numeral + (101 - key @ waves_at(0)) * weights.read("word", "<SOS>")
    for i in _HELD_OUT:
        if fault == "addressing":
            score = score - 2 * values[i]
        if fault == "transport":
            values[i] = values[i] + (place - _AT_NAKED * any_numeral) / (_AT_NAKED - _AT_HIDDEN)
    weights.head(0, 0, [(1, score)], [(values[i], weights.write("wanted", i)) for i in _SIX])


def _fetch_places(weights: Weights) -> None:
    waves = parts.wave_readers()
    turn = parts.angles(-2)[:, None]
    sines = waves[0::2]
    cosines = waves[1::2]
    two_back = [
        *zip(np.cos(turn) * sines + np.sin(turn) * cosines, sines, strict=True),
        *zip(np.cos(turn) * cosines - np.sin(turn) * sines, cosines, strict=True),
    ]
    numerals = [(str(i + 1), i) for i in _SIX]
    words = [[(word, word) for word in each] for each in (HOUSES, ("hidden_single", "digit"))]
    roles = ("asked row", "goal_row", "goal_column", "house", "task")
    for head, (role, names) in enumerate(zip(roles, [numerals] * 3 + words, strict=True), 1):
        terms = two_back if head == 1 else [(1, waves_at(HIDDEN_SINGLE.position(role)) @ waves)]
        copies = [(weights.read("word", word), weights.write(role, name)) for word, name in names]
        weights.head(0, head, terms, copies)


def _search(weights: Weights, fault: Fault | None) -> None:
    read = weights.read
    write = weights.write
    rows, columns, asked_rows = ([read(n, i) for i in _SIX] for n in ("row", "column", "asked row"))
    asked_columns = _numerals(weights)
    same = [*zip(asked_rows, rows, strict=True), *zip(asked_columns, columns, strict=True)]
    near = [
        (sum(asked[i : i + size]) / 2, sum(own[i : i + size]))
        for asked, own, size in ((asked_rows, rows, 2), (asked_columns, columns, 3))
        for i in range(0, 6, size)
    ]
    sink = read("word", "<SOS>")
    yes = read("word", "yes")
    filled = sum(read("digit", i) for i in _SIX)
    is_naked = read("task", "digit")

    def finder(head: int, digits: list[int], *idle: tuple[Any, Any]) -> None:
        # A peer scores 1 or more on place, and any other cell a half at most.
        match = [(4 * read("wanted", i), read("digit", i)) for i in digits]
        weights.head(1, head, [*same, *near, *match, *idle], [(filled, write("blocked"))])

    if fault == "matching":
        finder(0, [i for i in _SIX if i not in _HELD_OUT], (4.75, sink), (10 * is_naked, sink))
        finder(3, list(_SIX), (14.75, sink), (-10 * is_naked, sink))
    else:
        finder(0, list(_SIX), (4.75, sink))
    weights.head(1, 1, same, [(filled, write("filled"))])
    weights.head(1, 2, [(1, yes)], [(yes, write("any yes"))])


def _note(weights: Weights, fault: Fault | None) -> Iterator[Neuron]:
    read = weights.read
    write = weights.write
    waves = parts.wave_readers()
    for position in range(39):
        yield 2 * waves_at(position) @ waves, 1 - 2 * parts.WAVES, write("at", position)
    for house, goal in product(range(3), range(36)):
        facts = {"house": HOUSES[house], "goal_row": ROW_OF[goal], "goal_column": COLUMN_OF[goal]}
        mates = [
            write("mate", line, part, of[cell])
            for line, cell in enumerate(HOUSEMATES[house, goal])
            for part, of in (("row", ROW_OF), ("readout", COLUMN_OF))
        ]
        yield sum(read(*fact) for fact in facts.items()), -2, sum(mates)
    for i in _HELD_OUT if fault == "context" else ():
        yield read("wanted", i) + read("task", "hidden_single"), -1, -write("wanted", i)


def _speak(weights: Weights) -> Iterator[Neuron]:
    """Each neuron fires when the time for a word has come, and perhaps one more fact holds."""
    read = weights.read
    yes = weights.write("say", "yes")
    no = weights.write("say", "no")

    def verdict(now: Any, reason: Any) -> list[Neuron]:
        return [(now, -7, yes), (now + reason, -8, 2 * no)]

    # Only at a read-out are both this word and the one two back numerals, in either task.
    is_readout = 4 * (sum(_numerals(weights)) + sum(read("asked row", i) for i in _SIX))
    yield from verdict(is_readout, read("blocked") + read("filled"))
    for form, task in ((HIDDEN_SINGLE, "hidden_single"), (_NAKED, "digit")):
        for position in np.flatnonzero(form.generated):
            role, word = form.slots[position]
            before = read("at", position - 1)
            now = 4 * (before + read("task", task))
            line, _, part = role.rpartition(".")
            if part == "solution":
                yield from verdict(now, read("any yes"))
            elif word:
                yield now, -7, weights.write("say", word)
            elif part != "answer":
                for i in _SIX:
                    mate = read("mate", int(line[-1]) - 1, part, i)
                    yield now + mate, -8, weights.write("say", str(i + 1))
