"""Experiment 6, continued. Does a condition fare as it does for the reason that was predicted?

A reply can fail at its first word, by asking a Full House's question, or later, in its lines. Here
the two are marked apart, each given the right text before it. Every digit gets the same problems.
"""

from pathlib import Path

import pandas as pd
import torch
from common import run_on_each
from failure_shape import wrong_lines
from findings import DIGITS, Findings, Model
from training_course import find_fetcher

import sudoku_interp as si


def right_questions(model: Model, problems: si.Problems) -> int:
    at = 36 + problems.format.position("question")
    with torch.no_grad():
        parts = model.to_tokens(problems).split(128)
        return sum(int((model(p[:, :at])[:, -1].argmax(dim=-1) == p[:, at]).sum()) for p in parts)


def measure(model: Model, out: Path, n: int = 200, sample_seed: int = 0) -> pd.DataFrame:
    found = Findings(model)
    problems = si.hidden_singles(n, seed=sample_seed)
    twins = si.make_twins(max(2, n // 6), line=None, seed=sample_seed)
    for digit in DIGITS:
        rotated, hidden = problems.with_digit(digit), twins.with_digit(digit)
        found.share("right", "the question word", digit, right_questions(model, rotated), n)
        found.share(
            "right", "all five lines", digit, n - wrong_lines(model, rotated).any(1).sum(), n
        )
        if digit in found.held_out:
            naked = found.naked(hidden)
            fetcher = find_fetcher(model, naked)
            for task, side in (("Naked Single", naked), ("Hidden Single", hidden)):
                share = fetcher.attention(model, side)
                found.add(f"fetcher's attention, {task}", str(fetcher), digit, share)
    found.draw(out / "reasons.png")
    return found.frame()


if __name__ == "__main__":
    run_on_each(measure)
