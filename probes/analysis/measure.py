"""Measure the manual's other figures again, into results/. Pause other jobs first."""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch

import sudoku_interp as si
from sudoku_interp.storage.files import flat_json
from sudoku_interp.training.settings import Settings, best_precision
from sudoku_interp.training.trainer import Trainer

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


def updates() -> None:
    """Processor seconds for one update of each fast recipe, taking turns on one thread."""
    torch.set_num_threads(1)
    cpu, condition = torch.device("cpu"), si.CONDITIONS["digits-unpadded"]
    trainers = {
        name: Trainer(Settings(condition, recipe, 100, best_precision(cpu)), cpu)
        for name, recipe in si.RECIPES.items()
        if name.startswith("fast-")
    }
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(25):
        for name, trainer in trainers.items():
            start = time.process_time()
            trainer.update()
            times[name].append(time.process_time() - start)
    seconds = {name: round(statistics.median(each), 3) for name, each in times.items()}
    write("updates.json", {**hardware(), "precision": best_precision(cpu), "seconds": seconds})


def pilots() -> None:
    """A row for each trial, with the fields in which its recipe differs from `fast-1`."""
    base, rows = json.loads(json.dumps(asdict(si.RECIPES["fast-1"]))), []
    for path in sorted((RESULTS / "pilots").glob("*.json")):
        trial = json.loads(path.read_text())
        recipe, scores = trial["recipe"], trial.get("scores", {})
        changed = {k: v for k, v in recipe.items() if k != "name" and v != base.get(k)}
        rows.append(
            {
                "recipe": recipe["name"],
                **{
                    key: trial[key]
                    for key in ("condition", "seed", "finished", "updates", "seconds")
                },
                "precision": trial.get("precision", "float32"),
                **{
                    key: scores.get(key, {}).get("whole_sequence") for key in ("within", "held_out")
                },
                "settings": " ".join(f"{key}={value}" for key, value in changed.items()),
            }
        )
    pd.DataFrame(rows).to_csv(RESULTS / "pilots.csv", index=False)


def on_puzzles(paths: dict[str, Path], puzzles: Path) -> pd.DataFrame:
    grids, frames = si.read_grids(puzzles), []
    for name, path in paths.items():
        model = si.HookedSudokuTransformer.from_pretrained(path, device="cpu")
        frame = si.evaluate(model, grids).to_frame()
        frame.insert(0, "model", name)
        frames.append(frame[~frame["part"].str.startswith("digit")])
    return pd.concat(frames)


def solo(puzzles: Path) -> None:
    paths = {f"{each.recipe}/{each.path.stem}": each.path for each in si.shipped_models()}
    on_puzzles(paths, puzzles).to_csv(RESULTS / "solo.csv", index=False, float_format="%.4f")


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


def localise(puzzles: Path) -> None:
    """Run the command itself, so that its time includes imports and the report."""
    jobs = {"default": [], "default-solo": ["--puzzles", str(puzzles)]}
    seconds = {}
    for name, arguments in jobs.items():
        with TemporaryDirectory() as out:
            command = [sys.executable, "-m", "sudoku_interp", "localise", "--device", "cpu"]
            start = time.perf_counter()
            subprocess.run([*command, *arguments, "--out", out], check=True)
            seconds[name] = round(time.perf_counter() - start)
            diagnosis = si.Diagnosis.load(out)
            if name == "default":
                _photograph_mechanism(Path(out) / "report.html")
        if name == "default":
            results: Any = diagnosis.results
            results["figure-2"].plot(results["attention"].blocker_layer).savefig(
                ROOT.parent / "docs" / "figure-2.png", dpi=110
            )
        (RESULTS / "localise").mkdir(exist_ok=True)
        (RESULTS / "localise" / f"{name}.json").write_text(flat_json(diagnosis.report) + "\n")
    write("localise/seconds.json", {**hardware(), "seconds": seconds})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "part", choices=["data", "updates", "pilots", "solo", "repaired", "localise"]
    )
    parser.add_argument("--puzzles", type=Path, help="the Solo puzzles, for the last three parts")
    args = parser.parse_args()
    if args.part in ("data", "updates", "pilots"):
        {"data": data, "updates": updates, "pilots": pilots}[args.part]()
    elif args.puzzles is None:
        parser.error(f"{args.part} needs --puzzles")
    else:
        {"solo": solo, "repaired": repaired, "localise": localise}[args.part](args.puzzles)
