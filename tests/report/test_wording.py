"""The words for numbers and roles."""

import sudoku_interp as si
from sudoku_interp.report.wording import label_role, rate
from sudoku_interp.tasks.roles import role_names


def test_only_a_perfect_score_reads_100():
    assert [rate(x) for x in (1, 0.9995, 0.442, -0.0001, 1.2)] == [
        "100.0%",
        "99.9%",
        "44.2%",
        "0.0%",
        "120.0%",
    ]


def test_no_two_roles_share_a_label_on_an_axis():
    roles = set(role_names(si.hidden_singles(1).format))
    assert len({label_role(role) for role in roles}) == len(roles)
    assert label_role("line2.readout") == "line 2 read-out"
