"""The shape of a model."""

from typing import Annotated, Any, Literal

from pydantic import Field
from transformer_lens.config import TransformerLensConfig

from sudoku_interp.errors import InputError, check_int
from sudoku_interp.fields import AS_TUPLE, Amount, Count, Share, checked
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks import model_settings
from sudoku_interp.tasks.vocabulary import D_VOCAB, MAX_TEXT

_STORED = (
    *("d_model", "n_heads", "d_head", "d_mlp", "n_layers", "norm", "final_norm", "dropout", "eps"),
    *("srl_labels", "srl_seed", "new_words", *model_settings.NAMES),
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


@checked(frozen=False, repr=False)
class SudokuConfig(TransformerLensConfig):
    """The defaults are the `fast-1` recipe's. `d_head` defaults to `d_model // n_heads`.

    A setting of TransformerLens that this model would ignore, such as `attn_only=True`, is refused.
    With `grid_sees_prompt`, the cells attend to the prompt up to its digit, and patching takes
    plain passes. With `own_digits`, a candidate has its own embedding, `embed.W_candidate`, though
    token ids are unchanged. `positions` is a registered scheme or one of these:

    - "sinusoidal" counts from `<SOS>`.
    - "alibi" is a bias between words, with the usual slopes times `alibi_scale`.
    - "alibi-whole" is the same bias over the whole sequence, with the cells as its first tokens.
    - "srl" gives the sinusoids of 40 sorted labels out of 100. Training draws them for each text.
      In eval mode the puzzle and `srl_seed` decide the draw, so twins and rotations share it. A
      donor takes its recipient's labels.
    - "srl-learned" has learned embeddings for the labels, and a text draws as many as it has words.
      So `model(tokens)` needs whole texts, or `position_ids`. A reply is written with the labels of
      the right text. To run a reply of another length, with `words` words, pass
      `position_ids=model.drawn_ids(reply.tokens, len(problem.roles))[:, :words]`.
    - "rotary" rotates the words' queries and keys by their position. The cells are not rotated.
    - "none" gives words no position, beyond what the causal mask gives away.
    """

    d_model: Count = 128
    d_head: int = -1
    n_layers: Annotated[Count, Field(le=1000)] = 3
    n_ctx: int = N_CELLS + MAX_TEXT
    n_heads: Annotated[Count, Field(le=1024)] = 4
    d_mlp: Count = 256
    d_vocab: Annotated[int, Field(ge=D_VOCAB)] = D_VOCAB
    #: A name, or a `torch.device`.
    device: Any = None
    default_prepend_bos: bool = False
    eps: Amount = 1e-5
    act_fn: Literal["relu"] = "relu"
    use_hook_mlp_in: bool = False
    norm: Literal["pre", "post"] = "post"
    final_norm: bool = True
    dropout: Share = 0.0
    positions: model_settings.PositionScheme = "sinusoidal"
    alibi_scale: model_settings.AlibiScale = 1.0
    #: Sorted random labels are drawn from this many: in eval mode, by this seed and the puzzle.
    srl_labels: Annotated[int, Field(ge=MAX_TEXT, le=100_000)] = 100
    srl_seed: Annotated[int, Field(ge=0, le=2**63 - 1)] = 0
    own_digits: model_settings.OwnDigits = False
    question_supplied: model_settings.QuestionSupplied = False
    grid_sees_prompt: model_settings.GridSeesPrompt = False
    #: The words of a user's own tasks, whose ids follow the built-in ones.
    new_words: Annotated[tuple[str, ...], AS_TUPLE] = ()

    def __post_init__(self) -> None:
        for name, (only, advice) in _FIXED.items():
            if getattr(self, name) != only:
                raise InputError(
                    f"this model does not take {name}={getattr(self, name)!r}. {advice}".strip()
                )
        self.d_vocab = max(self.d_vocab, D_VOCAB + len(self.new_words))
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
