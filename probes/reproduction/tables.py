"""Rewrite the tables in this folder's README from their results files."""

import argparse
import re
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from claims import Measure

from sudoku_interp import CONDITIONS

ROOT = Path(__file__).parent
CLAIMS = (
    *("claim", "the paper", "here", "seeds", "measured", "needs", "verdict"),
    *("usual problems", "whole sequences"),
)
SEEDS = (
    "condition",
    "final answers by seed",
    "mean",
    "whole sequences",
    "within distribution",
    "updates",
)
STAND_IN = ("condition", "`fast-2`", "`fast-3`")
#: The conditions in which both recipes have models that transfer, or are meant to.
COMPARED = (
    *("digits-unpadded", "digits-padded", "digits-alibi", "digits-srl"),
    *("rows-curriculum", "columns-simultaneous", "columns-curriculum"),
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
        repeats = (_repeat(row, name) for name in ("usual", "whole"))
        yield *sides, measured, row["needs"], row["verdict"], *repeats


def _repeat(row: dict[Hashable, Any], name: str) -> str:
    measured = with_interval(*(row[f"{name}_{part}"] for part in ("value", "low", "high")))
    return measured and f"{measured}, {row[f'{name}_verdict']}"


def seed_rows(table: pd.DataFrame) -> Iterator[Row]:
    """Yield each condition's strict held-out scores, or those within if it holds nothing out."""
    for name in filter(set(table["condition"]).__contains__, CONDITIONS):
        measure = Measure(name, "held_out" if CONDITIONS[name].split.held_out else "within")
        final = measure.by_seed(table).sort_index()
        whole = measure.of_whole_sequences.by_seed(table)
        within = Measure(name, "usual_within", "whole_sequence").by_seed(table)
        updates = table["updates"][table["condition"] == name]
        extremes = dict.fromkeys([updates.min(), updates.max()])
        yield (
            f"`{name}`",
            ", ".join(f"{score:.1f}" for score in final),
            f"{final.mean():.1f}",
            f"{whole.mean():.1f}",
            f"{within.min():.1f}",
            " to ".join(f"{count:,}" for count in extremes),
        )


def stand_in_rows(stand_in: pd.DataFrame, table: pd.DataFrame) -> Iterator[Row]:
    """Yield held-out final answers on the usual problems, which every run of both has."""
    for name in COMPARED:
        scores = [Measure(name).on_usual_problems.by_seed(each) for each in (stand_in, table)]
        yield f"`{name}`", *(f"{each.mean():.1f} ({len(each)})" for each in scores)


def line(row: Row) -> str:
    return "|" + "".join(f" {cell} |" if cell else " |" for cell in row) + "\n"


def with_rows(page: str, header: Row, rows: Iterator[Row]) -> str:
    """The page, with new rows in the table that has this header."""
    top = line(header) + "|---" * len(header) + "|\n"
    found = re.search(re.escape(top) + r"(\|.*\n)*", page)
    if not found:
        raise ValueError(f"the page has no table headed {line(header).strip()}")
    return page[: found.start()] + top + "".join(map(line, rows)) + page[found.end() :]


def updated(page: str, results: Path) -> str:
    table, stand_in = (pd.read_csv(results / name / "table.csv") for name in ("study", "stand-in"))
    page = with_rows(page, SEEDS, seed_rows(table))
    page = with_rows(page, CLAIMS, claim_rows(pd.read_csv(results / "figures/claims.csv")))
    return with_rows(page, STAND_IN, stand_in_rows(stand_in, table))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", type=Path, default=ROOT / "README.md")
    parser.add_argument("--results", type=Path, default=ROOT / "results")
    args = parser.parse_args()
    try:
        page = updated(args.page.read_text(), args.results)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    args.page.write_text(page)


if __name__ == "__main__":
    main()
