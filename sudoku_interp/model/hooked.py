"""`HookedSudokuTransformer`: the network, with checkpoints and problems going in and out."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, Protocol, Self, overload

import numpy as np
import torch
from torch import Tensor

from sudoku_interp.errors import InputError, listed
from sudoku_interp.model import stock_torch
from sudoku_interp.model.attention import PARTS
from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.model.devices import Device, resolve_device
from sudoku_interp.model.generation import CachedSteps, Steps, generate
from sudoku_interp.model.internals import COMPILED_CALL
from sudoku_interp.model.layers import LayerNorm
from sudoku_interp.model.modes import own_modes, seeded
from sudoku_interp.model.network import Network, Tokens
from sudoku_interp.model.positions import SCHEMES
from sudoku_interp.model.record import RecordedNetwork, require_seen
from sudoku_interp.registry import MissingPluginError
from sudoku_interp.storage.checkpoints import Checkpoint, read_checkpoint
from sudoku_interp.storage.files import PathLike, refuse_overwrite
from sudoku_interp.storage.shipped import locate, locate_snapshot
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import AnyProblems, Problem, Problems, batches
from sudoku_interp.tasks.conditions import Condition, get_condition
from sudoku_interp.tasks.replies import Reply
from sudoku_interp.tasks.vocabulary import PAD, token_labels, word_id


class WhileWriting(Protocol):
    """What `solve` needs of an intervention: the steps of some that act together."""

    @staticmethod
    def _while_writing(
        together: Sequence[Any], model: Any, problems: Problems
    ) -> tuple[Steps, CachedSteps | None]: ...


class HookedSudokuTransformer(RecordedNetwork):
    """The transformer of Nam et al. (2022), with a TransformerLens hook on every activation.

    It is a `HookedRootModule` with the usual weight names and shapes, and the `get_act_patch_*`
    functions of `transformer_lens.patching` run on it unchanged. `W_Q`, `W_K`, `W_V`, `W_O`,
    `W_in`, `W_out`, `QK` and `OV` are stacked over layers. They and `W_pos` are read-only, so edit
    a block's own weight to change the model. `stop_at_layer` and `return_type="loss"` work as
    usual, and `run_with_cache(incl_bwd=True)` needs that loss. Use `solve` in place of `generate`,
    and `attention_patterns` in place of `detect_head`.

    These are the hooks, with their shapes after the batch:

    - `hook_embed` and `hook_pos_embed` are [pos, d_model], and sum to the first `hook_resid_pre`.
      The second is zero on cells.
    - `hook_grid_embed` and `hook_digit_embed` are [36, d_model], `hook_row_embed` and
      `hook_column_embed` are half as wide, and `hook_text_embed` is [text, d_model]. `pos_slice`
      leaves these five whole.
    - In `blocks.L`, `hook_resid_pre`, `hook_resid_mid`, `hook_resid_post`, `hook_attn_out` and
      `hook_mlp_out` are [pos, d_model].
    - In `blocks.L.attn`, `hook_q`, `hook_k`, `hook_v` and `hook_z` are [pos, head, d_head], and
      `hook_attn_scores` and `hook_pattern` are [head, query, key].
    - In `blocks.L.mlp`, `hook_pre` and `hook_post` are [pos, d_mlp].
    - In `blocks.L.ln1`, `blocks.L.ln2` and `ln_final`, `hook_scale` is [pos, 1] and
      `hook_normalized` is [pos, d_model].
    - After `set_use_attn_result(True)`, `blocks.L.attn.hook_result` is [pos, head, d_model].
    - After `set_use_split_qkv_input(True)`, so are `hook_q_input`, `hook_k_input` and
      `hook_v_input`, in `blocks.L` and in its `attn`.
    - After `set_use_hook_mlp_in(True)`, `blocks.L.hook_mlp_in` is [pos, d_model].

    Under post-norm, `hook_resid_mid` and `hook_resid_post` come after a norm. The cache's
    `decompose_resid`, `get_full_resid_decomposition`, `stack_head_results`, `stack_neuron_results`
    and `logit_attrs` stay exact. They carry each component through the later norms at their cached
    scales, and the norms' shifts are a component (`norm_bias`, or part of `bias`). The attributions
    sum to the logit difference less that of `b_U`. `logit_attrs` refuses a stack that has not
    passed the later norms, such as a raw `cache["mlp_out", 2]`, and a final norm whose shift is not
    folded.

    `accumulated_bias` refuses post-norm, where it depends on the input. So do TransformerLens's
    `get_act_patch_direct_path`, `get_act_patch_direct_path_all_sources` and edge attribution, which
    would add a head's output to a later input as if no norm lay between.
    """

    @classmethod
    @torch.inference_mode(False)
    def from_pretrained(
        cls,
        name_or_path: PathLike,
        seed: int | None = None,
        *,
        recipe: str | None = None,
        update: int | None = None,
        device: Device = None,
        fold_ln: bool = True,
    ) -> Self:
        """Load a shipped model (seed 0 by default), a run folder or a checkpoint, in eval mode.

        `update` picks a snapshot, of a run folder or of a run in `shipped_snapshots()`.
        `fold_ln` moves the scale and shift of each norm that feeds weights alone into those
        weights. The logits do not change.
        """
        which = name_or_path, seed, recipe
        path = locate(*which) if update is None else locate_snapshot(*which, update)
        checkpoint = read_checkpoint(path)
        target = resolve_device(device)
        try:
            config = SudokuConfig(**checkpoint.config, device="cpu")
            if config.matrix_weights > sum(w.size for w in checkpoint.weights.values()):
                raise InputError("It has too few weights.")
            weights = {name: torch.tensor(w) for name, w in checkpoint.weights.items()}
            # Making a model draws random numbers, and the caller's must not move.
            with seeded(0):
                model = cls(config)
            model.load_state_dict(weights)
        except MissingPluginError as error:
            raise MissingPluginError(f"{path} needs a plug-in: {error}") from None
        except (TypeError, RuntimeError, InputError) as error:
            raise InputError(
                f"{path} is damaged: its config and weights do not fit. {error}"
            ) from None
        model.require_finite(str(path))
        if fold_ln:
            with own_modes(model.device):
                model._fold_norms()
        model.provenance = checkpoint.provenance
        return model.eval().to(target)

    @classmethod
    @torch.inference_mode(False)
    def from_torch(
        cls,
        plain: torch.nn.Module,
        condition: str | Condition,
        *,
        words: Sequence[str] | None = None,
        device: Device = None,
        **settings: Any,
    ) -> Self:
        """Copy a model of stock torch modules that was trained under `condition`, in eval mode.

        `plain` has the modules that `to_torch` gives:

        - `cells` is an `nn.Embedding` of the seven contents of a cell, with 0 for an empty one.
        - `rows` and `columns` are two of half the width, put side by side and added to `cells`.
        - `words` is an `nn.Embedding` of the words. If their order is not ours, pass `words=`.
        - `encoder` is an `nn.TransformerEncoder` with ReLU.
        - `decoder` is an `nn.Linear` with an output for each word. Seven outputs for the cells may
          come first.

        Its `forward` takes the 36 cells and then each word's index plus 7. With sorted labels it
        takes those second, and keeps any learned ones as `positions`.

        Weights do not say how a model masks or places its tokens, so both models are run, and the
        copy is refused if their logits differ by 0.01. The `paper` recipe's settings are assumed.
        Pass any other field of `SudokuConfig` as a keyword, such as `positions="alibi"`.
        """
        condition, target = get_condition(condition), resolve_device(device)
        with seeded(0):
            model = cls(stock_torch.config_of(plain, condition, settings))
        stock_torch.copy_from(plain, model, words)
        return model.declare_training(condition).to(target)

    def to_torch(self) -> torch.nn.Module:
        """Return a copy as stock torch modules around an `nn.TransformerEncoder`.

        `plain(tokens)` gives the logits, and `torch.save(plain, path)` writes a file that loads
        without this package. With sorted labels, call `plain(tokens, position_ids)`.

        It refuses what torch's encoder cannot express, such as rotary positions.
        """
        return stock_torch.export(self)

    @torch.inference_mode(False)
    def _copy(self) -> Self:
        """Return a model with no hooks as a float32 copy, in eval mode."""
        for name, module in self.named_modules():
            if own := [
                key
                for key, value in vars(module).items()
                if hasattr(type(module), key) and callable(value) and key != COMPILED_CALL
            ]:
                raise InputError(
                    f"a copy cannot honour hooks or changed code, and {name or 'model'}.{own[0]} "
                    "is replaced on this one object. Override it in a subclass instead."
                )
        copy = deepcopy(self).float().requires_grad_().eval()
        copy.zero_grad()
        copy.cfg.use_attn_result = copy.cfg.use_split_qkv_input = copy.cfg.use_hook_mlp_in = False
        copy.provenance = self._current_provenance()
        return copy

    @torch.inference_mode(False)
    def _untrained(self, seed: int) -> "HookedSudokuTransformer":
        """Return a model of this config with random weights, as a control. It keeps the split."""
        with seeded(seed):
            model = HookedSudokuTransformer(SudokuConfig(**self.cfg.stored(), device="cpu"))
        model.provenance = self.provenance and replace(
            self.provenance, updates=0, scores={}, edits=[]
        )
        return model.eval().to(self.device)

    def save(self, path: PathLike, *, half: bool = False, overwrite: bool = False) -> None:
        """Write a checkpoint that `from_pretrained` opens. `half` stores float16.

        If the weights have been changed by hand, the stored scores are dropped.
        """
        refuse_overwrite(path, overwrite)
        self._require_loadable()
        dtype = torch.float16 if half else torch.float32
        weights = {name: w.to("cpu", dtype).numpy() for name, w in self.state_dict().items()}
        if unfit := [name for name, weight in weights.items() if not np.isfinite(weight).all()]:
            raise InputError(f"{unfit[0]} holds a number that is not finite in {dtype}.")
        Checkpoint(self.cfg.stored(), self._current_provenance(), weights).write(path)

    def _require_loadable(self) -> None:
        if self.provenance:
            self.provenance.condition.split.require_registered()
        if type(self.positions).__qualname__ != SCHEMES.find(self.cfg.positions).__qualname__:
            raise InputError(
                f"the model's positions are a {type(self.positions).__name__}, but its config says "
                f"{self.cfg.positions!r}. Register the class, and give the config its name."
            )
        if type(self).__init__ is not RecordedNetwork.__init__:
            return  # A subclass may add weights, and that subclass loads them.
        with seeded(0):
            expected = Network(SudokuConfig(**self.cfg.stored(), device="cpu")).state_dict()
        shapes = [
            {k: list(w.shape) for k, w in each.items()} for each in (self.state_dict(), expected)
        ]
        for name in sorted(shapes[0].keys() | shapes[1].keys()):
            if (found := shapes[0].get(name)) != (wanted := shapes[1].get(name)):
                raise InputError(
                    f"this model could not be loaded again: {name} has shape {found}, where its "
                    f"config gives {wanted}."
                )

    def _fold_norms(self) -> None:
        if self.cfg.norm == "pre":
            for _, block in self.each_block():
                block.ln1.fold_into(*map(block.attn.weights, PARTS))
                block.ln2.fold_into((block.mlp.W_in, block.mlp.b_in))
        if isinstance(self.ln_final, LayerNorm):
            self.ln_final.fold_into((self.W_U, self.b_U))

    def to_tokens(self, problems: AnyProblems, **options: Any) -> Tokens:
        """Return the grid, then the full correct text. Mixed lengths get `<PAD>` on the right."""
        if options or isinstance(problems, str):
            raise InputError(
                "to_tokens takes problems, such as hidden_singles(n), and no text or options. "
                "For TransformerLens's tools that start from text, such as detect_head, use "
                "attention_patterns(model, problems) or model.run_with_cache(tokens)."
            )
        parts = [batch.tokens_for(self.cfg.new_words) for batch in batches(problems)]
        if not parts:
            raise InputError("no problems were given.")
        width = max(part.shape[1] for part in parts)
        padded = [np.pad(p, ((0, 0), (0, width - p.shape[1])), constant_values=PAD) for p in parts]
        return torch.as_tensor(np.concatenate(padded), device=self.device)

    def to_str_tokens(self, source: AnyProblems | Tensor) -> Any:
        """Return labels such as "r2c1=3" and "<SOS>": a list, or a list for each sequence."""
        tokens = torch.atleast_2d(source) if isinstance(source, Tensor) else self.to_tokens(source)
        if tokens.shape[1] < N_CELLS:
            raise InputError(f"a sequence starts with {N_CELLS} cells; got {tokens.shape[1]} ids.")
        labels = [token_labels(row, self.cfg.new_words) for row in tokens.tolist()]
        single = isinstance(source, Problem) or (isinstance(source, Tensor) and len(labels) == 1)
        return labels[0] if single else labels

    def to_single_token(self, word: str) -> int:
        return word_id(word, self.cfg.new_words)

    @overload
    def solve(self, problems: Problem, *, interventions: Sequence[WhileWriting] = ()) -> Reply: ...
    @overload
    def solve(
        self, problems: Problems | Sequence[Problem], *, interventions: Sequence[WhileWriting] = ()
    ) -> list[Reply]: ...
    def solve(
        self, problems: AnyProblems, *, interventions: Sequence[WhileWriting] = ()
    ) -> Reply | list[Reply]:
        """Return each prompt's greedy completion. A Naked Single's cells are supplied.

        Your hooks and the `interventions` act at every step. An intervention at a line's role, such
        as "readout", applies at every line as it is written.

        Most interventions cost little time. Each word takes a whole pass under a hook of your own,
        a function of several words or of attention, or a `Replace` or `Add` on a pattern.
        """
        singles = [problem for batch in batches(problems) for problem in batch]
        forms = {problem.batch.format for problem in singles}
        given = listed(interventions)
        if not all(hasattr(each, "_while_writing") for each in given):
            raise InputError("interventions must be a list such as [Zero(site)].")
        if given and len(forms) > 1:
            raise InputError(f"under interventions, problems must share one format, not {forms}.")
        for form in forms:
            require_seen(self, form, to_the_end=True)
        replies: dict[int, Reply] = {}
        for form in forms:
            indices = [i for i, problem in enumerate(singles) if problem.batch.format == form]
            batch = Problems.of([singles[i] for i in indices])
            steps, cached = given[0]._while_writing(given, self, batch) if given else (None, None)
            texts = generate(self, batch, steps, cached=cached)
            for index, text in zip(indices, texts, strict=True):
                replies[index] = Reply.from_ids(
                    singles[index], text, self.cfg.new_words, torch.from_numpy
                )
        return (
            replies[0] if isinstance(problems, Problem) else [replies[i] for i in sorted(replies)]
        )
