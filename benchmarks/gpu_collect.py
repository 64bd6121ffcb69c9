"""Take what one command of the GPU job wrote into the repository.

Figures and finished runs' records go to probes/results/gpu/. Logs and weights go to the packed
job's `work` folder, so that the job resumes from them wherever it is copied next.
"""

import argparse
import io
import json
import shutil
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_files import CONDITIONS, read_summary, weights_file, write_summary
from gpu_pack import JOB, ROOT

from sudoku_interp.storage.files import read_arrays

RESULTS = ROOT / "probes" / "results" / "gpu"


def _progress(run: Path) -> float:
    """Return the number of updates that a run has saved. A finished run is ahead of any other."""
    path = weights_file(run)
    if not path.exists():
        return -1
    if path.name == "model.safetensors":
        return float("inf")
    return read_arrays(path, "run-state", header_only=True)[0]["done"]


def _unpack(out: Path, folder: Path) -> None:
    if not (out / "results.zip").is_file():
        raise SystemExit(f"{out} has no results.zip. Name the folder that gpu_run.py wrote.")
    zipfile.ZipFile(out / "results.zip").extractall(folder)
    weights = b"".join(piece.read_bytes() for piece in sorted(out.glob("weights.zip.?")))
    try:
        zipfile.ZipFile(io.BytesIO(weights)).extractall(folder)
    except (zipfile.BadZipFile, ValueError):
        shutil.rmtree(folder / "runs", ignore_errors=True)
        print("A piece of weights.zip is missing or damaged, so the runs stay where they were.")


def collect(out: Path, work: Path, results: Path) -> None:
    with TemporaryDirectory() as scratch:
        new = Path(scratch)
        _unpack(out, new)
        summary, earlier = read_summary(new), read_summary(work)
        if summary["rehearsal"] and results == RESULTS:
            raise SystemExit(
                f"{out} is from a rehearsal, whose figures do not belong in {results}."
            )
        if earlier.get("rehearsal", summary["rehearsal"]) != summary["rehearsal"]:
            raise SystemExit(f"{work} cannot hold both a rehearsal and a real job.")
        for name in [name for name in summary["parts"] if name in CONDITIONS]:
            run, kept = new / "runs" / name, work / "runs" / name
            if _progress(run) > _progress(kept):
                shutil.rmtree(kept, ignore_errors=True)
                shutil.copytree(run, kept)
            elif _progress(kept) >= 0 or summary["parts"][name]["outcome"] == "passed":
                # The summary must describe the weights that are here.
                del summary["parts"][name]
        summary["parts"] = earlier["parts"] | summary["parts"]
        shutil.copytree(new, work, ignore=shutil.ignore_patterns("runs"), dirs_exist_ok=True)
    write_summary(work, summary)
    results.mkdir(parents=True, exist_ok=True)
    for path in work.glob("*.json"):
        shutil.copyfile(path, results / path.name)
    for record in work.glob("runs/*/record.json"):
        shutil.copyfile(record, results / f"{record.parent.name}.json")
    _report(work)


def _report(work: Path) -> None:
    for name, part in read_summary(work)["parts"].items():
        print(f"{name}: {part['outcome']}, {part['seconds']:.0f} s")
        if (figures := work / f"{name}.json").exists():
            for row in json.loads(figures.read_text())["rows"]:
                print(f"    {row['name']}: {row['ratio']:.2f}x")
        if 0 <= (updates := _progress(work / "runs" / name)) < float("inf"):
            print(f"    It resumes from update {updates}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder that gpu_run.py wrote")
    parser.add_argument("--job", type=Path, default=JOB, help="the folder that gpu_pack.py filled")
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    collect(args.out, args.job / "work", args.results.resolve())
