"""Describe the public interface and sample its numbers, for whichever copy of the package is first.

    PYTHONPATH=CHECKOUT_OF_A_RELEASE python tests/release.py tests/stored/release-COMMIT

writes the files that test_release.py holds every later version to.
"""

import dataclasses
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
    return [
        [
            p.name,
            p.kind.name,
            None if p.default is p.empty else re.sub(" at 0x.*", "", repr(p.default)),
        ]
        for p in inspect.signature(function).parameters.values()
    ]


def members(kind):
    """Our own public attributes of a class, with the parameters of those that are methods."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("sudoku_interp")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    found = {name: getattr(kind, name, None) for name in sorted(names) if not name.startswith("_")}
    return {
        n: parameters(value) if inspect.isfunction(value) or inspect.ismethod(value) else None
        for n, value in found.items()
    }


def interface():
    found = {}
    for name in si.__all__:
        value = getattr(si, name)
        if isinstance(value, dict):
            found |= {f"{name}[{key}]": dataclasses.asdict(item) for key, item in value.items()}
        elif name != "InputError":
            found[name] = parameters(value)
        if inspect.isclass(value):
            found |= {f"{name}.{member}": entry for member, entry in members(value).items()}
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            for flag in (*option.opts, *option.secondary_opts):
                found[f"sudoku-interp {name} {flag}"] = [[option.required, repr(option.default)]]
    return json.loads(json.dumps(found))


def numbers():
    """Small samples from every method. What is drawn at random has tests of its own."""
    load = si.HookedSudokuTransformer.from_pretrained
    model, problems = load("digits-unpadded", 3, device="cpu"), si.hidden_singles(4, seed=1)
    twins, fresh = (si.make_twins(4, line=None, seed=seed) for seed in (1, 2))
    held_out, pairs = twins.with_digit(4), si.Pairs(problems[::2], problems[1::2])
    sites = si.make_sites(model, ["candidate", "readout"])[::9]
    heads, ends = si.make_sites(model, "readout", "pattern")[::4], si.Site("q", 2, "all", 0)
    small = load("digits-unpadded", 1, recipe="fast-1", device="cpu")
    circuit = si.trace_circuit(small, twins.with_digit(1), fresh.with_digit(1), steps=4, keep=0.3)
    split, transfer = (
        si.split_attention(model, held_out),
        si.patch_naked_into_hidden(model, held_out, sites),
    )
    scores = {
        k: v
        for k, v in si.evaluate(model, n=40).scores.items()
        if k.split("/")[0] not in ("within", "held_out")
    }
    with torch.no_grad():
        logits = {
            f"logits of {name}": (m := load(name, device="cpu"))(m.to_tokens(problems))[:, 51]
            for name in ("digits-unpadded", "digits-alibi", "all-direct")
        }
    found = {
        **logits,
        "hidden_singles": si.hidden_singles(6, si.Scope(digits=(4, 5)), seed=2, clumping=4).tokens,
        "full_houses": si.full_houses(6, seed=2, wrong_digit_share=0.5).tokens,
        "naked_singles": si.naked_singles(6, lines=2, layout="spaced", seed=2).tokens,
        "make_twins": twins.free.tokens,
        "evaluate": [[s["final_answer"], s["whole_sequence"]] for s in scores.values()],
        "attention_patterns": si.attention_patterns(model, held_out).by_role().mean(axis=(1, 3)),
        "twin_difference": si.twin_difference(model, held_out),
        "patch": si.patch(model, pairs, sites, all_lines=True).effect,
        "patch_naked_into_hidden": transfer.effect,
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
        "split_attention": [
            split.terms.sum(axis=(2, 3)),
            split.rest,
            split.written.sum(axis=(2, 3)),
        ],
        "weigh_hypotheses": si.weigh_hypotheses(model, twins, fresh, 4).to_frame()["value"][
            [0, 1, 3]
        ],
    }
    return {name: np.asarray(value, dtype=float).round(4).tolist() for name, value in found.items()}


if __name__ == "__main__":
    for part in (interface, numbers):
        lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in part().items()]
        (Path(sys.argv[1]) / f"{part.__name__}.json").write_text(
            "{\n" + ",\n".join(lines) + "\n}\n"
        )
