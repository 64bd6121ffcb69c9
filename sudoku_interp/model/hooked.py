"""`HookedSudokuTransformer`: the network, with problems in and TransformerLens's tools on top."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, overload

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens.hook_points import HookPoint
from transformer_lens.utilities import Slice

from sudoku_interp.errors import InputError, check_choice, check_int
from sudoku_interp.model.attention import PARTS
from sudoku_interp.model.cache import PostNormCache, SudokuCache
from sudoku_interp.model.config import SudokuConfig
from sudoku_interp.model.devices import Device, resolve_device
from sudoku_interp.model.generation import generate
from sudoku_interp.model.layers import LayerNorm
from sudoku_interp.model.network import Logits, Network, Tokens
from sudoku_interp.storage.checkpoints import Checkpoint, Provenance, read_checkpoint
from sudoku_interp.storage.files import PathLike, refuse_overwrite
from sudoku_interp.storage.shipped import locate
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.batch import Problems, batches
from sudoku_interp.tasks.problems import Problem
from sudoku_interp.tasks.replies import Reply
from sudoku_interp.tasks.vocabulary import PAD, token_labels, word_id

AnyProblems = Problem | Problems | Sequence[Problem]

_PARTIAL_HOOKS = {f"hook_{part}_embed" for part in ("row", "column", "digit", "grid", "text")}
_SWITCHES = {
    "hook_result": "use_attn_result",
    "hook_mlp_in": "use_hook_mlp_in",
    **{f"hook_{part}_input": "use_split_qkv_input" for part in "qkv"},
}


class HookedSudokuTransformer(Network):
    """The transformer of Nam et al. (2022), with a TransformerLens hook on every activation."""

    #: How the model was trained; None for one built from a config.
    provenance: Provenance | None = None

    @classmethod
    def from_pretrained(
        cls,
        name_or_path: PathLike,
        seed: int | None = None,
        *,
        recipe: str | None = None,
        device: Device = None,
        fold_ln: bool = True,
    ) -> Self:
        """Load a shipped model (seed 0 by default), a run folder or a checkpoint, in eval mode.

        `fold_ln` moves the scale and shift of each norm that feeds weights alone into those
        weights. The logits do not change.
        """
        path, target = locate(name_or_path, seed, recipe), resolve_device(device)
        checkpoint = read_checkpoint(path)
        try:
            config = SudokuConfig(**checkpoint.config, device="cpu")
            if config.matrix_weights > sum(w.size for w in checkpoint.weights.values()):
                raise InputError("It has too few weights.")
            weights = {name: torch.tensor(w) for name, w in checkpoint.weights.items()}
            model = cls._with_weights(config, weights, checkpoint.provenance)
        except (TypeError, RuntimeError, InputError) as error:
            raise InputError(
                f"{path} is damaged: its config and weights do not fit. {error}"
            ) from None
        if fold_ln:
            model._fold_norms()
        return model.to(target)

    @classmethod
    def _with_weights(
        cls, config: SudokuConfig, weights: dict[str, Tensor], provenance: Provenance | None
    ) -> Self:
        """A model in eval mode, made without touching the caller's random numbers."""
        with torch.random.fork_rng(devices=[]):
            model = cls(config)
        model.load_state_dict(weights)
        model.provenance = provenance
        return model.eval()

    def _copy(self) -> Self:
        """The same weights, in eval mode and without hooks."""
        config = SudokuConfig(**self.cfg.stored(), device="cpu")
        return self._with_weights(config, self.state_dict(), self.provenance).to(self.device)

    def save(self, path: PathLike, *, half: bool = False, overwrite: bool = False) -> None:
        """Write a checkpoint that `from_pretrained` opens. `half` stores float16."""
        refuse_overwrite(path, overwrite)
        dtype = torch.float16 if half else torch.float32
        weights = {name: w.to("cpu", dtype).numpy() for name, w in self.state_dict().items()}
        Checkpoint(self.cfg.stored(), self.provenance, weights).write(path)

    def _fold_norms(self) -> None:
        if self.cfg.norm == "pre":
            for _, block in self.each_block():
                block.ln1.fold_into(*map(block.attn.weights, PARTS))
                block.ln2.fold_into((block.mlp.W_in, block.mlp.b_in))
        if isinstance(self.ln_final, LayerNorm):
            self.ln_final.fold_into((self.W_U, self.b_U))

    def to_tokens(self, problems: AnyProblems) -> Tokens:
        """The grid, then the full correct sequence. Mixed lengths get `<PAD>` on the right."""
        parts = [batch.tokens for batch in batches(problems)]
        if not parts:
            raise InputError("no problems were given.")
        width = max(part.shape[1] for part in parts)
        padded = [np.pad(p, ((0, 0), (0, width - p.shape[1])), constant_values=PAD) for p in parts]
        return torch.as_tensor(np.concatenate(padded), device=self.device)

    def to_str_tokens(self, source: AnyProblems | Tensor) -> Any:
        """Labels such as "r2c1=3" and "<SOS>": a list, or for several sequences a list of lists."""
        tokens = torch.atleast_2d(source) if isinstance(source, Tensor) else self.to_tokens(source)
        if tokens.shape[1] < N_CELLS:
            raise InputError(f"a sequence starts with {N_CELLS} cells; got {tokens.shape[1]} ids.")
        labels = [token_labels(row) for row in tokens.tolist()]
        single = isinstance(source, Problem) or (isinstance(source, Tensor) and len(labels) == 1)
        return labels[0] if single else labels

    def to_single_token(self, word: str) -> int:
        return word_id(word)

    @overload
    def solve(self, problems: Problem) -> Reply: ...
    @overload
    def solve(self, problems: Problems | Sequence[Problem]) -> list[Reply]: ...
    def solve(self, problems: AnyProblems) -> Reply | list[Reply]:
        """Complete each prompt greedily, honouring hooks. A Naked Single's cells are supplied."""
        singles = [problem for batch in batches(problems) for problem in batch]
        replies: dict[int, Reply] = {}
        for form in {problem.batch.format for problem in singles}:
            indices = [i for i, problem in enumerate(singles) if problem.batch.format == form]
            texts = generate(self, Problems.of([singles[i] for i in indices]))
            for index, text in zip(indices, texts, strict=True):
                replies[index] = Reply.from_ids(singles[index], text)
        return (
            replies[0] if isinstance(problems, Problem) else [replies[i] for i in sorted(replies)]
        )

    def run_with_cache(  # type: ignore[override]
        self, tokens: Tokens, *, remove_batch_dim: bool = False, **options: Any
    ) -> tuple[Logits, SudokuCache]:
        """As in TransformerLens, but cached values are copies, and a filter must match a hook."""
        logits, values = super().run_with_cache(
            tokens, remove_batch_dim=remove_batch_dim, **options
        )
        kind = PostNormCache if self.cfg.norm == "post" else SudokuCache
        return logits, kind(values, self, has_batch_dim=not remove_batch_dim)

    def get_caching_hooks(
        self,
        names_filter: Any = None,
        incl_bwd: bool = False,
        device: Any = None,
        remove_batch_dim: bool = False,
        cache: dict[str, Tensor] | None = None,
        pos_slice: Any = None,
    ) -> tuple[dict[str, Tensor], list[Any], list[Any]]:
        if names_filter is not None and not callable(names_filter):
            names_filter = [names_filter] if isinstance(names_filter, str) else list(names_filter)
            for name in names_filter:
                self._check_hook(name)
        cache, forward, backward = super().get_caching_hooks(
            names_filter, incl_bwd, device, remove_batch_dim, cache
        )
        if not forward:
            raise InputError("names_filter matches no hook; model.hook_dict lists them.")
        cut = Slice.unwrap(pos_slice)

        def keep_copy(value: Tensor, hook: HookPoint, save: Callable[..., None]) -> None:
            name = str(hook.name)
            if name not in _PARTIAL_HOOKS:
                value = cut.apply(value, dim=2 if name.endswith(("pattern", "scores")) else 1)
            save(value.detach().clone(), hook=hook)

        def copying(hooks: list[Any]) -> list[Any]:
            return [(name, partial(keep_copy, save=save)) for name, save in hooks]

        return cache, copying(forward), copying(backward)

    def _check_hook(self, name: str) -> None:
        check_choice("hook", name, self.hook_dict)
        switch = _SWITCHES.get(name.rpartition(".")[2])
        if switch and not getattr(self.cfg, switch):
            raise InputError(f"{name} is switched off: call model.set_{switch}(True) first.")

    def add_hook(self, name: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(name, str):
            self._check_hook(name)
        super().add_hook(name, *args, **kwargs)

    def _enable_hook_with_name(self, name: str, hook: Callable[..., Any], dir: Any) -> None:
        # Caching everything asks for the switched-off hooks too.
        if "save" not in getattr(hook, "keywords", {}):
            self._check_hook(name)
        super()._enable_hook_with_name(name, hook, dir)

    def set_use_attn_result(self, use: bool) -> None:
        self.cfg.use_attn_result = use

    def set_use_split_qkv_input(self, use: bool) -> None:
        self.cfg.use_split_qkv_input = use

    def set_use_hook_mlp_in(self, use: bool) -> None:
        self.cfg.use_hook_mlp_in = use

    @property
    def W_E(self) -> Float[Tensor, "d_vocab d_model"]:
        return self.embed.W_E

    @property
    def W_U(self) -> Float[Tensor, "d_model d_vocab"]:
        return self.unembed.W_U

    @property
    def b_U(self) -> Float[Tensor, "d_vocab"]:
        return self.unembed.b_U

    def tokens_to_residual_directions(
        self, tokens: str | int | Int[Tensor, "*shape"]
    ) -> Float[Tensor, "*shape d_model"]:
        """The direction of the normalised final stream that raises each token's logit."""
        directions = self.W_U.T[word_id(tokens) if isinstance(tokens, str) else tokens]
        return directions * self.ln_final.w if isinstance(self.ln_final, LayerNorm) else directions

    def accumulated_bias(
        self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True
    ) -> Float[Tensor, "d_model"]:
        """The sum of the output biases written before `layer`, or before its MLP."""
        if self.cfg.norm == "post":
            raise InputError(
                "under post-norm the accumulated bias depends on the input; take the 'bias' "
                "component of cache.get_full_resid_decomposition() instead."
            )
        check_int("layer", layer, 0, self.cfg.n_layers - mlp_input)
        total = self.W_U.new_zeros(self.cfg.d_model)
        for index, block in self.each_block():
            if index < layer + mlp_input:
                total = total + block.attn.b_O
            if index < layer and include_mlp_biases:
                total = total + block.mlp.b_out
        return total
