"""Edge attribution and faithfulness, against TransformerLens's own, on a pre-norm model."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from timing import Row, Size, require_close, timed
from transformer_lens.tools.analysis import attribution_patching as lens

import sudoku_interp as si
from sudoku_interp.engine.metrics import logit_difference

TARGET, _CIRCUIT = 5, 100
_PAIRS = {"full": 16, "quick": 8, "tiny": 2}


def _name(node: lens.Node) -> str:
    if node.kind in ("embed", "logits"):
        return node.kind
    if node.head is None:
        return f"L{node.layer} MLP"
    part = "" if node.kind == "attn_head_out" else f" {node.kind[0].upper()}"
    return f"L{node.layer}H{node.head}{part}"


def _metric(logits: torch.Tensor) -> torch.Tensor:
    return logit_difference(logits[0, -1])


def _own_metric(logits: torch.Tensor, pairs: si.Pairs) -> torch.Tensor:
    """The default metric, without its rule that a gap must reach one logit."""
    return logit_difference(logits)


def compare_edges(device: torch.device, size: Size) -> Iterator[Row]:
    """TransformerLens refuses post-norm, so this is a random pre-norm model."""
    config = si.HookedSudokuTransformer.from_pretrained(
        "digits-unpadded", recipe="fast-2", device=device
    ).cfg
    smaller: dict[str, Any] = {"n_heads": 2, "n_layers": 2} if size == "tiny" else {}
    torch.manual_seed(0)
    model = si.HookedSudokuTransformer(replace(config, norm="pre", **smaller)).eval()
    twins, fresh = (si.make_twins(_PAIRS[size], seed=seed) for seed in (0, 1))
    # With the digits rotated, every cell and the prompt differ, so no pass can be skipped.
    both = si.Problems.of([twins.free.rotate(1), twins.blocked])
    # Faithfulness needs a clear gap, so the side with the lower metric is always the donor.
    ranks = si.run(model, both).reshape(2, -1).argsort(axis=0)
    pairs = si.Pairs(*(both[rank * len(twins) + np.arange(len(twins))] for rank in ranks))
    clean, corrupt = (
        model.to_tokens(side)[:, : pairs.readout[0] + 1] for side in (pairs.recipient, pairs.donor)
    )
    options: dict[str, Any] = {"ranking": "gradients", "steps": 1, "sizes": [], "random": 0}
    ours = timed(lambda: si.trace_edges(model, pairs, fresh, **options), device, 2)
    by_edge = lens.EdgeAttributionConfig(granularity="edge")
    theirs = timed(lambda: lens.attribution_patch(model, clean, corrupt, _metric, by_edge), device)
    groups = defaultdict(list)
    for edge in theirs.value.edge_scores:
        groups[f"{_name(edge[0])} -> {_name(edge[1])}"].append(edge)
    frame = ours.value.to_frame()
    summed = [sum(theirs.value.edge_scores[each] for each in groups[n]) for n in frame["edge"]]
    error = require_close("edge attribution", frame["attribution"].tolist(), summed, 1e-5)
    details = {"pairs": len(pairs), "edges": len(frame), "difference": error}
    seconds = {"ours": round(ours.seconds, 2), "peer": round(theirs.seconds, 2)}
    yield Row(
        "edge attribution", theirs.seconds / ours.seconds, TARGET, details | {"seconds": seconds}
    )

    names = ours.value.circuit(min(_CIRCUIT, len(frame) // 2))
    circuit = [edge for name in names for edge in groups[name]]

    def share() -> float:
        found = [
            lens.faithfulness(model, one[None], other[None], _metric, circuit)
            for one, other in zip(clean, corrupt, strict=True)
        ]
        gaps = [each.full_metric - each.corrupt_metric for each in found]
        return sum(each.recovered * gap for each, gap in zip(found, gaps, strict=True)) / sum(gaps)

    ours = timed(lambda: si.run_edges(model, pairs, names, metric=_own_metric)["value"], device, 2)
    theirs = timed(share, device)
    error = require_close("faithfulness", ours.value, theirs.value, 1e-3)
    details = {"pairs": len(pairs), "edges": len(names), "difference": error}
    seconds = {"ours": round(ours.seconds, 2), "peer": round(theirs.seconds, 2)}
    yield Row(
        "edge faithfulness", theirs.seconds / ours.seconds, TARGET, details | {"seconds": seconds}
    )
