import cause
import pandas as pd


def test_one_seed_of_two_recipes_gives_two_cases():
    rows = [
        {"job": f"{name}{probe}-digits-unpadded-seed0", "probe": probe, "seed": 0, "digit": 4}
        | {"condition": "digits-unpadded", "measure": measure, "about": about, "value": value}
        | {"low": value, "high": value}
        for name, value in (("", 0.25), ("fast-1-", 0.75))
        for probe, measure, about in (
            ("components.measure", "fails", "localised"),
            ("components.measure", "accuracy", "whole sequence"),
            ("route.measure", "fetcher's attention, Hidden Single", "L0H0 at readout"),
        )
    ]
    found = cause.cases(pd.DataFrame(rows))
    assert found[["run", "accuracy", "fetcher_hidden"]].to_numpy().tolist() == [
        ["digits-unpadded-seed0", 0.25, 0.25],
        ["fast-1-digits-unpadded-seed0", 0.75, 0.75],
    ]
