from pathlib import Path

import pandas as pd
import pytest

import sudoku_interp as si

ROWS = [
    {"job": f"{seed}-{width}", "condition": "$a$", "seed": seed, "width": width, "set": name}
    | {"part": "all", "final_answer": (seed + width / 8) * (name == "held_out")}
    for seed in (1, 2, 3)
    for width in (8, 80)
    for name in ("within", "held_out")
]
RESULT = si.SweepResult(pd.DataFrame(ROWS), Path(), [], [], {})


def intervals(figure):
    bars = [marks for marks in figure.axes[0].collections if hasattr(marks, "get_segments")]
    return [end for bar in bars for end in bar.get_segments()[0][:, 1]]


def test_each_point_has_student_s_interval_over_its_seeds():
    half = 4.3027 / 3**0.5
    expected = pytest.approx([3 - half, 3 + half, 12 - half, 12 + half], abs=1e-3)
    assert intervals(RESULT.plot(by="width")) == expected
    assert intervals(RESULT.plot(x="width")) == expected
    assert intervals(RESULT.plot(width=8, set="within")) == [0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "one model has 2 rows for one point, which differ in width"),
        ({"y": "final_anser"}, "final_answer"),
        ({"width": 9}, "value of width"),
        ({"y": "job", "by": "width"}, "no numbers"),
    ],
)
def test_a_plot_that_would_mislead_is_refused(options, message):
    with pytest.raises(si.InputError, match=message):
        RESULT.plot(**options)
