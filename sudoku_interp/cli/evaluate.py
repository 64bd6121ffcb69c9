from typing import Annotated

import typer

from sudoku_interp.cli import shared


def evaluate(
    model: shared.Model,
    puzzles: shared.Puzzles = None,
    problems: Annotated[
        int, typer.Option(min=1, help="How many problems in each set, at most.")
    ] = 2000,
    seed: shared.Seed = None,
    recipe: shared.Recipe = None,
    sample_seed: shared.SampleSeed = 0,
    transpose: shared.Transpose = False,
    device: shared.Device = None,
    json: shared.Json = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Leave out the usual Hidden Singles.")
    ] = False,
    plugin: shared.Plugin = None,
) -> None:
    """Measure accuracy within and out of distribution, or on your own puzzles."""
    grids = shared.load_puzzles(puzzles, transpose)
    loaded = shared.load_model(model, seed, recipe, device)
    from sudoku_interp.methods import evaluation

    result = evaluation.evaluate(loaded, grids, n=problems, sample_seed=sample_seed, strict=strict)
    name = str(loaded.provenance or model)
    if json:
        shared.print_json(
            {"model": name, "held_out": result.held_out, "strict": strict, "scores": result.scores}
        )
    else:
        shared.say(f"{name}; held out: {result.held_out}")
        shared.print_scores(result.scores)
