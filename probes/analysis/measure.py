"""Measure the manual's other figures again, into results/. Pause other jobs first."""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch

import sudoku_interp as si
from sudoku_interp.storage.files import flat_json

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "results"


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


def repaired(puzzles: Path) -> None:
    """The edited models that sweeps/cause.toml left. Rows of those it skipped are kept."""
    found = sorted(RESULTS.glob("cause/runs/mend.measure-*/after.safetensors"))
    if not found:
        sys.exit("there is no edited model in results/cause/runs; run sweeps/cause.toml afresh.")
    paths = {path.parent.name.partition("-")[2]: path for path in found}
    table, file = on_puzzles(paths, puzzles), RESULTS / "solo-repaired.csv"
    if file.exists():
        earlier = pd.read_csv(file)
        table = pd.concat([earlier[~earlier["model"].isin(list(paths))], table])
    table.sort_values("model", kind="stable").to_csv(file, index=False, float_format="%.4f")


def _photograph_mechanism(report: Path) -> None:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 900, "height": 800}, device_scale_factor=1.5)
        page.goto(report.as_uri())
        page.locator("#mechanism").screenshot(path=ROOT.parent / "docs" / "mechanism.png")


def localise() -> None:
    """Run the README's command, and the same on `fast-2`, for their reports and pictures."""
    jobs = {
        "default": [],
        "fast-2": ["--recipe", "fast-2"],
    }
    for name, arguments in jobs.items():
        with TemporaryDirectory() as out:
            command = [sys.executable, "-m", "sudoku_interp", "localise", "--device", "cpu"]
            subprocess.run([*command, *arguments, "--out", out], check=True)
            diagnosis = si.Diagnosis.load(out)
            if name == "default":
                _photograph_mechanism(Path(out) / "report.html")
        if name == "fast-2":
            results: Any = diagnosis.results
            results["figure-2"].plot(results["attention"].blocker_layer).savefig(
                ROOT.parent / "docs" / "figure-2.png", dpi=110
            )
        (RESULTS / "localise").mkdir(exist_ok=True)
        (RESULTS / "localise" / f"{name}.json").write_text(flat_json(diagnosis.report) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["data", "solo", "repaired", "localise"])
    parser.add_argument("--puzzles", type=Path, help="the Solo puzzles, for solo and repaired")
    args = parser.parse_args()
    if args.part in ("data", "localise"):
        {"data": data, "localise": localise}[args.part]()
    elif args.puzzles is None:
        parser.error(f"{args.part} needs --puzzles")
    else:
        {"solo": solo, "repaired": repaired}[args.part](args.puzzles)
