import time

from gpu import run_parts


def test_parts_are_cut_off_retried_and_not_repeated(tmp_path):
    parts = {
        "good": ["-c", "print('ran')"],
        "bad": ["-c", "print('ran'); raise SystemExit(1)"],
        "long": ["-c", "import time; time.sleep(600)"],
        "late": ["-c", "print('ran')"],
    }
    run_parts({name: parts[name] for name in ("good", "bad")}, tmp_path, time.monotonic() + 600)
    run_parts({name: parts[name] for name in ("good", "bad")}, tmp_path, time.monotonic() + 600)
    del parts["bad"]
    summary = run_parts(parts, tmp_path, time.monotonic() + 0.5)
    assert [part["outcome"] for part in summary.values()] == ["passed", *["out of time"] * 2]
    assert (tmp_path / "good.log").read_text() == "ran\n"
    assert (tmp_path / "bad.log").read_text() == "ran\nran\n"
    assert not (tmp_path / "late.log").exists()
