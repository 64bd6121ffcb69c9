"""One call of each public method, at a size `n`, on models and puzzles not tuned to."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, NamedTuple

import sudoku_interp as si

Model = si.HookedSudokuTransformer
#: A model that generalises, and one with a failure to explain.
SOUND, FAILING = ("digits-padded", 1), ("digits-unpadded", 4)
FAILING_DIGIT = 5
SEED = 3400
#: Holds the files that the calls read and write, until this process ends.
_SCRATCH = TemporaryDirectory()


class Case(NamedTuple):
    usual: int
    unit: str
    #: Makes the inputs for a size, outside the timing, and returns the call.
    prepare: Callable[[int], Callable[[], Any]]


@cache
def model(which: tuple[str, int] = SOUND) -> Model:
    return Model.from_pretrained(*which, device="cpu")


def problems(n: int, sample: int = 0) -> si.Problems:
    """Those of another `sample` are on other puzzles."""
    return si.hidden_singles(n, seed=SEED + sample)


def twins(n: int, sample: int = 0) -> si.Twins:
    return si.make_twins(n, seed=SEED + 10 + sample)


def _folder() -> Path:
    return Path(mkdtemp(dir=_SCRATCH.name))


def _pairs(n: int) -> si.Pairs:
    some = twins(n)
    return si.Pairs(some.blocked, some.free)


def _heads() -> list[si.Site]:
    return si.make_sites(model(), "readout", "z")


def _counterfactuals(n: int, sample: int) -> si.Counterfactuals:
    return si.make_counterfactuals("candidate", problems(max(2 * n, 200), sample), n)


def _on(
    method: Callable[..., Any], inputs: Callable[[int], Any], *more: Any, **options: Any
) -> Any:
    """Return the `prepare` of a method that takes the model and then one sample."""
    return lambda n: partial(method, model(), inputs(n), *more, **options)


def _on_heads(method: Callable[..., Any], *inputs: Callable[[int], Any]) -> Any:
    return lambda n: partial(method, model(), *(each(n) for each in inputs), _heads())


def _on_two(method: Callable[..., Any], which: tuple[str, int] = SOUND, **options: Any) -> Any:
    """Return the `prepare` of a method that searches on some twins and confirms on others."""
    return lambda n: partial(method, model(which), twins(n), twins(n, 1), **options)


def _making(method: Callable[..., Any], *first: Any) -> Any:
    return lambda n: partial(method, *first, n, seed=SEED)


def _each(n: int, call: Callable[[int], Any]) -> Callable[[], Any]:
    """For a method that has no size but the number of calls."""
    return lambda: [call(index) for index in range(n)]


def _of_each_problem(method: Callable[..., Any]) -> Any:
    def prepare(n: int) -> Callable[[], Any]:
        some, own = problems(n), model()
        return _each(n, lambda index: method(own, some[index]))

    return prepare


def grids_file(n: int, folder: Path) -> Path:
    lines = ("".join(map(str, grid)) for grid in si.naked_singles(n, seed=SEED, pool="train").grids)
    (path := folder / "grids.txt").write_text("\n".join(lines))
    return path


def short_recipe(updates: int) -> si.Recipe:
    """The default's updates, with data and final scores in step with their number."""
    sizes: Any = dict.fromkeys(("hidden_singles", "subtask_problems"), 92 * updates)
    scored: Any = dict.fromkeys(("validation_size", "test_size"), 2 * updates)
    return replace(si.RECIPES["fast"], name="short", **sizes, **scored)


class _Filled(si.Task):
    question = "is_taken"

    def line_answers(self, problems: si.Problems) -> Any:
        return ~problems.empty


def _task_problems(n: int) -> Callable[[], Any]:
    si.register("filled")(_Filled)
    return partial(si.task_problems, "filled", n, seed=SEED)


def _interchange(n: int) -> Callable[[], Any]:
    alignment = {"candidate": [si.Site("z", 0, "readout", 0)]}
    return partial(si.interchange, model(), si.CausalModel.built_in(), alignment, problems(600), n)


def _find_subspace(n: int) -> Callable[[], Any]:
    samples = _counterfactuals(n, 0), {"fresh": _counterfactuals(n, 1)}
    return partial(si.find_subspace, model(), si.Site("resid_pre", 1, "text"), *samples, epochs=5)


def _train_features(n: int) -> Callable[[], Any]:
    site, samples = si.Site("resid_pre", 1, "readout"), (problems(n), problems(n // 4 + 2, 1))
    return partial(si.train_features, model(), site, *samples, steps=n)


def _linear_probe(n: int) -> Callable[[], Any]:
    return partial(si.linear_probe, model(), "blocked", twins(n), {"fresh": twins(n // 2, 1)})


def _train(n: int) -> Callable[[], Any]:
    options: Any = {"recipe": short_recipe(n), "device": "cpu", "progress": False}
    return partial(si.train, SOUND[0], _folder(), steps=n, **options)


def _map_models(n: int) -> Callable[[], Any]:
    paths = [each.path for each in si.shipped_models() if each.recipe == "fast-3"]
    method = partial(si.twin_difference, twins=twins(16))
    stepwise = [path for path in paths if "direct" not in str(path)]
    return partial(si.map_models, stepwise[:n], method, device="cpu")


def _repair(n: int, failing: Model) -> None:
    try:
        si.repair(failing, n=n, sample_seed=SEED)
    except si.InputError as error:
        # On few puzzles the search may end with no edit. It has still done its work.
        if "no edit was found" not in str(error):
            raise


def _save(_: int) -> None:
    model().save(_folder() / "model.safetensors")


_NEURON = si.Site("post", 1, "readout", neuron=7)
_EDGES = ["embed -> L0H0 V", "L0H0 -> L1H0 Q", "L1H0 -> L2 MLP", "L2 MLP -> logits"]

CASES: dict[str, Case] = {
    "hidden_singles": Case(2000, "problems", _making(si.hidden_singles)),
    "naked_singles": Case(2000, "problems", _making(si.naked_singles)),
    "full_houses": Case(2000, "problems", _making(si.full_houses)),
    "task_problems": Case(2000, "problems", _task_problems),
    "make_twins": Case(500, "twins", _making(si.make_twins)),
    "make_minimal_pairs": Case(
        500, "problems", lambda n: partial(si.make_minimal_pairs, problems(n), "line2.row")
    ),
    "make_counterfactuals": Case(
        2000, "pairs", lambda n: partial(si.make_counterfactuals, "candidate", problems(2000), n)
    ),
    "audit_shortcuts": Case(2000, "problems", lambda n: partial(si.audit_shortcuts, problems(n))),
    "read_grids": Case(1000, "grids", lambda n: partial(si.read_grids, grids_file(n, _folder()))),
    "from_pretrained": Case(
        1, "calls", lambda n: _each(n, lambda _: Model.from_pretrained(*SOUND, device="cpu"))
    ),
    "save": Case(1, "calls", lambda n: _each(n, _save)),
    "to_torch and from_torch": Case(
        1, "calls", lambda n: _each(n, lambda _: Model.from_torch(model().to_torch(), SOUND[0]))
    ),
    "planted_model": Case(1, "calls", lambda n: _each(n, lambda _: si.planted_model(device="cpu"))),
    "verify": Case(1, "calls", lambda n: _each(n, lambda _: si.verify(model()))),
    "solve": Case(64, "problems", _on(Model.solve, problems)),
    "run_with_cache": Case(
        16, "problems", _on(Model.run_with_cache, lambda n: model().to_tokens(problems(n)))
    ),
    "evaluate": Case(40, "a set", lambda n: partial(si.evaluate, model(), n=n, sample_seed=SEED)),
    "run": Case(128, "problems", _on(si.run, problems, [si.Mean(si.Site("z", 1, "readout", 0))])),
    "activations": Case(128, "problems", _on(si.activations, problems, si.Site("resid_pre", 1))),
    "twin_difference": Case(64, "twins", _on(si.twin_difference, twins)),
    "attention_patterns": Case(64, "twins", _on(si.attention_patterns, twins)),
    "figure_2": Case(1, "calls", _of_each_problem(si.figure_2)),
    "logit_lens": Case(64, "twins", _on(si.logit_lens, twins)),
    "logit_attribution": Case(64, "twins", _on(si.logit_attribution, twins)),
    "linear_probe": Case(64, "twins", _linear_probe),
    "match_digits": Case(32, "twins", _on(si.match_digits, twins)),
    "split_attention": Case(32, "twins", _on(si.split_attention, twins)),
    "top_examples": Case(128, "problems", _on(si.top_examples, problems, _NEURON)),
    "patch": Case(8, "pairs", _on(si.patch, _pairs)),
    "patch_twins": Case(
        16, "twins", _on_heads(si.patch_twins, lambda n: twins(n).with_digit(1), twins)
    ),
    "patch_naked_into_hidden": Case(16, "twins", _on_heads(si.patch_naked_into_hidden, twins)),
    "patch_layouts": Case(16, "twins", _on_heads(si.patch_layouts, twins)),
    "knock_out": Case(16, "twins", _on(si.knock_out, twins, "blocker")),
    "force_attention": Case(16, "twins", _on(si.force_attention, twins, "candidate")),
    "cross_contexts": Case(4, "twins", _on(si.cross_contexts, twins)),
    "digit_rotation": Case(4, "problems", _on(si.digit_rotation, problems, ["resample"])),
    "attribute_paths": Case(16, "pairs", _on(si.attribute_paths, _pairs)),
    "patch_paths": Case(3, "pairs", _on(si.patch_paths, _pairs)),
    "trace_circuit": Case(2, "twins", _on_two(si.trace_circuit, steps=50)),
    "trace_edges": Case(2, "twins", _on_two(si.trace_edges)),
    "run_edges": Case(16, "twins", _on(si.run_edges, twins, _EDGES)),
    "interchange": Case(32, "pairs", _interchange),
    "find_subspace": Case(16, "pairs", _find_subspace),
    "train_features": Case(100, "problems and steps", _train_features),
    "weigh_hypotheses": Case(
        2, "twins", _on_two(si.weigh_hypotheses, FAILING, digit=FAILING_DIGIT)
    ),
    "repair": Case(16, "puzzles", lambda n: partial(_repair, n, model(FAILING))),
    "compare_models": Case(
        6, "twins", lambda n: partial(si.compare_models, model(), model(FAILING), twins(n))
    ),
    "map_models": Case(2, "models", _map_models),
    "explore": Case(1, "calls", _of_each_problem(si.explore)),
    "fine_tune": Case(
        2, "updates", lambda n: partial(si.fine_tune, model(), problems(200), steps=n)
    ),
    "train": Case(1, "updates", _train),
}
