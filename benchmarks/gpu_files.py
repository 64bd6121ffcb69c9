"""The GPU job's files, and how they travel within the limits of a borrowed machine.

The job keeps its state in a work folder: `summary.json`, a log and figures for each part, and a
folder for each run under `runs/`. This module uses the standard library alone.
"""

import io
import json
import zipfile
from pathlib import Path
from typing import Any

MIB = 2**20
#: The most that may go to the machine, and the most that may come back from one command.
MOST_BYTES = 64 * MIB
MOST_FILES_BACK, MOST_BYTES_A_FILE = 8, 16 * MIB
CONDITIONS = ("digits-unpadded", "digits-alibi")

Summary = dict[str, Any]


def read_summary(work: Path) -> Summary:
    path = work / "summary.json"
    return json.loads(path.read_text()) if path.exists() else {"parts": {}}


def write_file(path: Path, content: bytes) -> None:
    """Replace the file in one step, since the job may be killed at any time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def write_summary(folder: Path, summary: Summary) -> None:
    write_file(folder / "summary.json", (json.dumps(summary, indent=1) + "\n").encode())


def weights_file(run: Path) -> Path:
    """Return the one large file that a run needs: its model once finished, and else its state."""
    return run / ("model.safetensors" if (run / "record.json").exists() else "state.safetensors")


def _zipped(work: Path, paths: list[Path], compression: int) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as archive:
        for path in filter(Path.is_file, paths):
            archive.writestr(path.relative_to(work).as_posix(), path.read_bytes())
    return content.getvalue()


def export(work: Path, out: Path) -> None:
    """Write the work folder to `out`, as the summary, a small archive and a large one in pieces."""
    small = [path for path in work.rglob("[!.]*") if path.suffix != ".safetensors"]
    results = _zipped(work, small, zipfile.ZIP_DEFLATED)
    weights = _zipped(work, [weights_file(run) for run in work.glob("runs/*")], zipfile.ZIP_STORED)
    write_summary(out, read_summary(work))
    write_file(out / "results.zip", results)
    pieces = {
        out / f"weights.zip.{number}": weights[start : start + MOST_BYTES_A_FILE]
        for number, start in enumerate(range(0, len(weights), MOST_BYTES_A_FILE))
    }
    for path, piece in pieces.items():
        write_file(path, piece)
    for stale in set(out.glob("weights.zip.*")) - set(pieces):
        stale.unlink()


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
