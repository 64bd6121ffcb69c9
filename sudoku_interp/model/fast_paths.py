"""The one question that decides between a fast path and plain forward passes.

The key-value cache, training's shared pass and packed patching each call the model's parts
themselves. They give the model's true outputs only if nothing has changed what `forward` computes.
"""

from typing import Any

import torch
from torch import nn
from transformer_lens.hook_points import HookPoint

from sudoku_interp.errors import InputError
from sudoku_interp.model.attention import Attention
from sudoku_interp.model.block import Block
from sudoku_interp.model.dropout import Dropout
from sudoku_interp.model.hooks import has_hooks
from sudoku_interp.model.internals import unwrapped
from sudoku_interp.model.layers import MLP, Embed, LayerNorm, NoNorm, Unembed
from sudoku_interp.model.network import Network
from sudoku_interp.model.positions import SCHEMES, Positions
from sudoku_interp.tasks.vocabulary import MAX_TEXT

_COMPUTING = (
    *("__call__", "forward", "embed_grid", "embed_text", "embedding_rows", "position_ids"),
    *("grid_bias", "text_bias", "full_bias", "attention_bias", "rotary_positions", "each_block"),
    *("project", "finish", "weights", "attend", "quickly", "read_out"),
    *("attention_input", "_attention_input", "after_attention"),
    *("_project", "_project_for_each_head", "_finish", "_attend_by_products", "write"),
)
_PARTS = (
    Block,
    Attention,
    MLP,
    LayerNorm,
    NoNorm,
    Embed,
    Unembed,
    Dropout,
    HookPoint,
    nn.ModuleList,
)
#: Each class's methods as they were defined, so that a method replaced on the class is noticed too.
_ORIGINALS: dict[type, dict[str, Any]] = {
    kind: {name: getattr(kind, name) for name in _COMPUTING if hasattr(kind, name)}
    for kind in (Network, *_PARTS)
}
_OUR_SCHEMES = set(SCHEMES.values())


def what_is_replaced(model: nn.Module) -> str | None:
    """Return the first method or module that is not ours, in words, or None if all are."""
    model = unwrapped(model)
    for name, module in model.named_modules():
        if name == "positions" or name.startswith("positions."):
            continue
        kind = type(module) if name else Network
        if kind not in _ORIGINALS:
            return f"its module {name} is a {kind.__name__}"
        for method, original in _ORIGINALS[kind].items():
            if method in vars(module) or getattr(type(module), method) is not original:
                return f"its method {f'{name}.' if name else ''}{method} is replaced"
    blocks: Any = model.blocks
    if len(blocks) != model.cfg.n_layers or len(set(blocks)) != len(blocks):
        return "its blocks are not those that its config describes"
    return None


def what_is_changed(model: Network) -> str | None:
    """Return why the model may not compute what its weights and config say, or None if it does."""
    # What `torch.compile` returns may have hooks of its own, around the model inside it.
    if model.is_hooked() or has_hooks(model):
        return "it has hooks attached"
    if replaced := what_is_replaced(model):
        return replaced
    if type(model.positions) not in _OUR_SCHEMES and not _is_token_by_token(
        model.positions, model.device
    ):
        return "its position scheme treats a token differently in a shorter text"
    return None


def require_unchanged(model: Network, action: str, hooks_allowed: bool = False) -> None:
    """Refuse for a method that reads the weights themselves, and so has no plain path."""
    if reason := what_is_replaced(model) if hooks_allowed else what_is_changed(model):
        raise InputError(f"{action} cannot honour hooks or changed code, and {reason}.")


@torch.no_grad()
def _is_token_by_token(scheme: Positions, device: torch.device) -> bool:
    """The fast paths ask a scheme about a few tokens at a time. Test that on part of a text."""
    cfg = scheme.cfg
    part = slice(3, 11)
    was_training = scheme.training
    x = torch.ones(1, MAX_TEXT, cfg.n_heads, cfg.d_head, device=device, dtype=cfg.dtype)
    try:
        scheme.eval()
        ids, shorter = (scheme.ids(1, length, device) for length in (MAX_TEXT, part.stop))
        results = [
            (ids[:, : part.stop], shorter),
            (scheme.embed(ids)[:, part], scheme.embed(ids[:, part])),
            (scheme.rotate(x, ids)[:, part], scheme.rotate(x[:, part], ids[:, part])),
        ]
        if (bias := scheme.bias(ids, ids)) is not None:
            results.append((bias[..., part, : part.stop], scheme.bias(ids[:, part], shorter)))  # type: ignore[arg-type]
    finally:
        scheme.train(was_training)
    return all(a.shape == b.shape and torch.allclose(a, b, atol=1e-5) for a, b in results)
