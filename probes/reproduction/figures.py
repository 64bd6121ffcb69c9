"""Redraw the paper's Figures 1, 2 and 3 from a study's table, and judge the paper's claims."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from claims import Measure, judge
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import sudoku_interp as si
from sudoku_interp.plotting import style
from sudoku_interp.storage.shipped import most_failing

ROOT = Path(__file__).parent
#: Each panel's title, and the set and column of the study's table that it shows.
PANELS = {
    "Final answer, strict problems": ("held_out", "final_answer"),
    "Final answer, usual problems": ("usual_held_out", "final_answer"),
    "Whole sequence, usual problems": ("usual_held_out", "whole_sequence"),
}
REGIMES = {
    "hs-only": "Hidden Single only",
    "simultaneous": "simultaneous",
    "curriculum": "curriculum",
}
POSITIONS = {"unpadded": "absolute", "padded": "padded", "alibi": "ALiBi", "srl": "random labels"}
#: The held-out accuracies that the paper's text gives as numbers.
PAPER = {
    ("digits-padded", "final_answer"): 94.4,
    ("digits-padded", "whole_sequence"): 91.7,
    ("digits-alibi", "final_answer"): 95.5,
    ("digits-srl", "final_answer"): 92.3,
}
#: A run below this whole-sequence accuracy within distribution is drawn hollow.
NEAR_PERFECT = 99.0


def dots(axes: Axes, table: pd.DataFrame, measure: Measure, x: float, colour: str) -> None:
    values = measure.by_seed(table)
    if values.empty:
        return
    sound = (
        Measure(measure.condition, "usual_within", "whole_sequence").by_seed(table) >= NEAR_PERFECT
    )
    faces = [colour if sound[seed] else "white" for seed in values.index]
    spread = np.linspace(-0.08, 0.08, len(values) + 2)[1:-1]
    axes.scatter(x + spread, values, 16, faces, edgecolors=colour, zorder=3)
    axes.hlines(values.mean(), x - 0.11, x + 0.11, colour, lw=2.5)
    if paper := PAPER.get((measure.condition, measure.column)):
        axes.scatter(x + 0.22, paper, 50, style.INK, marker="<")


def panels(
    labels: list[str], shown: dict[str, tuple[str, str]] = PANELS
) -> tuple[Figure, list[Axes]]:
    figure = style.new_figure(4 + 2.5 * len(shown), 3.7)
    row = list(figure.subplots(1, len(shown), sharey=True))
    for axes, (title, (_, column)) in zip(row, shown.items(), strict=True):
        axes.set(title=title, ylim=(-3, 103), xlim=(-0.5, len(labels) - 0.5))
        axes.set_xticks(range(len(labels)), labels)
        axes.spines[["top", "right"]].set_visible(False)
        if column == "final_answer":
            axes.axhline(50, color=style.FAINT, linestyle="--", zorder=0)
    first = row[0]
    first.set_ylabel("held-out accuracy, %")
    first.plot([], [], color=style.INK, lw=2.5, label="mean")
    first.scatter(
        [], [], 16, "white", edgecolors=style.INK, label=f"under {NEAR_PERFECT:g}% within"
    )
    return style.whole(figure), row


def figure_1(table: pd.DataFrame) -> Figure:
    splits = ("rows", "columns", "digits")
    figure, row = panels([split.capitalize() for split in splits])
    for index, (regime, label) in enumerate(REGIMES.items()):
        colour = style.SERIES[index]
        row[0].scatter([], [], 16, colour, label=label)
        for axes, score in zip(row, PANELS.values(), strict=True):
            for x, split in enumerate(splits):
                measure = Measure(f"{split}-{regime}", *score)
                dots(axes, table, measure, x + 0.28 * (index - 1), colour)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    return figure


def figure_2() -> Figure:
    """The model that fails most, on the problem whose loss of attention is the median one."""
    shipped = most_failing("digits-unpadded")
    model = si.HookedSudokuTransformer.from_pretrained(shipped.path, device="cpu")
    split = shipped.provenance.condition.split
    twins = si.make_twins(101, split.trained, line=None)
    trained, held_out = (
        si.attention_patterns(model, side) for side in (twins, twins.with_digit(split.values[0]))
    )
    layer = trained.blocker_layer
    lost = trained.on_blockers(layer) - held_out.on_blockers(layer)
    return si.figure_2(model, twins[int(np.argsort(lost)[len(lost) // 2])]).plot(layer)


def side_by_side(
    table: pd.DataFrame, labels: dict[str, str], shown: dict[str, tuple[str, str]] = PANELS
) -> tuple[Figure, list[Axes]]:
    """Draw a column of seeds for each condition in `labels`, which gives each its label."""
    figure, row = panels(list(labels.values()), shown)
    for axes, score in zip(row, shown.values(), strict=True):
        for x, condition in enumerate(labels):
            dots(axes, table, Measure(condition, *score), x, style.TRAINED)
    row[0].scatter([], [], 16, style.TRAINED, label="a seed")
    return figure, row


def figure_3(table: pd.DataFrame) -> Figure:
    labels = {f"digits-{name}": label for name, label in POSITIONS.items()}
    figure, row = side_by_side(table, labels)
    row[0].scatter([], [], 50, style.INK, marker="<", label="the paper's mean")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--study", type=Path, default=ROOT / "results/study", help="a sweep's folder"
    )
    parser.add_argument("--mistakes", type=Path, default=ROOT / "results/mistakes", help="likewise")
    parser.add_argument("--out", type=Path, default=ROOT / "results/figures")
    args = parser.parse_args()
    folders = args.study, args.mistakes
    for folder in folders:
        if not (folder / "table.csv").is_file():
            parser.error(f"{folder} has no table.csv; run its sweep first")
    table, mistakes = (pd.read_csv(folder / "table.csv") for folder in folders)
    args.out.mkdir(parents=True, exist_ok=True)
    for number, figure in enumerate((figure_1(table), figure_2(), figure_3(table)), 1):
        if number == 1 and not table["condition"].str.endswith(tuple(REGIMES)).any():
            print("Figure 1 is left out: none of its runs has finished.")
        else:
            figure.savefig(args.out / f"figure-{number}.png", dpi=110)
    claims = judge(table, mistakes)
    claims.to_csv(args.out / "claims.csv", index=False)
    print(claims.to_string(index=False))


if __name__ == "__main__":
    main()
