"""A forward pass with fused norms and attention, for a model whose code is our own.

Every hook point of a `Site` still fires. Ask `what_is_changed` before attaching your own hooks.
"""

from typing import NamedTuple

from jaxtyping import Float, Int
from torch import Tensor

from sudoku_interp.model.attention import Heads
from sudoku_interp.model.layers import Stream
from sudoku_interp.model.network import Network, PositionIds, Tokens
from sudoku_interp.sudoku.geometry import N_CELLS


class Start(NamedTuple):
    """What an earlier pass had at the start of a layer, so that this one can begin there."""

    layer: int
    resid: Stream
    q: Heads
    k: Heads
    v: Heads


def quick_pass(
    model: Network,
    tokens: Tokens,
    ids: PositionIds | None = None,
    read: Int[Tensor, "read"] | None = None,
    start: Start | None = None,
) -> Float[Tensor, "batch read d_vocab"]:
    """Return the logits at the positions in `read`, or at all.

    After its queries, keys and values, the last layer runs at those positions alone.
    """
    ids = model.position_ids(tokens, ids)
    bias, rotate = model.attention_bias(tokens[:, N_CELLS:], ids), model.rotary_positions(ids)
    resid = start.resid if start else model(tokens, ids, stop_at_layer=0)
    for layer, block in list(model.each_block())[start.layer if start else 0 :]:
        if start and layer == start.layer:
            q, k, v = start[2:]
        else:
            resid = block.hook_resid_pre(resid)
            q, k, v = block.project(resid)
        q, k = rotate(q), rotate(k)
        if read is not None and layer == model.cfg.n_layers - 1:
            resid, q, bias = resid[:, read], q[:, read], bias[:, :, read]
        resid = block.finish(resid, q, k, v, bias)
    return model.read_out(resid)
