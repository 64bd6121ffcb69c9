"""Patching sweeps against TransformerLens and nnsight; paths; and growth with more pairs."""

import contextlib
import io
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
import torch
from matrix_work import Products, rate
from timing import Row, Size, require_close, timed
from torch import Tensor
from transformer_lens import patching

import sudoku_interp as si

N_PAIRS = 64
_PEER_SITES = 8


class Peers:
    """Each peer costs the same at every site, so it is timed on a sample of them."""

    def __init__(self, model: si.HookedSudokuTransformer, pairs: si.Pairs, kind: str) -> None:
        self.model, self.kind, self.read = model, kind, pairs.readouts(all_lines=True)[0].tolist()
        length = self.read[-1] + 1
        self.tokens = model.to_tokens(pairs.recipient)[:, :length]
        self.cache = model.run_with_cache(model.to_tokens(pairs.donor)[:, :length])[1]
        self.positions = {role: at for at, role in enumerate(pairs.token_roles[:length])}

    def metric(self, logits: Tensor) -> Tensor:
        no, yes = map(self.model.to_single_token, ("no", "yes"))
        return (logits[..., self.read, no] - logits[..., self.read, yes]).mean(dim=(-1, -2))

    def transformer_lens(self, sites: list[si.Site]) -> Tensor:
        """The function behind every `get_act_patch_*`, which also takes a list of sites."""
        index = pd.DataFrame([(s.layer, self.positions[s.role], s.head) for s in sites]).dropna(
            axis=1
        )
        setter = (
            patching.layer_pos_head_vector_patch_setter
            if self.kind == "z"
            else patching.layer_pos_patch_setter
        )
        with contextlib.redirect_stderr(io.StringIO()):
            found = patching.generic_activation_patch(
                self.model, self.tokens, self.cache, self.metric, setter, self.kind, index_df=index
            )
        return torch.as_tensor(found)

    def nnsight(self, wrapped: Any, sites: list[si.Site], together: int) -> Tensor:
        found, n = [], len(self.tokens)
        for start in range(0, len(sites), together):
            some = sites[start : start + together]
            with wrapped.trace(self.tokens.repeat(len(some), 1)):
                for copy, site in enumerate(some):
                    block, rows = (
                        wrapped.blocks[site.layer],
                        slice(copy * n, (copy + 1) * n),
                    )
                    point = block.attn.hook_z if self.kind == "z" else block.hook_resid_pre
                    at = (
                        self.positions[site.role],
                        slice(None) if site.head is None else site.head,
                    )
                    if copy == 0 or site.layer != some[copy - 1].layer:
                        value = point.output
                    value[rows, *at] = self.cache[site.hook][:, *at]
                logits = wrapped.output.save()
            found.append(self.metric(logits.unflatten(0, (len(some), n))))
        return torch.cat(found)


def load(device: torch.device) -> si.HookedSudokuTransformer:
    """Return the paper's network."""
    return si.HookedSudokuTransformer.from_pretrained("digits-unpadded", device=device)


def matmul_rate(device: torch.device) -> float:
    square = torch.randn(2048, 2048, device=device)
    return 2 * 2048**3 / timed(lambda: square @ square, device, 3).seconds


def _checked_sites(effects: np.ndarray, count: int) -> np.ndarray:
    """Most sites have no effect, so half of those for the peers are the ones with the largest."""
    order = np.abs(effects.mean(axis=1)).argsort()[::-1]
    others = np.random.default_rng(0).choice(order[count // 2 :], count // 2, replace=False)
    return np.sort(np.concatenate([order[: count // 2], others]))


@torch.no_grad()
def compare_sweeps(device: torch.device, size: Size) -> Iterator[Row]:
    model, wrapped, n = load(device), None, 4 if size == "tiny" else N_PAIRS
    # The GPU job does not pack nnsight. A row's details name the peers that it was timed against.
    if find_spec("nnsight"):
        import nnsight

        wrapped = nnsight.NNsight(load(device))
    problems = si.hidden_singles(4 * n)
    other_grids = si.Pairs(problems[: 2 * n : 2], problems[2 * n + 1 :: 2])
    other_prompts = si.Pairs(problems[: 2 * n : 2], problems[1 : 2 * n : 2])
    for name, pairs, kind, target in (
        ("residual stream, grids differ", other_grids, "resid_pre", 12),
        ("head output, grids differ", other_grids, "z", 30),
        ("head output, prompts differ", other_prompts, "z", 150),
    ):
        peers = Peers(model, pairs, kind)
        sites = si.make_sites(model, peers.positions, kind)
        sweep = partial(si.patch, model, pairs, sites, all_lines=True)
        with Products() as products:
            first = timed(sweep, device)
        ours = min(first, timed(sweep, device), key=lambda run: run.seconds)
        picked = _checked_sites(ours.value.effect[0], _PEER_SITES)
        sample = [sites[index] for index in picked]
        expected = (ours.value.effect[0] + ours.value.recipient).mean(axis=1)[picked]
        runs = {"TransformerLens": timed(partial(peers.transformer_lens, sample), device, 2)}
        for together in (1, 4) if wrapped is not None else ():
            runs[f"nnsight, {together} at once"] = timed(
                partial(peers.nnsight, wrapped, sample, together), device, 1 + (together == 1)
            )
        error = max(require_close(name, expected, run.value, 1e-4) for run in runs.values())
        seconds = {peer: run.seconds * len(sites) / len(sample) for peer, run in runs.items()}
        fastest = min(seconds, key=seconds.__getitem__)
        details = {
            "sites": len(sites),
            "seconds": {
                "ours": round(ours.seconds, 2),
                **{k: round(v, 1) for k, v in seconds.items()},
            },
            "peak MB": {"ours": ours.megabytes, fastest: runs[fastest].megabytes},
            "largest difference": error,
        }
        if device.type == "cpu":
            work = sum(products.flops.values())
            details["GFLOP"] = round(work / 1e9)
            details["share of the matrix-multiply rate"] = round(
                work / ours.seconds / rate("float32"), 2
            )
        yield Row(name, seconds[fastest] / ours.seconds, target, details)


def compare_paths(device: torch.device, size: Size) -> Iterator[Row]:
    model, twins = load(device), si.make_twins(N_PAIRS)
    for name, pairs in (
        ("twins", si.Pairs(twins.blocked, twins.free)),
        (
            "Naked into Hidden Singles",
            si.Pairs(twins.with_digit(5).as_naked_singles().free, twins.with_digit(5).free),
        ),
    ):
        exact = timed(partial(si.patch_paths, model, pairs), device)
        for steps in (1, 5):
            estimate = timed(partial(si.attribute_paths, model, pairs, steps=steps), device)
            agreement = {k: round(v, 2) for k, v in exact.value.agreement(estimate.value).items()}
            details = {"paths": len(exact.value.effect), **agreement}
            yield Row(
                f"attribution against exact paths, {name}, {steps} steps",
                exact.seconds / estimate.seconds,
                None,
                details,
            )


def growth(device: torch.device, size: Size) -> Iterator[Row]:
    model, problems = load(device), si.hidden_singles(6000)
    sites = si.make_sites(model, ["candidate", "readout"], ["z", "mlp_out", "pattern"])
    for n, budget in ((300, 2.0), (3000, 2.0), (300, 0.1)):
        pairs = si.Pairs(problems[: 2 * n : 2], problems[1 : 2 * n : 2])
        with si.memory_budget(budget):
            run = timed(partial(si.patch, model, pairs, sites), device)
        details = {"sites": len(sites), "seconds": round(run.seconds, 1), "peak MB": run.megabytes}
        yield Row(f"{n} pairs, budget {budget} GB", details=details)
