"""Move weights to and from stock torch modules around an `nn.TransformerEncoder`."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from sudoku_interp.errors import InputError
from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.model.fast_paths import require_unchanged
from sudoku_interp.model.modes import own_modes, seeded
from sudoku_interp.model.network import Network
from sudoku_interp.sudoku.geometry import N_CELLS, SIZE
from sudoku_interp.tasks import model_settings
from sudoku_interp.tasks.conditions import Condition
from sudoku_interp.tasks.generate import hidden_singles
from sudoku_interp.tasks.vocabulary import FIRST_WORD, MAX_TEXT, WORDS

_MODULES: dict[str, type[nn.Module]] = {
    **dict.fromkeys(("cells", "rows", "columns", "words"), nn.Embedding),
    "encoder": nn.TransformerEncoder,
    "decoder": nn.Linear,
}
#: The schemes that are no more than an embedding and a mask.
_SCHEMES = ("sinusoidal", "alibi", "alibi-whole", "srl", "srl-learned", "none")
#: A block's weights that are a stock layer's own, or their transposes.
_ALIKE = {
    "attn.b_O": "self_attn.out_proj.bias",
    "mlp.W_in": "linear1.weight",
    "mlp.b_in": "linear1.bias",
    "mlp.W_out": "linear2.weight",
    "mlp.b_out": "linear2.bias",
    "ln1.w": "norm1.weight",
    "ln1.b": "norm1.bias",
    "ln2.w": "norm2.weight",
    "ln2.b": "norm2.bias",
}
#: The logit of a token that the stock decoder does not have.
_NEVER = -1e4
_TOLERANCE = 1e-2


class _Stock(nn.Module):
    positions: Tensor
    mask: Tensor
    row_of_cell: Tensor
    column_of_cell: Tensor

    def __init__(self, model: Network) -> None:
        super().__init__()
        cfg = model.cfg
        self.cells = nn.Embedding(FIRST_WORD, cfg.d_model)
        self.rows = nn.Embedding(SIZE, cfg.d_model // 2)
        self.columns = nn.Embedding(SIZE, cfg.d_model // 2)
        self.words = nn.Embedding(cfg.d_vocab - FIRST_WORD, cfg.d_model)
        # With its default activation, torch takes a fast path that reads a bias as a plain mask.
        layer = nn.TransformerEncoderLayer(
            *(cfg.d_model, cfg.n_heads, cfg.d_mlp, cfg.dropout, torch.relu, cfg.eps),
            batch_first=True,
            norm_first=cfg.norm == "pre",
        )
        final = nn.LayerNorm(cfg.d_model, cfg.eps) if cfg.final_norm else None
        self.encoder = nn.TransformerEncoder(layer, cfg.n_layers, final, enable_nested_tensor=False)
        self.decoder = nn.Linear(cfg.d_model, cfg.d_vocab)
        n_ids = cfg.srl_labels if model.positions.draws_ids else MAX_TEXT
        ids = torch.arange(n_ids, device=model.device)[None]
        self.register_buffer("positions", model.positions.embed(ids)[0].detach())
        self.register_buffer("mask", model.full_bias(ids[:, :MAX_TEXT])[0])
        self.register_buffer("row_of_cell", torch.arange(N_CELLS) // SIZE)
        self.register_buffer("column_of_cell", torch.arange(N_CELLS) % SIZE)
        self.has_mask_for_each_head = len(self.mask) > 1

    def forward(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos d_vocab"]:
        return self._logits(tokens, self.positions.narrow(0, 0, tokens.size(1) - N_CELLS))

    def _logits(self, tokens: Tensor, positions: Tensor) -> Tensor:
        rows, columns = self.rows(self.row_of_cell), self.columns(self.column_of_cell)
        cells = self.cells(tokens[:, :N_CELLS]) + torch.cat([rows, columns], dim=1)
        words = self.words(tokens[:, N_CELLS:] - FIRST_WORD) + positions
        mask = self.mask.narrow(1, 0, tokens.size(1)).narrow(2, 0, tokens.size(1))
        mask = mask.repeat(tokens.size(0), 1, 1) if self.has_mask_for_each_head else mask[0]
        stream = self.encoder(torch.cat([cells, words], dim=1), mask, is_causal=False)
        return self.decoder(stream)


class _StockWithLabels(_Stock):
    def forward(self, tokens: Tensor, position_ids: Tensor) -> Tensor:  # type: ignore[override]
        return self._logits(tokens, nn.functional.embedding(position_ids, self.positions))


def _views(plain: Any, cfg: SudokuConfig) -> dict[str, Tensor]:
    """Return the stock modules' weights that need no reordering, as views with our names."""
    views = {"embed.W_row": plain.rows.weight, "embed.W_column": plain.columns.weight}
    for index, layer in enumerate(plain.encoder.layers):
        own, heads = layer.state_dict(), (cfg.n_heads, cfg.d_head)
        block = {ours: own[theirs].t() for ours, theirs in _ALIKE.items()}
        block["attn.W_O"] = own["self_attn.out_proj.weight"].T.unflatten(0, heads)
        weights = own["self_attn.in_proj_weight"].unflatten(0, (3, *heads)).mT
        biases = own["self_attn.in_proj_bias"].unflatten(0, (3, *heads))
        for part, weight, bias in zip("QKV", weights, biases, strict=True):
            block |= {f"attn.W_{part}": weight, f"attn.b_{part}": bias}
        views |= {f"blocks.{index}.{name}": view for name, view in block.items()}
    if cfg.final_norm:
        views |= {"ln_final.w": plain.encoder.norm.weight, "ln_final.b": plain.encoder.norm.bias}
    return views


def export(model: Network) -> nn.Module:
    """Return a copy of the model as a traced module, which holds only torch's own classes."""
    require_unchanged(model, "to_torch")
    cfg = model.cfg
    lacking = {
        f"positions={cfg.positions!r}": cfg.positions not in _SCHEMES,
        "own_digits": cfg.own_digits,
        "grid_sees_prompt": cfg.grid_sees_prompt,
        "heads whose widths do not add up to d_model": cfg.n_heads * cfg.d_head != cfg.d_model,
    }
    for feature, is_used in lacking.items():
        if is_used:
            raise InputError(f"torch's own encoder cannot stand for a model with {feature}.")
    with seeded(0), own_modes(model.device):
        kind = _StockWithLabels if model.positions.draws_ids else _Stock
        plain, ours = kind(model).to(model.device, cfg.dtype), model.state_dict()
        for name, view in _views(plain, cfg).items():
            view.copy_(ours[name])
        plain.cells.weight.copy_(ours["embed.W_E"][:FIRST_WORD])
        plain.words.weight.copy_(ours["embed.W_E"][FIRST_WORD:])
        plain.decoder.weight.copy_(ours["unembed.W_U"].T)
        plain.decoder.bias.copy_(ours["unembed.b_U"])
    graph = torch.fx.Tracer().trace(plain)
    # A saved graph would otherwise import jaxtyping for its annotations.
    for node in graph.nodes:
        node.type = None
    return torch.fx.GraphModule(plain, graph, "SudokuTransformer").train(model.training)


def config_of(plain: Any, condition: Condition, settings: dict[str, Any]) -> SudokuConfig:
    """Return the config of the stock modules' sizes. `settings` override the condition's."""
    for name, kind in _MODULES.items():
        if not isinstance(found := getattr(plain, name, None), kind):
            raise InputError(
                f"the module needs an nn.{kind.__name__} called {name}, and has "
                f"{'none' if found is None else f'a {type(found).__name__}'}."
            )
    layer = plain.encoder.layers[0]
    chosen = {name: getattr(condition, name) for name in model_settings.NAMES}
    # A model that learned to write the question word does as well when it is given it.
    readings: dict[str, Any] = {"question_supplied": True}
    readings |= {name: value for name, value in chosen.items() if value is not None}
    if condition.positions == "alibi":
        readings["positions"] = "alibi-whole"
    sizes: dict[str, Any] = {
        "d_model": layer.linear1.in_features,
        "d_mlp": layer.linear1.out_features,
        "n_heads": layer.self_attn.num_heads,
        "n_layers": len(plain.encoder.layers),
        "norm": "pre" if layer.norm_first else "post",
        "final_norm": plain.encoder.norm is not None,
        "dropout": layer.dropout.p,
        "eps": layer.norm1.eps,
        "new_words": condition.new_words,
    }
    return SudokuConfig(**(sizes | readings | settings), device="cpu")


def copy_from(plain: Any, model: Network, words: Sequence[str] | None) -> None:
    """Give a model on the CPU the stock modules' weights, and check that the two then agree."""
    own_words = (*WORDS, *model.cfg.new_words)
    words = list(own_words if words is None else words)
    if missing := [word for word in own_words if word not in words]:
        raise InputError(f"words must list the module's words in order, and it lacks {missing}.")
    if plain.words.num_embeddings != len(words):
        raise InputError(
            f"the module embeds {plain.words.num_embeddings} words, and {len(words)} are named. "
            "Pass words=[...], in the module's order."
        )
    if plain.decoder.out_features - len(words) not in (0, FIRST_WORD):
        raise InputError(
            f"the decoder has {plain.decoder.out_features} outputs. It needs one for each of the "
            f"{len(words)} words, with or without {FIRST_WORD} for the cells before them."
        )
    with own_modes(model.device):
        plain = deepcopy(plain).to("cpu", torch.float32).eval()
        order = torch.tensor([words.index(word) for word in own_words])
        try:
            model.load_state_dict(_weights(plain, model, order))
        except (KeyError, AttributeError, RuntimeError) as error:
            raise InputError(f"the module's weights do not fit our model: {error}") from None
        _require_agreement(plain, model.eval(), order)


def _weights(plain: Any, model: Network, order: Int[Tensor, "word"]) -> dict[str, Tensor]:
    weights = _views(plain, model.cfg)
    weights["embed.W_E"] = torch.cat([plain.cells.weight, plain.words.weight[order]])
    W, b = plain.decoder.weight, plain.decoder.bias
    b = W.new_zeros(len(W)) if b is None else b
    if len(W) == plain.words.num_embeddings:
        W = torch.cat([W.new_zeros(FIRST_WORD, W.shape[1]), W])
        b = torch.cat([b.new_full([FIRST_WORD], _NEVER), b])
    ids = torch.cat([torch.arange(FIRST_WORD), FIRST_WORD + order])
    weights |= {"unembed.W_U": W[ids].T, "unembed.b_U": b[ids]}
    if "positions.W_pos" in model.state_dict():
        weights["positions.W_pos"] = plain.positions
    return weights


def _require_agreement(plain: Any, model: Network, order: Int[Tensor, "word"]) -> None:
    """The weights do not say how a module masks, scales or places its tokens, so run both."""
    tokens = torch.as_tensor(hidden_singles(8).tokens_for(model.cfg.new_words)).long()
    cells, text = tokens.tensor_split([N_CELLS], dim=1)
    their_tokens = torch.cat([cells, FIRST_WORD + order[text - FIRST_WORD]], dim=1)
    labels = [model.position_ids(tokens)] if model.positions.draws_ids else []
    # With gradients on, torch's encoder takes the path that it took in training.
    with torch.enable_grad():
        logits = plain.requires_grad_()(their_tokens, *labels)
    theirs = logits[:, -text.shape[1] :, -plain.words.num_embeddings :][..., order]
    difference = (theirs - model(tokens)[:, N_CELLS:, FIRST_WORD:]).abs().max().item()
    if not difference < _TOLERANCE:
        raise InputError(
            f"with the same weights, our logits differ from the module's by {difference:.3g}, "
            f"so it computes something else. Ours has positions={model.cfg.positions!r}, a ReLU, "
            "unscaled embeddings, and cells that see no text. Pass any setting that differs, "
            'such as positions="alibi".'
        )
