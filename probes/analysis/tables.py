"""Rewrite the tables of claims and of runs in docs/results.md from the study's results."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from claims import Measure

from sudoku_interp import CONDITIONS

ROOT = Path(__file__).parent.parent
CLAIMS = ("claim", "the paper", "here", "seeds", "measured", "needs", "verdict", "whole sequences")
SCORES = {
    "within, whole sequence": ("within", "whole_sequence"),
    "held out, whole sequence": ("held_out", "whole_sequence"),
    "held out, final answer": ("held_out", "final_answer"),
}
RUNS = ("condition", "seed", "updates", *SCORES)
Row = tuple[str, ...]


def with_interval(value: float, low: float, high: float) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.1f}" + ("" if pd.isna(low) else f" ({low:.1f} to {high:.1f})")


def claim_rows(claims: pd.DataFrame) -> Iterator[Row]:
    for row in claims.to_dict("records"):
        measured = with_interval(row["value"], row["low"], row["high"])
        if whole := with_interval(row["whole_value"], row["whole_low"], row["whole_high"]):
            whole += f", {row['whole_verdict']}"
        sides = (str(row[key]) for key in ("claim", "paper", "ours", "seeds"))
        yield *sides, measured, row["needs"], row["verdict"], whole


def run_rows(table: pd.DataFrame) -> Iterator[Row]:
    for condition in CONDITIONS:
        scores = [Measure(condition, *score).by_seed(table).to_dict() for score in SCORES.values()]
        updates = table[table["condition"] == condition].groupby("seed")["updates"].first()
        for index, (seed, count) in enumerate(updates.items()):
            cells = (f"{score[seed]:.1f}" if seed in score else "" for score in scores)
            yield "" if index else f"`{condition}`", str(seed), f"{count:,}", *cells


def line(row: Row) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in row) + "\n"


def with_rows(page: str, header: Row, rows: Iterator[Row]) -> str:
    """The page, with new rows in the table that has this header."""
    top = line(header) + "|---" * len(header) + "|\n"
    found = re.search(re.escape(top) + r"(\|.*\n)*", page)
    if not found:
        raise ValueError(f"the page has no table headed {line(header).strip()}")
    return page[: found.start()] + top + "".join(map(line, rows)) + page[found.end() :]


def updated(page: str, claims: pd.DataFrame, table: pd.DataFrame) -> str:
    return with_rows(with_rows(page, CLAIMS, claim_rows(claims)), RUNS, run_rows(table))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", type=Path, default=ROOT.parent / "docs/results.md")
    parser.add_argument("--claims", type=Path, default=ROOT / "results/reproduction/claims.csv")
    parser.add_argument("--table", type=Path, default=ROOT / "results/study/table.csv")
    args = parser.parse_args()
    try:
        page = updated(args.page.read_text(), pd.read_csv(args.claims), pd.read_csv(args.table))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    args.page.write_text(page)


if __name__ == "__main__":
    main()
