"""Which activations carry a Naked Single's skill into a Hidden Single, or into the other layout?

Each held-out digit is analysed apart. The control is a trained digit on the same puzzles.
"""

from common import Experiment

import sudoku_interp as si


def main() -> None:
    run = Experiment("activation_patching", __doc__, n=32)
    twins = si.make_twins(run.n, seed=run.seed)
    experiments = {"naked-into-hidden": si.patch_naked_into_hidden, "layouts": si.patch_layouts}
    for name, model, condition in run.models():
        if not condition.has_subtasks or condition.split.kind != "digits":
            print(f"{name}: skipped, since this needs held-out digits and Naked Single training")
            continue
        for digit in (condition.split.trained.digits[0], *condition.split.values):
            for label, experiment in experiments.items():
                result = experiment(model, twins.with_digit(digit))
                result.plot().savefig(run.path(name, label, "digit", digit))
                frame, held_out = result.to_frame(), digit in condition.split.values
                run.record(frame, model=name, digit=digit, held_out=held_out)
                forward = frame[frame["direction"] == result.directions[0]]
                components = forward[forward["kind"] != "resid_pre"].dropna(subset="repair")
                gap, found = result.gap[0].mean(), "no gap to recover"
                if gap > 0 and len(components):
                    best = components.nlargest(1, "repair").iloc[0]
                    found = f"{best['site']} recovers {best['repair']:.0%}"
                print(f"{name}, digit {digit}{'*' * held_out}, {label}: gap {gap:.1f}; {found}")
    run.finish(f"* is a held-out digit. Table and figures: {run.table.parent}")


if __name__ == "__main__":
    main()
