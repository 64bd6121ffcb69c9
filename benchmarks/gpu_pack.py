"""Put everything that the GPU job needs in one folder, which runs with no network and no install.

Packing again refreshes the code, and keeps the progress that `gpu_collect.py` brought back.
"""

import argparse
import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

from gpu_files import MIB, MOST_BYTES, size_of

ROOT = Path(__file__).resolve().parent.parent
JOB = ROOT / "out" / "gpu-job"
_CODE = ("sudoku_interp", "benchmarks", "tests/conftest.py", "tests/test_cuda.py", "pyproject.toml")
#: The shipped models that the CUDA tests and the benchmarks load.
_MODELS = ("fast-1/digits-unpadded-seed0", "fast-2/digits-unpadded-seed3")


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def copy_code(job: Path) -> None:
    listed = _git("ls-files", "-co", "--exclude-standard", *_CODE, ":!*.safetensors").splitlines()
    models = [f"sudoku_interp/storage/models/{name}.safetensors" for name in _MODELS]
    digest = hashlib.sha256()
    for folder in {name.partition("/")[0] for name in _CODE}:
        shutil.rmtree(job / folder, ignore_errors=True)
    for name in sorted(name for name in listed + models if (ROOT / name).exists()):
        (job / name).parent.mkdir(parents=True, exist_ok=True)
        digest.update(Path(shutil.copyfile(ROOT / name, job / name)).read_bytes())
    version = {"commit": _git("describe", "--always", "--dirty"), "code": digest.hexdigest()[:12]}
    (job / "version.json").write_text(json.dumps(version) + "\n")


def download_wheels(job: Path) -> None:
    """Every one is pure Python. The machine's own packages supply what they depend on."""
    shutil.rmtree(job / "wheels", ignore_errors=True)
    target = ["--python-version", "3.12", "--only-binary", ":all:", "--no-deps"]
    wanted = ["-r", "benchmarks/gpu-wheels.txt", "-c", "constraints.txt"]
    command = [sys.executable, "-m", "pip", "download", "--quiet", *target, *wanted]
    subprocess.run([*command, "--dest", str(job / "wheels")], cwd=ROOT, check=True)


def pack(job: Path) -> None:
    if job.exists() and any(job.iterdir()) and not (job / "version.json").exists():
        raise SystemExit(f"{job} holds other files. Name a new folder.")
    copy_code(job)
    download_wheels(job)
    size = f"{size_of(job) / MIB:.1f} MiB"
    if size_of(job) > MOST_BYTES:
        raise SystemExit(f"{job} holds {size}, over the limit of {MOST_BYTES // MIB} MiB.")
    print(f"{job} holds {size}. Copy it to the GPU machine, and in it run:")
    print("    python benchmarks/gpu_run.py --minutes 9 --out RESULTS")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", type=Path, default=JOB, help="the folder to fill")
    pack(parser.parse_args().job.resolve())
