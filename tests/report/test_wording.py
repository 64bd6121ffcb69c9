"""The words for numbers."""

from sudoku_interp.report.wording import rate


def test_only_a_perfect_score_reads_100():
    assert [rate(x) for x in (1, 0.9995, 0.442, -0.0001, 1.2)] == [
        "100.0%",
        "99.9%",
        "44.2%",
        "0.0%",
        "120.0%",
    ]
