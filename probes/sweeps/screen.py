"""The design of the screen: which readings of the paper each pilot run takes.

    python probes/sweeps/screen.py    # writes probes/sweeps/screen.toml

It is the first 96 runs of a fractional factorial of 128. Run numbers count from 0, and a factor
takes its other reading in the runs whose number has an odd count of ones under the factor's mask.
The lowest two bits choose the condition. docs/screen.md says what the design can tell apart.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

N_RUNS, FIRST_SEED = 96, 200
CONDITIONS = ("digits-unpadded", "digits-padded", "digits-alibi", "digits-srl")
#: The screen does not train this condition, but the reading that it picks is confirmed on it too.
COLUMNS = "columns-simultaneous"


class Factor(NamedTuple):
    mask: int
    label: str
    #: The settings of the other reading, for each condition that has one.
    settings: dict[str, dict[str, Any]]


def _everywhere(**settings: Any) -> dict[str, dict[str, Any]]:
    return dict.fromkeys((*CONDITIONS, COLUMNS), settings)


FACTORS = {
    "own_digits": Factor(
        0b1001000, "the digit has its own embedding", _everywhere(own_digits=True)
    ),
    "question": Factor(
        0b0001100, "the question word is supplied", _everywhere(question_supplied=True)
    ),
    "scheme": Factor(
        0b0010110,
        "ALiBi covers the grid; labels are learned",
        {
            "digits-alibi": {"positions": "alibi-whole", "alibi_scale": 1.0},
            "digits-srl": {"positions": "srl-learned"},
        },
    ),
    "small_words": Factor(0b0000101, "word embeddings start small", _everywhere(word_scale=0.3)),
    "mask": Factor(0b0100111, "the grid sees the prompt", _everywhere(grid_sees_prompt=True)),
    "strict": Factor(0b1101001, "training pairs are strict", _everywhere(strict=True)),
    "even_grids": Factor(0b1011010, "training grids are even", _everywhere(clumping=0)),
    "own_grids": Factor(0b1111011, "each task has its own grids", _everywhere(shared_grids=False)),
    "wrong_digits": Factor(
        0b0011101, "Full Houses ask about wrong digits", _everywhere(wrong_digit_share=0.5)
    ),
    "dropout": Factor(0b0101111, "dropout is 0.1", _everywhere(dropout=0.1)),
}


def condition_of(run: int) -> str:
    return CONDITIONS[run % len(CONDITIONS)]


def levels(run: int) -> dict[str, bool]:
    """Return, for each factor, whether this run takes its other reading."""
    return {name: (run & factor.mask).bit_count() % 2 == 1 for name, factor in FACTORS.items()}


def trial_table(name: str, condition: str, seeds: int | list[int], others: Iterable[str]) -> str:
    """Return a sweep file's table for trials that take the other reading of these factors."""
    settings = dict[str, Any]()
    for factor in others:
        settings |= FACTORS[factor].settings.get(condition, {})
    changes = ", ".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())
    return (
        f'[[train]]\nname = "{name}"\nrecipe = "fast-2"\npool = "validation"\n'
        f'conditions = "{condition}"\nseeds = {seeds}\nset = {{{changes}}}\n'
    )


def sweep_file() -> str:
    tables = ['# Written by screen.py, which holds the design.\nout = "../results/screen"\n']
    for run in range(N_RUNS):
        others = [name for name, other in levels(run).items() if other]
        tables.append(trial_table(f"{run:03d}", condition_of(run), FIRST_SEED + run, others))
    return "\n".join(tables)


if __name__ == "__main__":
    Path(__file__).with_suffix(".toml").write_text(sweep_file())
