"""Install the last commit into a clean environment outside the checkout, and diagnose a model.

It is installed twice: as a wheel alone, and from a clone with the data package. This needs a
package index.
"""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
MOST_BYTES = 40_000_000


def main() -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        venv.create(folder / "env", with_pip=True)
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

        def run(program: str, *arguments: str | Path, check: bool = True) -> str:
            command = [folder / "env" / "bin" / program, *arguments]
            done = subprocess.run(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True)
            if check and done.returncode:
                sys.exit(done.stderr)
            return done.stderr

        def fails(out: str, *model: str) -> bool:
            run("sudoku-interp", "localise", *model, "--twins", "2", "--out", out)
            if "si-explorer" not in (folder / out / "report.html").read_text("utf-8"):
                sys.exit(f"the report {out} has no explorer.")
            report = json.loads((folder / out / "report.json").read_text("utf-8"))
            return any(case["fails"] for case in report["cases"])

        clone = folder / "clone"
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        install = ("install", "--quiet", "--no-compile", "-c", str(ROOT / "constraints.txt"))
        run("pip", *install, "torch")
        run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, clone)
        (wheel,) = folder.glob("*.whl")
        if (size := wheel.stat().st_size) >= MOST_BYTES:
            sys.exit(f"the wheel has {size:,} bytes, and must stay under {MOST_BYTES:,}.")
        for name, sources in (("wheel", [wheel]), ("clone", [clone, clone / "models"])):
            run("pip", *install, *sources)
            if not fails(f"{name}-unpadded") or fails(
                f"{name}-padded", "digits-padded", "--seed=3"
            ):
                sys.exit(f"from the {name}, the default model must fail and its padded twin pass.")
            said = run(
                "sudoku-interp", "evaluate", "all-direct", "--problems=2", check=name == "clone"
            )
            if ("pip install ./models" in said) != (name == "wheel"):
                sys.exit(f"from the {name}, a model of the data package gave: {said}")
            run("pip", "uninstall", "--quiet", "--yes", "sudoku-interp")
        print(f"Both installs run localise. The wheel is {size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
