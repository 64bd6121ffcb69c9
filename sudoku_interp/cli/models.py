from sudoku_interp.cli import shared


def models(json: shared.Json = False, plugin: shared.Plugin = None) -> None:
    """List the shipped models and their scores."""
    from sudoku_interp.storage.shipped import shipped_models

    entries = [
        {
            "name": model.provenance.condition.name,
            "seed": model.provenance.seed,
            "recipe": model.recipe,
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
            "held out, final answer",
            "by held-out digit",
        ]
    ]
    for model in shipped_models():
        record, held_out = model.provenance, model.provenance.scores.get("held_out")
        split = record.condition.split
        digits = [
            f"{digit}: {record.scores[f'held_out/digit {digit}']['whole_sequence']:7.2%}"
            for digit in split.held_out_digits
        ]
        scores = [
            f"{held_out[key]:.2%}" if held_out else "" for key in ("whole_sequence", "final_answer")
        ]
        within = f"{record.scores['within']['whole_sequence']:.2%}"
        rows.append(
            [
                record.condition.name,
                str(record.seed),
                model.recipe,
                within,
                *scores,
                "  ".join(digits),
            ]
        )
    shared.print_table(rows)
    print("\nHidden Singles by greedy generation. Unless marked, the whole sequence must be right.")
    return None
