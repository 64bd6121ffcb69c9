"""Install the last commit into a clean environment outside the checkout, and diagnose a model.

It is installed twice: as a wheel, and from a local git URL. This needs a package index.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent
SOURCE = f"git+{ROOT.as_uri()}"


def main() -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        venv.create(folder / "env", with_pip=True)
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

        def run(program: str, *arguments: str | Path) -> None:
            command = [folder / "env" / "bin" / program, *arguments]
            subprocess.run(command, cwd=folder, env=env, check=True)

        install = ("install", "--quiet", "--no-compile", "-c", str(ROOT / "constraints.txt"))
        run("pip", *install, "torch")
        run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, SOURCE)
        (wheel,) = folder.glob("*.whl")
        for name, source in (("wheel", str(wheel)), ("git", SOURCE)):
            run("pip", *install, source)
            run("sudoku-interp", "localise", "--twins", "2", "--out", name)
            if "si-explorer" not in (folder / name / "report.html").read_text("utf-8"):
                sys.exit(f"the {name} install wrote a report without its explorer.")
            run("pip", "uninstall", "--quiet", "--yes", "sudoku-interp")
        print(f"Both installs run localise. The wheel is {wheel.stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
