"""Record what a release's docs show, and a sample of its numbers.

    PYTHONPATH=CHECKOUT_OF_A_RELEASE python tests/release.py tests/stored/release-COMMIT

writes the files that test_release.py holds every later version to.
"""

import dataclasses
import hashlib
import inspect
import json
import re
import sys
from pathlib import Path

import numpy as np
import torch
import typer

import sudoku_interp as si
from sudoku_interp.cli.app import app


def parameters(function):
    """Return each parameter's name, kind and default. Only a plain default is spelled out."""
    found = []
    for each in inspect.signature(function).parameters.values():
        is_plain = isinstance(each.default, str | float | int | tuple | None)
        default = repr(each.default) if is_plain else "..."
        found.append([each.name, each.kind.name, None if each.default is each.empty else default])
    return found


def members(kind):
    """Return our own public attributes of a class, with the parameters of its methods."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("sudoku_interp")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    found = {name: getattr(kind, name, None) for name in sorted(names) if not name.startswith("_")}
    return {
        name: parameters(v) if inspect.isroutine(v) and callable(v) else None
        for name, v in found.items()
    }


def interface():
    """Return every public name, member and flag of the package that was imported."""
    found = {}
    for name in si.__all__:
        value = getattr(si, name)
        if isinstance(value, dict):
            # The name "fast" stands for the newest of its versions.
            versioned = {key: item for key, item in value.items() if key == item.name}
            found |= {f"{name}[{key}]": dataclasses.asdict(item) for key, item in versioned.items()}
        elif inspect.isclass(value) and issubclass(value, si.Result | si.Diagnosis | Exception):
            found[name] = None
        else:
            found[name] = parameters(value)
        if inspect.isclass(value):
            found |= {f"{name}.{member}": entry for member, entry in members(value).items()}
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            default = None if option.required else repr(option.default)
            for flag in (*option.opts, *option.secondary_opts):
                found[f"sudoku-interp {name} {flag}"] = [[flag, "FLAG", default]]
    return json.loads(json.dumps(found))


def documented():
    """Return the interface, without the members of classes that no page or notebook shows."""
    checkout = Path(si.__file__).parent.parent
    reference = (checkout / "docs/reference.md").read_text("utf-8")
    entries = {re.match(r"\w+", entry)[0]: entry for entry in reference.split("### `")[1:]}
    pages = [checkout / "README.md", *checkout.glob("docs/*.md"), *checkout.glob("notebooks/*")]
    guides = "".join(page.read_text("utf-8") for page in pages if page.name != "reference.md")

    def is_shown(name):
        owner, _, member = name.partition(".")
        if not member or owner not in entries:
            return True
        in_reference = re.search(rf"`\.{member}\b", entries[owner])
        return in_reference or re.search(rf"(?<!\bnp)(?<!\bsi)\.{member}\b", guides)

    return {name: entry for name, entry in interface().items() if is_shown(name)}


def weights():
    paths = [model.path for model in si.shipped_models()] + list(si.shipped_snapshots()["path"])
    return {
        f"{path.parent.name}/{path.name}": hashlib.sha256(path.read_bytes()).hexdigest()
        for path in paths
    }


def load(name, seed=0, recipe="fast-2"):
    return si.HookedSudokuTransformer.from_pretrained(name, seed, recipe=recipe, device="cpu")


def seeded_problems():
    singles = si.hidden_singles(40, seed=2)
    counterfactuals = si.make_counterfactuals("candidate", singles, 4, seed=2)
    return {
        "hidden_singles": si.hidden_singles(6, si.Scope(digits=(4, 5)), seed=2, clumping=4).tokens,
        "strict hidden_singles": si.hidden_singles(4, seed=2, strict=True).tokens,
        "full_houses": si.full_houses(6, seed=2, wrong_digit_share=0.5).tokens,
        "naked_singles": si.naked_singles(6, lines=2, layout="spaced", seed=2).tokens,
        "make_twins": si.make_twins(4, line=None, seed=1).free.tokens,
        "make_minimal_pairs": si.make_minimal_pairs(singles[:4], "line1.row").tokens(),
        "make_counterfactuals": counterfactuals.pairs.tokens(),
    }


@torch.no_grad()
def forward_passes():
    problems = si.hidden_singles(2, seed=1)
    models = {name: load(name) for name in ("digits-unpadded", "digits-alibi", "all-direct")}
    models["the planted model"] = si.planted_model(device="cpu")
    found = {f"logits of {name}": m(m.to_tokens(problems))[:, 51] for name, m in models.items()}
    model = models["digits-unpadded"]
    _, cache = model.run_with_cache(model.to_tokens(problems))
    stack = cache.decompose_resid(pos_slice=51)
    return found | {"logit_attrs": cache.logit_attrs(stack, "no", "yes", pos_slice=51)}


def interventions():
    model = load("digits-unpadded", 3)
    problems = si.hidden_singles(4, si.Scope(digits=(4,)), seed=1)
    head = si.Site("z", 2, "readout", head=0)
    direction = si.Site("resid_mid", 2, "readout", direction=torch.arange(160.0))
    changes = [si.Zero(head), si.Mean(head), si.Add(direction, 2.0)]
    replies = model.solve(problems, interventions=[si.Zero(head)])
    return {
        "activations": si.activations(model, problems, head),
        "run": [si.run(model, problems, [change], line=2) for change in changes],
        "solve": [list(map(model.to_single_token, reply.text.split())) for reply in replies],
    }


def methods():
    """Leave out what is drawn at random, and what CHANGELOG.md lists as corrected."""
    model = load("digits-unpadded", 3)
    small = load("digits-unpadded", 1, "fast-1")
    problems = si.hidden_singles(4, seed=1)
    twins, fresh = (si.make_twins(4, line=None, seed=seed) for seed in (1, 2))
    held_out = twins.with_digit(4)
    pairs = si.Pairs(problems[::2], problems[1::2])
    sites = si.make_sites(model, ["candidate", "readout"])[::9]
    heads = si.make_sites(model, "readout", "pattern")[::4]
    ends = si.Site("q", 2, "all", 0)
    circuit = si.trace_circuit(small, twins.with_digit(1), fresh.with_digit(1), steps=4, keep=0.3)
    split = si.split_attention(model, held_out)
    scores = si.evaluate(model, n=40).scores
    hypotheses = si.weigh_hypotheses(model, twins, fresh, 4).to_frame()
    return {
        "evaluate": [scores[name]["whole_sequence"] for name in ("full_house", "naked_single")],
        "attention_patterns": si.attention_patterns(model, held_out).by_role().mean(axis=(1, 3)),
        "twin_difference": si.twin_difference(model, held_out),
        "patch": si.patch(model, pairs, sites, all_lines=True).effect,
        "patch_naked_into_hidden": si.patch_naked_into_hidden(model, held_out, sites).effect,
        "patch_layouts": si.patch_layouts(model, held_out, sites[:5]).effect,
        "patch_paths": si.patch_paths(model, pairs, receivers=ends).effect,
        "attribute_paths": si.attribute_paths(model, pairs, receivers=ends, steps=2).effect,
        "digit_rotation": si.digit_rotation(small, problems[1:3], ["mean", "zero"]).ablated_margin,
        "logit_lens": si.logit_lens(model, held_out).values,
        "logit_attribution": si.logit_attribution(model, held_out).values,
        "linear_probe": si.linear_probe(model, "blocked", twins, {"fresh": fresh}).accuracy[:, 2:],
        "knock_out": si.knock_out(model, twins, "blocker", heads).effect,
        "force_attention": si.force_attention(model, held_out, "candidate", heads).effect,
        "trace_circuit": circuit.whole,
        "cross_contexts": si.cross_contexts(model, twins, [4]).twin_difference,
        "match_digits": si.match_digits(model, twins).preference,
        "split_attention": [split.terms.sum(axis=(2, 3)), split.written.sum(axis=(2, 3))],
        "weigh_hypotheses": hypotheses["value"][[0, 1, 3]],
    }


def numbers():
    found = seeded_problems() | forward_passes() | interventions() | methods()
    return {name: np.asarray(value, dtype=float).round(4).tolist() for name, value in found.items()}


if __name__ == "__main__":
    for part in (documented, numbers, weights):
        lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in part().items()]
        text = "{\n" + ",\n".join(lines) + "\n}\n"
        (Path(sys.argv[1]) / f"{part.__name__}.json").write_text(text)
