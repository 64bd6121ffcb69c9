"""What we need of torch and TransformerLens that neither offers in public.

Check this file when either of them has a new release.
"""

import sys
from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice

_HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_OF_A_MODULE = [f"_{kind}" for kind in _HOOK_KINDS]
#: `module.compile()` stores its compiled call on the module under this name.
COMPILED_CALL = "_compiled_call_impl"


def hooks_on(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the hooks of every kind on this one module."""
    found: list[Callable[..., Any]] = []
    for kind in _OF_A_MODULE:
        if hooks := getattr(module, kind):
            # In one step, since another thread may add a hook meanwhile.
            found.extend(hooks.values())
    return found


def has_global_hooks() -> bool:
    """Return whether any hook has been registered for all modules at once."""
    return any(getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOK_KINDS)


def unwrapped(model: Any) -> Any:
    """Return the module inside what `torch.compile` returned, and anything else as it is."""
    return getattr(model, "_orig_mod", model)


def is_compiler_loaded() -> bool:
    """Return whether anything could have been compiled. Loading the compiler takes seconds."""
    return "torch._dynamo" in sys.modules


def edit_count(tensor: Tensor) -> int:
    """Return how often this tensor, or a view of it, has been changed in place."""
    return tensor._version


class NoticesMoves(nn.Module):
    """A module that is told of every move or cast: `to`, `cuda`, `double` and the rest."""

    def _after_move(self) -> None:
        raise NotImplementedError

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        super()._apply(*args, **kwargs)
        self._after_move()
        return self


class CacheOfSplitInputs(ActivationCache):
    """With split inputs, the first norm runs once for each head. This reads one head's scale."""

    def _get_cached_ln_scale(
        self, layer: Any, mlp_input: bool, pos_slice: Slice, batch_slice: Any = None
    ) -> Tensor:
        scale = super()._get_cached_ln_scale(layer, mlp_input, Slice(None))
        if scale.ndim == 3 + self.has_batch_dim:
            scale = scale[..., 0, :]
        scale = pos_slice.apply(scale, dim=-2)
        return batch_slice.apply(scale) if batch_slice is not None and self.has_batch_dim else scale
