"""A two-layer model whose weights are set by construction, with a fault that can be switched off.

Layer 0: one head each fetches the candidate digit, the line's row number, the goal's row, column
and house, and the task. Its MLP notes the position and lists the goal's housemates.
Layer 1: one head looks for a blocker, one at whether the queried cell is filled, and one for an
earlier yes. Its MLP writes the next word.

The fault is in the digit head's keys: a held-out digit still outscores <SOS> where a Naked Single
has it, but not where a Hidden Single does. The model does not do Full Houses.
"""

from itertools import product

import numpy as np
import torch

import sudoku_interp as si
from sudoku_interp.storage.checkpoints import Provenance
from sudoku_interp.sudoku.geometry import COLUMN_OF, HOUSEMATES, HOUSES, ROW_OF
from sudoku_interp.tasks.formats import HIDDEN_SINGLE, naked_single_format
from sudoku_interp.tasks.vocabulary import WORDS, word_id

DIGIT_HEAD, ROW_HEAD = si.Site("z", 0, "readout", 0), si.Site("z", 0, "readout", 1)
BLOCKER_HEAD, DECIDER = si.Site("z", 1, "readout", 0), si.Site("mlp_out", 1, "readout")

WIDTH, D_HEAD, WAVES, SIX = 256, 24, 11, range(6)
#: A feature's size dwarfs the sinusoids that share its axis. A constant pair dwarfs the features
#: in turn, so that every norm divides by the same number.
UNIT, ANCHOR, SHARP = 1e4, 1e7, 40.0
NAKED = naked_single_format(5, "unpadded")


class Axes:
    """A stream axis for each named feature. The first axes are left to the sinusoids."""

    def __init__(self):
        self.index = {("row", i): 40 + i for i in SIX} | {("column", i): 128 + i for i in SIX}
        self.free = [axis for axis in range(46, WIDTH - 4) if axis not in self.index.values()]

    def write(self, *name):
        if name not in self.index:
            self.index[name] = self.free.pop(0)
        return UNIT * np.eye(WIDTH)[self.index[name]]

    def read(self, *name):
        return self._against_zero(self.write(*name) / UNIT**2)

    def waves(self):
        """Readers of the sines and cosines of the fastest frequencies."""
        return np.array([self._against_zero(row) for row in np.eye(WIDTH)[: 2 * WAVES]])

    @staticmethod
    def _against_zero(vector):
        """The slowest sine is all but zero, so its axis cancels the mean that a norm subtracts."""
        return vector - vector.sum() * np.eye(WIDTH)[-4]


def _angles(position):
    return position / 10_000 ** (np.arange(WAVES) * 2 / WIDTH)


def _waves_at(position):
    return np.column_stack([np.sin(_angles(position)), np.cos(_angles(position))]).ravel()


def planted_model(fault=True):
    sizes = {"d_model": WIDTH, "n_heads": 6, "d_head": D_HEAD, "d_mlp": 160, "n_layers": 2}
    config = si.SudokuConfig(**sizes, norm="pre", final_norm=False, device="cpu")
    model, condition = si.HookedSudokuTransformer(config).eval(), si.CONDITIONS["digits-unpadded"]
    model.provenance = Provenance(condition, {"name": "planted"}, 0, 0, "float32")
    weights = {name: np.zeros(weight.shape) for name, weight in model.state_dict().items()}
    axes = Axes()
    _embed(weights, axes)
    _fetch(weights, axes, condition.split.values if fault else ())
    _search(weights, axes)
    _neurons(weights, 0, _note(axes))
    _neurons(weights, 1, _speak(axes))
    for word in WORDS:
        weights["unembed.W_U"][:, word_id(word)] = 5 * axes.read("say", word)
    for name, weight in weights.items():
        if name.endswith((".ln1.w", ".ln2.w")):
            weight += ANCHOR * (2 / WIDTH) ** 0.5
    model.load_state_dict({name: torch.tensor(weight) for name, weight in weights.items()})
    return model


def _embed(weights, axes):
    table = weights["embed.W_E"]
    table[:, -2:] = ANCHOR, -ANCHOR
    for word in WORDS:
        table[word_id(word)] += axes.write("word", word)
    for i in SIX:
        table[1 + i] += axes.write("digit", i)
        weights["embed.W_row"][i] = axes.write("row", i)[: WIDTH // 2]
        weights["embed.W_column"][i] = axes.write("column", i)[WIDTH // 2 :]


def _head(weights, layer, head, terms, copies):
    """The score sums query times key over `terms`, where a number is a constant query."""
    own = {name: weights[f"blocks.{layer}.attn.{name}"][head] for name in ("W_Q", "b_Q", "W_K")}
    for slot, (query, key) in enumerate(terms):
        own["W_K"][:, slot] = key
        own["b_Q" if np.isscalar(query) else "W_Q"][..., slot] = query * SHARP * D_HEAD**0.5
    for slot, (source, target) in enumerate(copies):
        weights[f"blocks.{layer}.attn.W_V"][head, :, slot] = source
        weights[f"blocks.{layer}.attn.W_O"][head, slot] = target


def _fetch(weights, axes, unread):
    waves, numerals = axes.waves(), [axes.read("word", str(i + 1)) for i in SIX]

    def copy(name):
        return [(numerals[i], axes.write(name, i)) for i in SIX]

    def at(position):
        return [(1, _waves_at(position) @ waves)]

    # The key whose dot product with the sinusoids best tells the two places from all others.
    places = np.array([_waves_at(position) for position in range(40)])
    hidden, naked = (form.position("candidate") for form in (HIDDEN_SINGLE, NAKED))
    rivals = {
        position
        for form in (HIDDEN_SINGLE, NAKED)
        for position, (_, word) in enumerate(form.slots)
        if word is None
    } - {hidden, naked}
    key = _separating(places, naked, hidden, sorted(rivals))
    liking = 100 * sum(numerals) - 2 * sum(numerals[digit - 1] for digit in unread)
    sink = (101 - key @ places[0]) * axes.read("word", "<SOS>")
    _head(weights, 0, 0, [(1, key @ waves + liking + sink)], copy("wanted"))

    turn = _angles(-2)
    sines, cosines = waves[0::2], waves[1::2]
    back = [
        *zip(np.cos(turn)[:, None] * sines + np.sin(turn)[:, None] * cosines, sines, strict=True),
        *zip(np.cos(turn)[:, None] * cosines - np.sin(turn)[:, None] * sines, cosines, strict=True),
    ]
    _head(weights, 0, 1, back, copy("asked row"))
    for head, role in ((2, "goal_row"), (3, "goal_column")):
        _head(weights, 0, head, at(HIDDEN_SINGLE.position(role)), copy(role))
    for head, role, words in ((4, "house", HOUSES), (5, "task", ("hidden_single", "digit"))):
        copies = [(axes.read("word", word), axes.write(role, word)) for word in words]
        _head(weights, 0, head, at(HIDDEN_SINGLE.position(role)), copies)


def _separating(places, first, second, rivals):
    """A small key that scores 5 at `first`, 2 at `second`, and at most 0 at `rivals`."""
    from scipy.optimize import linprog

    both = np.hstack([places, -places])
    found = linprog(
        np.ones(both.shape[1]), both[rivals], np.zeros(len(rivals)), both[[first, second]], [5, 2]
    )
    return np.subtract(*found.x.reshape(2, -1))


def _search(weights, axes):
    rows, columns = ([axes.read(name, i) for i in SIX] for name in ("row", "column"))
    asked_rows = [axes.read("asked row", i) for i in SIX]
    asked_columns = [axes.read("word", str(i + 1)) for i in SIX]
    same = [*zip(asked_rows, rows, strict=True), *zip(asked_columns, columns, strict=True)]
    near = [
        (sum(asked[i : i + size]) / 2, sum(own[i : i + size]))
        for asked, own, size in ((asked_rows, rows, 2), (asked_columns, columns, 3))
        for i in range(0, 6, size)
    ]
    match = [(4 * axes.read("wanted", i), axes.read("digit", i)) for i in SIX]
    sink, yes = axes.read("word", "<SOS>"), axes.read("word", "yes")
    filled = sum(axes.read("digit", i) for i in SIX)
    # A peer scores 1 or more on place, and any other cell a half at most.
    _head(weights, 1, 0, [*same, *near, *match, (4.75, sink)], [(filled, axes.write("blocked"))])
    _head(weights, 1, 1, same, [(filled, axes.write("filled"))])
    _head(weights, 1, 2, [(1, yes)], [(yes, axes.write("any yes"))])


def _neurons(weights, layer, neurons):
    for index, (read, bias, write) in enumerate(neurons):
        for name, value in (("W_in", read), ("b_in", bias)):
            weights[f"blocks.{layer}.mlp.{name}"][..., index] = value
        weights[f"blocks.{layer}.mlp.W_out"][index] = write


def _note(axes):
    for position in range(39):
        yield 2 * _waves_at(position) @ axes.waves(), 1 - 2 * WAVES, axes.write("at", position)
    for house, goal in product(range(3), range(36)):
        facts = (
            ("house", HOUSES[house]),
            ("goal_row", ROW_OF[goal]),
            ("goal_column", COLUMN_OF[goal]),
        )
        mates = [
            axes.write("mate", line, part, of[cell])
            for line, cell in enumerate(HOUSEMATES[house, goal])
            for part, of in (("row", ROW_OF), ("readout", COLUMN_OF))
        ]
        yield sum(axes.read(*fact) for fact in facts), -2, sum(mates)


def _speak(axes):
    """Each neuron fires when a position, a task and perhaps one more fact all hold."""
    reasons = {
        "answer": axes.read("blocked") + axes.read("filled"),
        "solution": axes.read("any yes"),
    }
    yes, no = axes.write("say", "yes"), axes.write("say", "no")
    for form, task in ((HIDDEN_SINGLE, "hidden_single"), (NAKED, "digit")):
        for position in np.flatnonzero(form.generated):
            (role, word), now = form.slots[position], axes.read("at", position - 1)
            now, (line, _, part) = 4 * (now + axes.read("task", task)), role.rpartition(".")
            if part in reasons:
                yield now, -7, yes
                yield now + reasons[part], -8, 2 * no
            elif word:
                yield now, -7, axes.write("say", word)
            else:
                for i in SIX:
                    mate = axes.read("mate", int(line[-1]) - 1, part, i)
                    yield now + mate, -8, axes.write("say", str(i + 1))
