"""The command line that the scripts here share."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import sudoku_interp as si


class Experiment:
    """Loads the models named on the command line, and collects a table and figures about them."""

    def __init__(self, name: str, question: str | None, n: int) -> None:
        self.parser = parser = argparse.ArgumentParser(description=question)
        parser.add_argument(
            "models", nargs="*", help="NAME, NAME:SEED or a path; all shipped unless given"
        )
        parser.add_argument(
            "--out", type=Path, default=Path("out") / name, help="the output folder"
        )
        parser.add_argument("--overwrite", action="store_true", help="replace earlier output there")
        parser.add_argument("--recipe", help="which recipe's shipped models; fast unless given")
        parser.add_argument("--device", help="cpu, cuda or cuda:N")
        parser.add_argument("-n", type=int, default=n, help="how many puzzles")
        parser.add_argument("--sample-seed", type=int, default=0, help="picks the puzzles")
        self.args = parser.parse_args()
        self.n, self.seed, self.table = (
            self.args.n,
            self.args.sample_seed,
            self.args.out / f"{name}.csv",
        )
        if self.n < 2 or self.seed < 0:
            parser.error("-n must be 2 or more, and --sample-seed 0 or more")
        if self.table.exists() and not self.args.overwrite:
            parser.error(f"{self.table} exists; pass --overwrite or another --out")
        self.frames: list[pd.DataFrame] = []

    def models(self) -> Iterator[tuple[str, si.HookedSudokuTransformer, si.Condition]]:
        recipe = self.args.recipe or "fast"
        wanted = si.RECIPES[recipe].name if recipe in si.RECIPES else recipe
        records = [m.provenance for m in si.shipped_models() if m.recipe == wanted]
        shipped = [f"{record.condition.name}:{record.seed}" for record in records]
        for spec in self.args.models or shipped:
            seeded = re.fullmatch(r"([a-z-]+):([0-9]+)", spec)
            name, seed = (seeded[1], int(seeded[2])) if seeded else (spec, None)
            try:
                model = si.HookedSudokuTransformer.from_pretrained(
                    name, seed, recipe=self.args.recipe, device=self.args.device
                )
            except si.InputError as error:
                self.parser.error(str(error))
            if model.provenance is None:
                self.parser.error(f"{spec} has no training record, so its split is unknown")
            self.args.out.mkdir(parents=True, exist_ok=True)
            yield re.sub(r"\W+", "-", spec).strip("-"), model, model.provenance.condition

    def record(self, frame: pd.DataFrame, **labels: object) -> None:
        """Add rows to the table, which is written again each time."""
        self.frames.append(pd.concat([pd.DataFrame(labels, index=frame.index), frame], axis=1))
        pd.concat(self.frames).to_csv(self.table, index=False, float_format="%.4g")

    def finish(self, message: str) -> None:
        if not self.frames:
            self.parser.error("this experiment applies to none of those models")
        print(message)

    def path(self, *parts: object) -> Path:
        return Path(self.args.out) / ("-".join(map(str, parts)) + ".png")
