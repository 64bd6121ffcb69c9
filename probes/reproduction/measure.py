"""Audit the generated problems for shortcuts, or score the shipped models on real puzzles."""

import argparse
import json
import os
import platform
import time
from pathlib import Path

import pandas as pd
import torch

import sudoku_interp as si

RESULTS = Path(__file__).parent / "results"


def write(name: str, content: object) -> None:
    (RESULTS / name).parent.mkdir(exist_ok=True)
    (RESULTS / name).write_text(json.dumps(content, indent=1) + "\n")


def hardware() -> dict[str, object]:
    info = Path("/proc/cpuinfo")
    names = (
        [line for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    processor = names[0].partition(": ")[2] if names else platform.processor()
    return {"processor": processor, "cores": os.cpu_count(), "torch": torch.__version__}


def data() -> None:
    trained = si.CONDITIONS["digits-unpadded"].split.trained
    start = time.perf_counter()
    problems = si.hidden_singles(110_000, trained, pool="train")
    n_tokens = problems.tokens.size
    seconds = round(time.perf_counter() - start, 1)
    content = {"problems": len(problems), "tokens": n_tokens, "seconds": seconds, **hardware()}
    strict = si.hidden_singles(110_000, trained, pool="train", strict=True)
    audits = {"audit": si.audit_shortcuts(problems), "strict_audit": si.audit_shortcuts(strict)}
    write("data.json", {**content, **audits})


def on_puzzles(paths: dict[str, Path], puzzles: Path, n: int = 2000) -> pd.DataFrame:
    grids, frames = si.read_grids(puzzles), []
    for name, path in paths.items():
        model = si.HookedSudokuTransformer.from_pretrained(path, device="cpu")
        frame = si.evaluate(model, grids, n=n).to_frame()
        frame.insert(0, "model", name)
        frames.append(frame[~frame["part"].str.startswith("digit")])
    return pd.concat(frames)


def solo(puzzles: Path) -> None:
    newest = [each for each in si.shipped_models() if each.recipe == si.RECIPES["fast"].name]
    paths = {f"{each.recipe}/{each.path.stem}": each.path for each in newest}
    on_puzzles(paths, puzzles, 400).to_csv(RESULTS / "solo.csv", index=False, float_format="%.4f")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["data", "solo"])
    parser.add_argument("--puzzles", type=Path, help="the Solo puzzles")
    args = parser.parse_args()
    if args.part == "data":
        data()
    elif args.puzzles is None:
        parser.error("solo needs --puzzles")
    else:
        solo(args.puzzles)
