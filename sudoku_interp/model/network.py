"""The network: embeddings, mask, blocks and logits."""

from collections.abc import Iterator
from copy import copy
from typing import Any, Literal, cast

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens import HookedRootModule
from transformer_lens.hook_points import HookPoint

from sudoku_interp.errors import InputError, check_choice
from sudoku_interp.model.attention import Bias, Heads
from sudoku_interp.model.block import Block, Rotation, unrotated
from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.model.devices import resolve_device
from sudoku_interp.model.hooks import has_hooks
from sudoku_interp.model.internals import NoticesMoves, has_global_hooks
from sudoku_interp.model.layers import Embed, LayerNorm, NoNorm, Stream, Unembed
from sudoku_interp.model.positions import SCHEMES, Positions
from sudoku_interp.sudoku.geometry import N_CELLS, SIZE
from sudoku_interp.tasks.vocabulary import FIRST_WORD, MAX_TEXT, NUMERAL, word_id

Tokens = Int[Tensor, "batch pos"]
PositionIds = Int[Tensor, "#batch text"]
Logits = Float[Tensor, "batch pos d_vocab"]


class Network(HookedRootModule, NoticesMoves):
    """Cells attend to all cells and no text. Text attends to all cells, and causally to text."""

    @torch.inference_mode(False)
    def __init__(self, cfg: SudokuConfig | None = None) -> None:
        super().__init__()
        self.cfg = cfg = copy(cfg) if cfg else SudokuConfig()
        self.embed = Embed(cfg, SIZE)
        self.positions = SCHEMES.find(cfg.positions)(cfg)
        self.hook_row_embed = HookPoint()
        self.hook_column_embed = HookPoint()
        self.hook_digit_embed = HookPoint()
        self.hook_grid_embed = HookPoint()
        self.hook_text_embed = HookPoint()
        self.hook_embed = HookPoint()
        self.hook_pos_embed = HookPoint()
        self.blocks = nn.ModuleList(Block(cfg) for _ in range(cfg.n_layers))
        self.ln_final = LayerNorm(cfg) if cfg.final_norm else NoNorm()
        self.unembed = Unembed(cfg)
        self.setup()
        self.to(resolve_device(cfg.device), cfg.dtype)

    @property
    def device(self) -> torch.device:
        return self.embed.W_E.device

    def _after_move(self) -> None:
        self.cfg.device = str(self.device)
        self.cfg.dtype = self.embed.W_E.dtype

    def each_block(self) -> Iterator[tuple[int, Block]]:
        return ((layer, cast(Block, block)) for layer, block in enumerate(self.blocks))

    def embed_grid(self, grid: Int[Tensor, "batch 36"]) -> Stream:
        # Not with einops, whose cache of tensor types makes `torch.compile` compile training twice.
        rows = self.embed.W_row.repeat_interleave(SIZE, dim=0).expand(len(grid), -1, -1)
        columns = self.embed.W_column.repeat(SIZE, 1).expand(len(grid), -1, -1)
        place = [self.hook_row_embed(rows.clone()), self.hook_column_embed(columns.clone())]
        digits = self.hook_digit_embed(F.embedding(grid, self.embed.W_E))
        return self.hook_grid_embed(digits + torch.cat(place, dim=-1))

    def embedding_rows(self, text: Int[Tensor, "batch text"]) -> Int[Tensor, "batch text"]:
        """Return each word's row in `W_E`, counting on into `W_candidate` where there is one."""
        if not self.cfg.own_digits:
            return text
        is_numeral = (text > NUMERAL) & (text <= NUMERAL + SIZE)
        follows = F.pad(text[:, :-1] == word_id("digit"), (1, 0))
        return torch.where(follows & is_numeral, text - NUMERAL - 1 + self.cfg.d_vocab, text)

    def embed_text(self, text: Int[Tensor, "batch text"]) -> Stream:
        table: Tensor = self.embed.W_E
        if self.cfg.own_digits:
            table = torch.cat([table, self.embed.W_candidate])
        return self.hook_text_embed(F.embedding(self.embedding_rows(text), table))

    def grid_bias(self) -> Bias:
        """Return the position bias between cells, which is zero in most schemes."""
        cells = torch.arange(-N_CELLS, 0, device=self.device)[None]
        bias = self.positions.bias(cells, cells) if self.positions.biases_cells else None
        return torch.zeros(1, 1, N_CELLS, N_CELLS, device=self.device) if bias is None else bias

    def text_bias(self, ids: PositionIds, n_queries: int) -> Bias:
        """Return the mask and position bias from the last `n_queries` words to every token."""
        length = ids.shape[1]
        keys = ids
        if self.positions.biases_cells:
            cells = torch.arange(-N_CELLS, 0, device=ids.device)
            keys = torch.cat([cells.expand(len(ids), -1), ids], dim=1)
        bias = self.positions.bias(ids[:, length - n_queries :], keys)
        if bias is None:
            bias = torch.zeros(1, 1, n_queries, length, device=ids.device)
        order = torch.arange(-N_CELLS, length, device=ids.device)
        later = order > order[N_CELLS + length - n_queries :, None]
        return F.pad(bias, (N_CELLS + length - bias.shape[3], 0)).masked_fill(later, -torch.inf)

    def full_bias(self, ids: PositionIds) -> Bias:
        """Return the mask and position bias between all tokens, with the cells seeing no text."""
        text = self.text_bias(ids, ids.shape[1])
        cells = text.new_zeros(*text.shape[:2], N_CELLS, text.shape[3])
        cells[..., :N_CELLS] = self.grid_bias()
        cells[..., N_CELLS:] = -torch.inf
        return torch.cat([cells, text], dim=2)

    def attention_bias(self, text: Int[Tensor, "batch text"], ids: PositionIds) -> Bias:
        """Return what every layer adds to its attention scores, for these texts after any grid."""
        bias = self.full_bias(ids)
        if not self.cfg.grid_sees_prompt:
            return bias
        # The prompt ends with the numeral after the word "digit". A cell has the same position
        # bias to one of its words as that word has to the cell.
        in_prompt = F.pad(text == word_id("digit"), (2, 0))[:, :-2].cumsum(dim=1) == 0
        to_words = torch.where(
            in_prompt[:, None, None], bias[..., N_CELLS:, :N_CELLS].mT, -torch.inf
        )
        bias = bias.expand(len(text), -1, -1, -1).clone()
        bias[..., :N_CELLS, N_CELLS:] = to_words
        return bias

    def position_ids(self, tokens: Tokens, given: Tensor | None = None) -> PositionIds:
        """Return the ids of the text in `tokens`: `given`, checked, or else the scheme's own."""
        batch = len(tokens)
        length = tokens.shape[1] - N_CELLS
        if given is None:
            drawn = self.drawn_ids(tokens)
            return (
                self.positions.ids(batch, length, self.device)
                if drawn is None
                else drawn[:, :length]
            )
        ids = torch.atleast_2d(torch.as_tensor(given, device=self.device))
        if ids.shape not in ((1, length), (batch, length)):
            raise InputError(
                f"position_ids needs one id for each text token, shape [{length}] or "
                f"[{batch}, {length}]; got {list(ids.shape)}."
            )
        return ids

    def drawn_ids(self, tokens: Tokens, length: int | None = None) -> PositionIds | None:
        """Return the ids of `Positions.of_puzzles` in eval mode, and None in training."""
        return None if self.training else self.positions.of_puzzles(tokens, length)

    def rotary_positions(
        self, ids: PositionIds, is_text: Bool[Tensor, "pos"] | None = None
    ) -> Rotation:
        """Return what rotates the queries or keys of some tokens, given the id of each.

        By default the ids are those of the last tokens, and any tokens before them are cells.
        """
        if type(self.positions).rotate is Positions.rotate:
            return unrotated

        def rotate(x: Heads) -> Heads:
            cells, text = x.tensor_split([x.shape[1] - ids.shape[1]], dim=1)
            turned = self.positions.rotate(text, ids.expand(len(x), -1)).to(x.dtype)
            if is_text is not None:
                turned = torch.where(is_text[:, None, None], turned, text)
            return torch.cat([cells, turned], dim=1)

        return rotate

    def read_out(self, resid: Stream) -> Logits:
        """Return the logits of a final stream, as the fast paths compute them."""
        return self.unembed(self.ln_final.quickly(resid))

    def forward(
        self,
        tokens: Tokens,
        position_ids: PositionIds | None = None,
        *,
        return_type: Literal["logits", "loss", "both"] | None = "logits",
        stop_at_layer: int | None = None,
        **unknown: Any,
    ) -> Any:
        """Return the logits at every position. `position_ids` moves the text, and not its tokens.

        As in TransformerLens, `stop_at_layer` returns the residual stream that enters that layer.
        The "loss" is the mean over every word after the first, the prompt's included.
        """
        check_choice("return_type", return_type, ("logits", "loss", "both", None))
        if unknown:
            raise InputError(
                f"this model's forward takes no {min(unknown)}. It takes position_ids, return_type "
                "and stop_at_layer; for anything else, see run(model, problems, interventions)."
            )
        tokens = self._checked(tokens)
        ids = self.position_ids(tokens, position_ids)
        parts = [self.embed_grid(tokens[:, :N_CELLS]), self.embed_text(tokens[:, N_CELLS:])]
        embed = self.hook_embed(torch.cat(parts, dim=1))
        places = F.pad(self.positions.embed(ids).to(embed.dtype), (0, 0, N_CELLS, 0))
        # So that a backward hook fires there, although most schemes have no weights.
        places = places.requires_grad_() if embed.requires_grad else places
        resid = embed + self.hook_pos_embed(places.expand_as(embed).clone())
        bias = self.attention_bias(tokens[:, N_CELLS:], ids)
        rotate = self.rotary_positions(ids)
        # A user's own block need take a rotation only if the scheme has one.
        more = [] if rotate is unrotated else [rotate]
        for block in list(self.blocks)[:stop_at_layer]:
            resid = block(resid, bias, *more)
        if stop_at_layer is not None:
            return resid
        logits = self.unembed(self.ln_final(resid))
        if return_type in ("logits", None):
            return logits if return_type else None
        loss = F.cross_entropy(logits[:, N_CELLS:-1].mT, tokens[:, N_CELLS + 1 :])
        return loss if return_type == "loss" else (logits, loss)

    def _checked(self, tokens: Tokens) -> Tokens:
        if not isinstance(tokens, Tensor) or tokens.is_floating_point():
            found = tokens.dtype if isinstance(tokens, Tensor) else type(tokens).__name__
            raise InputError(f"expected a tensor of token ids, not {found}. See model.to_tokens.")
        if tokens.ndim != 2 or not N_CELLS < tokens.shape[1] <= N_CELLS + MAX_TEXT:
            raise InputError(
                f"tokens must be [batch, {N_CELLS} cells + 1 to {MAX_TEXT} words]; "
                f"got shape {list(tokens.shape)}."
            )
        # Reading the values of a GPU tensor would make every forward pass wait for the device.
        if tokens.is_cpu and not torch.compiler.is_exporting():
            self._checked_ids(tokens)
        return tokens.to(self.device, torch.long)

    def _checked_ids(self, tokens: Any) -> Any:
        """Return a tensor or an array of tokens, if each is an id that its place can hold."""
        cells = tokens[:, :N_CELLS]
        text = tokens[:, N_CELLS:]
        bad_cell = ((cells < 0) | (cells >= FIRST_WORD)).any()
        if bad_cell or ((text < FIRST_WORD) | (text >= self.cfg.d_vocab)).any():
            raise InputError(
                f"the first {N_CELLS} ids must be cells (0 to {FIRST_WORD - 1}), and the rest "
                f"words ({FIRST_WORD} to {self.cfg.d_vocab - 1})."
            )
        return tokens

    def is_hooked(self) -> bool:
        """Return whether any hook would act, through TransformerLens or PyTorch itself."""
        return has_global_hooks() or any(map(has_hooks, self.modules()))

    def require_eval(self, action: str) -> None:
        if self.training:
            raise InputError(f"{action} needs the model in eval mode: call model.eval() first.")

    def require_finite(self, name: str = "the model") -> None:
        weights = dict(self.named_parameters())
        # A sum is not finite if any of its terms is not.
        sums = torch.stack([w.detach().sum(dtype=torch.float32) for w in weights.values()])
        for key, is_finite in zip(weights, sums.isfinite().tolist(), strict=True):
            if not is_finite:
                raise InputError(f"{name} has a weight that is not finite, in {key}.")
