"""Rewrite the tables of claims and of conditions in docs/results.md from the study's results."""

import argparse
import re
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from claims import Measure, with_strict_scores

from sudoku_interp import CONDITIONS

ROOT = Path(__file__).parent.parent
CLAIMS = (
    *("claim", "the paper", "here", "seeds", "measured", "needs", "verdict"),
    *("strict problems", "whole sequences"),
)
MEANS = (
    *("condition", "seeds", "final answers", "whole sequences"),
    *("seeds with strict scores", "their final answers", "on strict problems"),
)
Row = tuple[str, ...]


def with_interval(value: float, low: float, high: float) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.1f}" + ("" if pd.isna(low) else f" ({low:.1f} to {high:.1f})")


def claim_rows(claims: pd.DataFrame) -> Iterator[Row]:
    for row in claims.to_dict("records"):
        measured = with_interval(row["value"], row["low"], row["high"])
        sides = (str(row[key]) for key in ("claim", "paper", "ours", "seeds"))
        repeats = (_repeat(row, name) for name in ("strict", "whole"))
        yield *sides, measured, row["needs"], row["verdict"], *repeats


def _repeat(row: dict[Hashable, Any], name: str) -> str:
    measured = with_interval(*(row[f"{name}_{part}"] for part in ("value", "low", "high")))
    return measured and f"{measured}, {row[f'{name}_verdict']}"


def mean_rows(table: pd.DataFrame) -> Iterator[Row]:
    """Yield each condition's held-out means, or those within distribution if it has none."""
    for name in filter(set(table["condition"]).__contains__, CONDITIONS):
        measure = Measure(
            name, "usual_held_out" if CONDITIONS[name].split.held_out else "usual_within"
        )
        final, whole, strict = (
            each.by_seed(table)
            for each in (measure, measure.of_whole_sequences, measure.on_strict_problems)
        )
        usual = str(len(final)), _mean(final), _mean(whole)
        yield f"`{name}`", *usual, str(len(strict)), _mean(final[strict.index]), _mean(strict)


def _mean(scores: "pd.Series[float]") -> str:
    return f"{scores.mean():.1f}" if len(scores) else ""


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
    return with_rows(with_rows(page, CLAIMS, claim_rows(claims)), MEANS, mean_rows(table))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", type=Path, default=ROOT.parent / "docs/results.md")
    parser.add_argument("--claims", type=Path, default=ROOT / "results/reproduction/claims.csv")
    parser.add_argument("--table", type=Path, default=ROOT / "results/study/table.csv")
    parser.add_argument("--strict", type=Path, default=ROOT / "results/strict/table.csv")
    args = parser.parse_args()
    try:
        table = with_strict_scores(pd.read_csv(args.table), pd.read_csv(args.strict))
        page = updated(args.page.read_text(), pd.read_csv(args.claims), table)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    args.page.write_text(page)


if __name__ == "__main__":
    main()
