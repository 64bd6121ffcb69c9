"""The network with TransformerLens's interface: caching, checked hooks and stacked weights."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from transformer_lens import FactoredMatrix
from transformer_lens.hook_points import HookPoint
from transformer_lens.utilities import Slice

from sudoku_interp.errors import InputError, check_choice, check_int, listed
from sudoku_interp.model.decomposition import PostNormCache, SudokuCache
from sudoku_interp.model.hooks import ThreadHook
from sudoku_interp.model.layers import LayerNorm
from sudoku_interp.model.modes import uncompiled
from sudoku_interp.model.network import Network, Tokens
from sudoku_interp.model.read_only import read_only
from sudoku_interp.sudoku.geometry import N_CELLS
from sudoku_interp.tasks.vocabulary import MAX_TEXT, word_id

_PARTIAL_HOOKS = {f"hook_{part}_embed" for part in ("row", "column", "digit", "grid", "text")}
_SWITCHES = {
    "hook_result": "use_attn_result",
    "hook_mlp_in": "use_hook_mlp_in",
    **{f"hook_{part}_input": "use_split_qkv_input" for part in "qkv"},
}
#: TransformerLens keeps one list of hooks for a model, so calls that bring their own take turns.
_CALL_LOCK = threading.RLock()
_IN_ONE_CALL = ContextVar("hooks of one call", default=False)


@contextmanager
def _hooks_of_one_call() -> Iterator[None]:
    token = _IN_ONE_CALL.set(True)
    try:
        with _CALL_LOCK:
            yield
    finally:
        _IN_ONE_CALL.reset(token)


def _stacked(name: str) -> Any:
    def over_layers(model: Network) -> Tensor:
        return read_only(lambda: torch.stack([block.get_parameter(name) for block in model.blocks]))

    return property(over_layers, doc=f"A read-only stack of every block's `{name}`.")


class LensNetwork(Network):
    W_Q, W_K, W_V, W_O = (_stacked(f"attn.W_{part}") for part in "QKVO")
    b_Q, b_K, b_V, b_O = (_stacked(f"attn.b_{part}") for part in "QKVO")
    W_in, W_out, b_in, b_out = (_stacked(f"mlp.{n}") for n in ("W_in", "W_out", "b_in", "b_out"))

    @property
    def QK(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_Q, self.W_K.mT)

    @property
    def OV(self) -> FactoredMatrix:
        return FactoredMatrix(self.W_V, self.W_O)

    @property
    def W_pos(self) -> Float[Tensor, "n_ctx d_model"]:
        """What `hook_pos_embed` holds in eval mode, read-only. It is zero on the cells."""
        self.require_eval("W_pos")
        if self.positions.draws_ids:
            raise InputError(
                "with sorted random labels each puzzle has positions of its own, so there is no "
                'W_pos. cache["hook_pos_embed"] holds those of the problems that you run.'
            )
        words = self.positions.embed(self.positions.ids(1, MAX_TEXT, self.device))[0]
        return read_only(lambda: F.pad(words.to(self.cfg.dtype), (0, 0, N_CELLS, 0)))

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
        directions = self.W_U.T[
            word_id(tokens, self.cfg.new_words) if isinstance(tokens, str) else tokens
        ]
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

    def generate(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError("this model writes with model.solve(problems), which returns its replies.")

    def run_with_cache(  # type: ignore[override]
        self, tokens: Tokens, *, remove_batch_dim: bool = False, **options: Any
    ) -> tuple[Any, SudokuCache]:
        """As in TransformerLens, but cached values are copies, and a filter must match a hook."""
        if options.get("incl_bwd") and options.get("return_type") != "loss":
            raise InputError(
                'incl_bwd needs one number to differentiate: pass return_type="loss". For another '
                "metric, use the hooks of model.get_caching_hooks(incl_bwd=True)."
            )
        with _hooks_of_one_call():
            output, values = super().run_with_cache(
                tokens, remove_batch_dim=remove_batch_dim, **options
            )
        return output, self._as_cache(values, has_batch_dim=not remove_batch_dim)

    def run_with_hooks(self, *args: Any, **kwargs: Any) -> Any:
        """As in TransformerLens. Forward hooks that end with the call act in its thread alone."""
        with _hooks_of_one_call() if kwargs.get("reset_hooks_end", True) else nullcontext():
            return super().run_with_hooks(*args, **kwargs)

    def _as_cache(self, values: dict[str, Tensor], has_batch_dim: bool = True) -> SudokuCache:
        kind = PostNormCache if self.cfg.norm == "post" else SudokuCache
        return kind(values, self, has_batch_dim=has_batch_dim)

    def add_caching_hooks(self, names_filter: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().add_caching_hooks(self._checked_filter(names_filter), *args, **kwargs)

    def get_caching_hooks(
        self,
        names_filter: Any = None,
        incl_bwd: bool = False,
        device: Any = None,
        remove_batch_dim: bool = False,
        cache: dict[str, Tensor] | None = None,
        pos_slice: Any = None,
    ) -> tuple[dict[str, Tensor], list[Any], list[Any]]:
        cache, forward, backward = super().get_caching_hooks(
            self._checked_filter(names_filter), incl_bwd, device, remove_batch_dim, cache
        )
        cut = Slice.unwrap(pos_slice)

        def keep_copy(value: Tensor, hook: HookPoint, save: Callable[..., None]) -> None:
            name = str(hook.name)
            if name not in _PARTIAL_HOOKS:
                value = cut.apply(value, dim=2 if name.endswith(("pattern", "scores")) else 1)
            save(value.detach().clone(), hook=hook)

        def copying(hooks: list[Any]) -> list[Any]:
            return [(name, partial(keep_copy, save=save)) for name, save in hooks]

        return cache, copying(forward), copying(backward)

    def _checked_filter(self, names: Any) -> Any:
        """Refuse a name that is no hook, and a function that picks none that is switched on."""
        if names is None:
            return None
        chosen = list(filter(names, self.hook_dict)) if callable(names) else listed(names)
        if not chosen:
            raise InputError("names_filter matches no hook; model.hook_dict lists them.")
        for name in chosen:
            check_choice("hook", name, self.hook_dict)
        switches = {name: _SWITCHES.get(name.rpartition(".")[2]) for name in chosen}
        off = [
            name for name, switch in switches.items() if switch and not getattr(self.cfg, switch)
        ]
        if off and (len(off) == len(switches) or not callable(names)):
            raise InputError(
                f"{off[0]} is switched off: call model.set_{switches[off[0]]}(True) first."
            )
        return names if callable(names) else chosen

    def add_hook(self, name: Any, *args: Any, **kwargs: Any) -> None:
        self._checked_filter(name)
        super().add_hook(name, *args, **kwargs)

    @contextmanager
    def hooks(
        self, fwd_hooks: Any = (), bwd_hooks: Any = (), *args: Any, **kwargs: Any
    ) -> Iterator[Self]:
        forward, backward = list(fwd_hooks), list(bwd_hooks)
        for name, hook in forward + backward:
            # Caching everything asks for the switched-off hooks too.
            if "save" not in getattr(hook, "keywords", {}):
                self._checked_filter(name)
        if _IN_ONE_CALL.get():
            forward = [(name, ThreadHook(hook)) for name, hook in forward]
        with uncompiled(), super().hooks(forward, backward, *args, **kwargs):
            yield self

    def set_use_attn_result(self, use: bool) -> None:
        self.cfg.use_attn_result = use

    def set_use_split_qkv_input(self, use: bool) -> None:
        self.cfg.use_split_qkv_input = use

    def set_use_hook_mlp_in(self, use: bool) -> None:
        self.cfg.use_hook_mlp_in = use
