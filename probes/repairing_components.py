"""Experiment 4. Which components, and which paths, repair a Hidden Single from a Naked Single?

`localise` chooses and confirms the components, and weighs the four hypotheses. For paths the donor
is the twin without the blocker, so any rise in "no" is a repair and not a copied answer.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import run_on_each
from findings import Findings, Model

import sudoku_interp as si

PATHS = 3
SHARES = ("recovery", "leakage", "recovery_on_all_lines", "loss_in_reverse")


def add_case(found: Findings, case: dict[str, Any]) -> None:
    digit, repair = case["digit"], case.get("repair") or {}
    found.estimate("accuracy", "whole sequence", digit, case["whole_sequence"])
    found.add("fails", case.get("verdict", "no failure"), digit, case["fails"])
    if repair.get("recovery"):
        found.estimate("gap", "logits", digit, repair["gap"])
        for share in SHARES:
            found.estimate("together", share, digit, repair[share])
        found.add("together", "random sets beaten", digit, repair["random_sets"]["beaten"])
        for part in repair["components"]:
            found.estimate("alone", part["name"], digit, part["alone"])
    for row in case.get("hypotheses") or []:
        found.estimate("hypothesis", row["hypothesis"], digit, row["share"])


def add_paths(found: Findings, model: Model, digit: int, n: int, seed: int) -> None:
    def pairs(part: int) -> si.Pairs:
        twins = si.make_twins(n, seed=(seed, part)).with_digit(digit)
        return si.Pairs(found.naked(twins).free, twins.blocked)

    senders = si.make_sites(model, ["candidate", "question", "readout"], "z")
    estimate = si.attribute_paths(model, pairs(0), senders)
    for index in np.argsort(-estimate.effect.mean(axis=1))[:PATHS]:
        ends = si.Site(**estimate.senders[index]), si.Site(**estimate.receivers[index])
        (row,) = si.patch_paths(model, pairs(1), *ends).to_frame().to_dict("records")
        found.column("path, logits", f"{ends[0]} > {ends[1]}", digit, row, "effect")


def measure(model: Model, out: Path, n: int = 32, sample_seed: int = 0) -> pd.DataFrame:
    found = Findings(model)
    diagnosis = si.localise(model, n_twins=n, sample_seed=sample_seed)
    diagnosis.save(out / "report", overwrite=True)
    for case in diagnosis.report["cases"]:
        add_case(found, case)
        if case["falls"]:
            add_paths(found, model, case["digit"], n, sample_seed)
    found.draw(out / "components.png", omit="fails")
    return found.frame()


if __name__ == "__main__":
    run_on_each(measure)
