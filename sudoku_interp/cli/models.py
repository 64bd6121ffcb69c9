from sudoku_interp.cli import shared


def models(json: shared.Json = False, plugin: shared.Plugin = None) -> None:
    """List the shipped models and their scores."""
    from sudoku_interp.storage.shipped import shipped_models
    from sudoku_interp.tasks.conditions import STRICT_SETS, USUAL_SETS

    entries = [
        {
            "name": model.provenance.condition.name,
            "seed": model.provenance.seed,
            "recipe": model.recipe,
            "installed": model.is_installed,
            "updates": model.provenance.updates,
            "scores": model.provenance.scores,
        }
        for model in shipped_models()
    ]
    if json:
        return shared.print_json(entries)
    rows = [
        [
            "model",
            "seed",
            "recipe",
            "within",
            "held out",
            "by held-out digit",
            "usual within",
            "usual held out",
            "installed",
        ]
    ]
    for model in shipped_models():
        record, scores = model.provenance, model.provenance.scores
        strict = [_share(scores, name, "final_answer") for name in STRICT_SETS]
        usual = [_share(scores, name, "whole_sequence") for name in USUAL_SETS]
        digits = "  ".join(
            f"{digit}: {_share(scores, f'held_out/digit {digit}', 'final_answer'):>6}"
            for digit in record.condition.split.held_out_digits
        )
        labels = [record.condition.name, str(record.seed), model.recipe]
        rows.append([*labels, *strict, digits, *usual, "yes" if model.is_installed else "no"])
    shared.print_table(rows)
    print(
        "\nThe first three scores are final answers to strict Hidden Singles, where chance is 50%."
        "\nThe last two are whole sequences on the usual ones, most of which a shortcut can answer."
    )
    if not all(model.is_installed for model in shipped_models()):
        print("To install the rest, run `pip install ./models` in a clone of the project.")
    return None


def _share(scores: dict[str, dict[str, float]], name: str, measure: str) -> str:
    # Rounded down, so that 100% means every problem.
    return f"{int(1000 * scores[name][measure] + 1e-6) / 1000:.1%}" if name in scores else ""
