"""Where the shipped models are kept, and the index that describes them all.

The wheel holds a few of them, and the data package `sudoku-interp-models` holds the rest. The index
is in the wheel, so a name means the same model whether or not the data package is installed.
"""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

INDEX_FILE = Path(__file__).parent / "models" / "index.json"


@cache
def model_index() -> dict[str, dict[str, Any]]:
    """Return each shipped model's training record, under a name such as "fast-3/NAME-seed0"."""
    return dict(json.loads(INDEX_FILE.read_text("utf-8")))


def model_folders() -> list[Path]:
    """Return the wheel's folder of models, and the data package's if that is installed."""
    package = find_spec("sudoku_interp_models")
    installed = package.submodule_search_locations if package else None
    return [Path(folder).resolve() for folder in (INDEX_FILE.parent, *(installed or ()))]


def index_entry(path: Path) -> dict[str, Any] | None:
    """Return the index's record of the model at this path, if it is a shipped one."""
    path = path.resolve()
    if path.parent.parent not in model_folders():
        return None
    return model_index().get(f"{path.parent.name}/{path.stem}")
