"""Experiment 1. What does the failure look like?

Every digit gets the same problems. A line is marked given the right text before it.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import run_on_each
from findings import DIGITS, Findings, Model

import sudoku_interp as si

#: A head is listed if it gives a role this much attention for some digit.
LISTED = 0.15


def wrong_lines(model: Model, problems: si.Problems) -> np.ndarray:
    at = torch.as_tensor(36 + problems.format.line_positions("readout"))
    with torch.no_grad():
        parts = model.to_tokens(problems).split(128)
        wrong = [model(part)[:, at].argmax(dim=-1) != part[:, at + 1] for part in parts]
    return torch.cat(wrong).cpu().numpy()


def kinds_of_line(problems: si.Problems) -> dict[str, np.ndarray]:
    rows, columns = np.divmod(np.arange(36), 6)
    houses = {"row": rows, "column": columns, "box": rows // 2 * 2 + columns // 3}
    copies = (problems.grids == problems.digits[:, None])[:, None]
    blocked = {
        name: ((of == of[problems.cells][..., None]) & copies).any(axis=2) & problems.empty
        for name, of in houses.items()
    }
    alone = np.sum(list(blocked.values()), axis=0) == 1
    return {
        **{f"line {i + 1}": np.broadcast_to(np.arange(5) == i, alone.shape) for i in range(5)},
        "filled cell": ~problems.empty,
        "open cell": problems.line_answers,
        **{f"blocked in its {name} only": flags & alone for name, flags in blocked.items()},
    }


def measure(model: Model, out: Path, n: int = 300, sample_seed: int = 0) -> pd.DataFrame:
    found = Findings(model)
    problems = si.hidden_singles(n, seed=sample_seed)
    twins = si.make_twins(n, line=None, seed=sample_seed)
    looks = {}
    for digit in DIGITS:
        rotated = problems.with_digit(digit)
        wrong = wrong_lines(model, rotated)
        for kind, flags in kinds_of_line(rotated).items():
            found.share("wrong lines", kind, digit, wrong[flags].sum(), flags.sum())
        result = si.attention_patterns(model, twins.with_digit(digit))
        for layer in range(model.cfg.n_layers):
            values = result.on_blockers(layer)
            found.mean("most attention to the blocker", f"layer {layer}", digit, values)
        looks[digit] = result.to_frame().assign(digit=digit)
    every = pd.concat(looks.values()).query("to in ('blocker', 'candidate')")
    listed = every.groupby(["layer", "head", "to"])["attention"].transform("max") >= LISTED
    for row in every[listed.to_numpy()].sort_values(["layer", "head"]).to_dict("records"):
        head = f"L{row['layer']}H{row['head']}"
        numbers = row["attention"], row["low"], row["high"]
        found.add(f"attention to the {row['to']}", head, row["digit"], *numbers)
    found.draw(out / "failure.png")
    si.figure_2(model, twins[0]).plot().savefig(out / "figure-2.png")
    return found.frame()


if __name__ == "__main__":
    run_on_each(measure)
