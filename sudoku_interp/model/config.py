"""The shape of a model."""

from dataclasses import dataclass
from typing import Any, Literal

from transformer_lens.config import TransformerLensConfig

from sudoku_interp.errors import (
    InputError,
    check_choice,
    check_float,
    check_int,
    listed,
    make_fields_plain,
)
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.vocabulary import D_VOCAB, MAX_TEXT

_STORED = (
    *("d_model", "n_heads", "d_head", "d_mlp", "n_layers", "norm", "final_norm", "dropout", "eps"),
    *("positions", "alibi_scale", "srl_labels", "srl_seed", "own_digits"),
    *("question_supplied", "grid_sees_prompt", "new_words"),
)
#: TransformerLens's settings that our model has only one value of, with what to use instead.
_FIXED = {
    "positional_embedding_type": ("standard", 'Use positions, as in positions="rotary".'),
    "normalization_type": ("LN", 'It always has LayerNorms; norm="pre" or "post" places them.'),
    "attn_only": (False, "Every block has an MLP, which you can ablate."),
    "n_ctx": (N_CELLS + MAX_TEXT, ""),
    **dict.fromkeys(("n_key_value_heads", "num_experts", "experts_per_token"), (None, "")),
    **dict.fromkeys(("gated_mlp", "uses_rms_norm", "final_rms"), (False, "")),
    **dict.fromkeys(("layer_norm_folding", "default_prepend_bos"), (False, "")),
}
#: About 200 times the paper's model.
MOST_WEIGHTS = 500_000_000
_MOST_LAYERS, _MOST_HEADS, _MOST_LABELS = 1000, 1024, 100_000


@dataclass(repr=False)
class SudokuConfig(TransformerLensConfig):
    """The defaults are the `fast-1` recipe's. `d_head` defaults to `d_model // n_heads`."""

    d_model: int = 128
    d_head: int = -1
    n_layers: int = 3
    n_ctx: int = N_CELLS + MAX_TEXT
    n_heads: int = 4
    d_mlp: int = 256
    d_vocab: int = D_VOCAB
    default_prepend_bos: bool = False
    use_hook_mlp_in: bool = False
    norm: Literal["pre", "post"] = "post"
    final_norm: bool = True
    dropout: float = 0.0
    #: A key of `positions.SCHEMES`.
    positions: str = "sinusoidal"
    alibi_scale: float = 1.0
    #: Sorted random labels are drawn from this many: in eval mode, by this seed and the puzzle.
    srl_labels: int = 100
    srl_seed: int = 0
    #: Whether a numeral after the word "digit" is embedded by `embed.W_candidate`.
    own_digits: bool = False
    #: Whether `can_contain` or `is_filled` is part of the prompt, and not written by the model.
    question_supplied: bool = False
    #: Whether the cells attend to the prompt, up to its digit, as well as to each other.
    grid_sees_prompt: bool = False
    #: The words of a user's own tasks, whose ids follow the built-in ones.
    new_words: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        make_fields_plain(self)
        for name, (only, advice) in _FIXED.items():
            if getattr(self, name) != only:
                raise InputError(
                    f"this model does not take {name}={getattr(self, name)!r}. {advice}".strip()
                )
        self.new_words = tuple(listed(self.new_words))
        self.d_vocab = max(
            check_int("d_vocab", self.d_vocab, D_VOCAB), D_VOCAB + len(self.new_words)
        )
        check_float("eps", self.eps, 0)
        for name in ("d_model", "d_mlp"):
            check_int(name, getattr(self, name), 1)
        check_int("n_heads", self.n_heads, 1, _MOST_HEADS)
        check_int("n_layers", self.n_layers, 1, _MOST_LAYERS)
        if self.d_model % 2:
            raise InputError(
                f"d_model must be even, half for rows and half for columns: {self.d_model}."
            )
        if self.d_head == -1:
            if self.d_model % self.n_heads:
                raise InputError(
                    f"d_model {self.d_model} does not split into {self.n_heads} heads."
                )
            self.d_head = self.d_model // self.n_heads
        check_int("d_head", self.d_head, 1)
        if self.matrix_weights > MOST_WEIGHTS:
            raise InputError(
                f"this model would have {self.matrix_weights:,} weights; "
                f"the limit is {MOST_WEIGHTS:,}."
            )
        check_int("srl_labels", self.srl_labels, MAX_TEXT, _MOST_LABELS)
        check_int("srl_seed", self.srl_seed, 0, 2**63 - 1)
        check_choice("norm", self.norm, ("pre", "post"))
        check_choice("act_fn", self.act_fn, ("relu",))
        for name in ("question_supplied", "grid_sees_prompt"):
            check_choice(f"value of {name}:", getattr(self, name), (True, False))
        check_float("dropout", self.dropout, 0, 1)
        check_float("alibi_scale", self.alibi_scale, 0)
        super().__post_init__()

    @property
    def d_vocab_out(self) -> int:
        return self.d_vocab

    @property
    def matrix_weights(self) -> int:
        """How many weights the blocks' matrices and the word embeddings hold."""
        each = 4 * self.n_heads * self.d_head + 2 * self.d_mlp
        return self.d_model * (self.n_layers * each + 2 * self.d_vocab)

    def stored(self) -> dict[str, Any]:
        """Return the fields that a checkpoint keeps. The device and hook switches are not kept."""
        return {name: getattr(self, name) for name in _STORED}
