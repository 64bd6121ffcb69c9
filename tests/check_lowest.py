"""Run a sample of the tests with each dependency at the lowest version that we declare.

Those versions go in a scratch folder, ahead of the environment's own. `make gpu-rehearsal` covers
the lowest torch, which is too large a download for this. It needs a package index.
"""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
TESTS = (
    "cli",
    "sudoku",
    "test_properties.py",
    "methods/test_plots.py",
    "report/test_narrator.py",
)
#: Each pydantic runs only with its own core, and each Numba with its own LLVM and some NumPys.
#: pip picks those if it may add dependencies.
PAIRED = ("pydantic=", "numba=", "numpy=")


def main() -> None:
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest = [re.sub(r">=([^,]+).*", r"==\1", each) for each in declared]
    with TemporaryDirectory() as folder:
        install = ["pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
        wanted = [each for each in lowest if not each.startswith(("torch=", *PAIRED))]
        # The oldest pandas needs these two, and the newest does not.
        subprocess.run([sys.executable, "-m", *install, *wanted, "pytz", "tzdata"], check=True)
        paired = [each for each in lowest if each.startswith(PAIRED)]
        with_dependencies = [word for word in install if word != "--no-deps"]
        subprocess.run([sys.executable, "-m", *with_dependencies, *paired], check=True)
        tests = ["pytest", "-q", "-m", "not slow", *(ROOT / "tests" / name for name in TESTS)]
        env = {**os.environ, "PYTHONPATH": folder}
        sys.exit(subprocess.run([sys.executable, "-m", *tests], env=env).returncode)


if __name__ == "__main__":
    main()
