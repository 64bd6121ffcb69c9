"""Atomic writes, and JSON and safetensors files that carry a format name and version."""

import glob
import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from filelock import FileLock, Timeout
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from sudoku_interp.errors import InputError
from sudoku_interp.storage.migrations import Header, migrate

PathLike = str | os.PathLike[str]

#: The version of each format that this release writes, and the newest that it reads.
VERSIONS = {
    "checkpoint": 4,
    "run": 5,
    "run-state": 3,
    "result": 4,
    "report": 5,
    "sweep": 2,
    "sweep-job": 4,
}
_PROJECT = "sudoku-interp"
#: A run's state holds three copies of the largest model that a config allows.
_MOST_ARRAY_BYTES = 8_000_000_000
_MOST_JSON_BYTES = 200_000_000
_PARTIAL = ".*.????????.partial"


def write_bytes(path: PathLike, data: bytes) -> None:
    """Replace `path` in one step, so that a crash or a full disk leaves the old file whole."""
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    # A kill leaves such a file behind. One that is being written now is younger than a minute.
    for left in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        with suppress(OSError):
            if time.time() - left.stat().st_mtime > 60:
                left.unlink()
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@retry(
    retry=retry_if_exception_type(PermissionError),
    wait=wait_fixed(0.05),
    stop=stop_after_delay(5),
    reraise=True,
)
def _replace(source: Path, target: Path) -> None:
    """Windows refuses while anyone, such as a sweep's driver, is reading the target."""
    source.replace(target)


def refuse_overwrite(path: PathLike, overwrite: bool) -> None:
    if Path(path).expanduser().exists() and not overwrite:
        raise InputError(f"{path} exists already; pass overwrite=True to replace it.")


@contextmanager
def claim_folder(index: Path, kind: str) -> Iterator[None]:
    """Make `index`'s folder, or check that it is empty or has that file; keep other writers out."""
    folder = index.parent
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; a {kind} needs a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    others = sorted(p.name for p in folder.iterdir() if not p.name.startswith("."))
    if others and not index.exists():
        raise InputError(
            f"{folder} holds other files ({others[0]}) and is not a {kind}. Name a new folder."
        )
    with lock_folder(folder, "training" if kind == "run" else f"running a {kind}"):
        yield


@contextmanager
def lock_folder(folder: Path, doing: str) -> Iterator[None]:
    """Keep other writers out, and remove what a killed one left half written."""
    # This fails at once, and by name, in a folder that cannot be written to.
    (folder / ".lock").touch()
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"another process is {doing} in {folder}.") from None
    with lock:
        for left in (*folder.glob(_PARTIAL), *folder.glob(f"*/{_PARTIAL}")):
            left.unlink(missing_ok=True)
        yield


def stamp(kind: str, header: Header) -> Header:
    return {"format": f"{_PROJECT}/{kind}", "format_version": VERSIONS[kind], **header}


def _checked(path: PathLike, kind: str, text: str | bytes) -> Header:
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != f"{_PROJECT}/{kind}":
        raise InputError(f"{path} is not a {_PROJECT} {kind} file.")
    version = header.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} is damaged: its format version is {version!r}.")
    if version > VERSIONS[kind]:
        raise InputError(
            f"{path} has {kind} format version {version}, and this release reads up to "
            f"{VERSIONS[kind]}. Upgrade {_PROJECT} to open it."
        )
    del header["format"], header["format_version"]
    try:
        migrate(kind, version, header)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r}).") from None
    return header


def _plain(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        raise InputError(f"a file can hold arrays, numbers and text, but not {value!r:.60}.")
    return value.tolist()


def flat_json(content: Header) -> str:
    """A line for each key, which keeps long lists short."""
    lines = [
        f" {json.dumps(k)}: {json.dumps(v, allow_nan=False, default=_plain)}"
        for k, v in content.items()
    ]
    return "{\n" + ",\n".join(lines) + "\n}"


def write_json(path: PathLike, kind: str, content: Header, flat: bool = False) -> None:
    stamped = stamp(kind, content)
    text = (
        flat_json(stamped)
        if flat
        else json.dumps(stamped, indent=1, allow_nan=False, default=_plain)
    )
    write_bytes(path, (text + "\n").encode())


def _existing(path: PathLike, most: int) -> Path:
    if not (found := Path(path).expanduser()).is_file():
        raise InputError(f"there is no file at {path}.")
    if (size := found.stat().st_size) > most:
        raise InputError(f"{path} is {size / 1e6:,.0f} MB; the limit is {most / 1e6:,.0f} MB.")
    return found


def read_json(path: PathLike, kind: str) -> Header:
    return _checked(path, kind, _existing(path, _MOST_JSON_BYTES).read_bytes())


def write_arrays(path: PathLike, kind: str, header: Header, arrays: dict[str, np.ndarray]) -> None:
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    if unfit := [name for name, array in contiguous.items() if array.dtype.kind not in "biuf"]:
        raise InputError(f"{unfit[0]} is not an array of numbers. Store text as a list.")
    metadata = {_PROJECT: json.dumps(stamp(kind, header), default=_plain)}
    write_bytes(path, safetensors.numpy.save(contiguous, metadata))


def read_arrays(
    path: PathLike, kind: str, *, header_only: bool = False
) -> tuple[Header, dict[str, np.ndarray]]:
    try:
        with safetensors.safe_open(_existing(path, _MOST_ARRAY_BYTES), framework="numpy") as file:
            header = _checked(path, kind, (file.metadata() or {}).get(_PROJECT, ""))
            names = [] if header_only else file.keys()
            if any(file.get_slice(name).get_dtype().startswith(("BF", "F8")) for name in names):
                raise InputError(
                    f"{path} holds bfloat16 or 8-bit floats. Store float16 or float32."
                )
            return header, {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is truncated, or is not a safetensors file ({error}).") from None
