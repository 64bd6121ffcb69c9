"""An `ActivationCache` whose decompositions are exact under post-norm too."""

from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from transformer_lens import ActivationCache
from transformer_lens.utilities import Slice

from sudoku_interp.errors import InputError
from sudoku_interp.model.internals import CacheOfSplitInputs
from sudoku_interp.model.layers import LayerNorm

Stack = Float[Tensor, "component *batch_and_pos d_model"]
#: A stack of components, their labels, and the first norm that they pass through.
Written = tuple[Stack, list[str], int]


class SudokuCache(CacheOfSplitInputs):
    """The cache of a pre-norm model, where TransformerLens's own decompositions hold."""

    model: Any

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> ActivationCache:
        sliced = super().apply_slice_to_batch_dim(batch_slice)
        return type(self)(sliced.cache_dict, self.model, sliced.has_batch_dim)

    def logit_attrs(self, residual_stack: Stack, *args: Any, **kwargs: Any) -> Any:
        """Return each component's direct effect on the logits, as in TransformerLens.

        The effects leave out `b_U`. Under post-norm the stack must have passed through every later
        norm, as those of `decompose_resid` and `stack_head_results` have.
        """
        if isinstance(norm := self.model.ln_final, LayerNorm) and norm.b.any():
            raise InputError(
                "this model's final norm has a shift, which belongs to no component, so these "
                "effects and b_U would not add up to the logits. Load the model with fold_ln=True, "
                "or use logit_attribution."
            )
        if self.model.cfg.norm == "post" and not _has_passed(
            self.model.blocks[-1].ln2, residual_stack
        ):
            raise InputError(
                "this stack has not passed through the later norms, which rescale it under "
                "post-norm. Take it from decompose_resid, stack_head_results or "
                "get_full_resid_decomposition, at the last layer."
            )
        return super().logit_attrs(residual_stack, *args, **kwargs)

    def _is_normed(self, layer: int | None) -> bool:
        """Whether a norm stands between the stream and what reads it at `layer`."""
        cfg = self.model.cfg
        return bool(cfg.final_norm if layer in (None, -1, cfg.n_layers) else cfg.norm == "pre")

    def apply_ln_to_stack(
        self,
        residual_stack: Stack,
        layer: int | None = None,
        mlp_input: bool = False,
        pos_slice: Any = None,
        batch_slice: Any = None,
        has_batch_dim: bool | None = None,
        recompute_ln: bool = False,
    ) -> Stack:
        batched = self.has_batch_dim if has_batch_dim is None else has_batch_dim
        if self._is_normed(layer):
            return super().apply_ln_to_stack(
                residual_stack, layer, mlp_input, pos_slice, batch_slice, batched, recompute_ln
            )
        cut = batch_slice if isinstance(batch_slice, Slice) else Slice(batch_slice)
        return cut.apply(residual_stack, dim=1) if batched else residual_stack

    def stack_neuron_results(
        self,
        layer: int,
        pos_slice: Any = None,
        neuron_slice: Any = None,
        return_labels: bool = False,
        incl_remainder: bool = False,
        apply_ln: bool = False,
        project_output_onto: Tensor | None = None,
        mlp_input: bool = False,
    ) -> Any:
        return super().stack_neuron_results(
            *(layer, pos_slice, neuron_slice, return_labels, incl_remainder),
            apply_ln=apply_ln and self._is_normed(layer),
            project_output_onto=project_output_onto,
            mlp_input=mlp_input,
        )


class PostNormCache(SudokuCache):
    """Under post-norm the stream is no plain sum: every later norm rescales what a component wrote.

    With its cached scale a norm is linear apart from its shift. So each component is carried
    through the later norms, and the shifts form a component of their own. Norm `2 * layer` follows
    that layer's attention, and norm `2 * layer + 1` its MLP.
    """

    def decompose_resid(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        mode: str = "all",
        apply_ln: bool = False,
        pos_slice: Any = None,
        incl_embeds: bool = True,
        return_labels: bool = False,
    ) -> Any:
        end, pos = self._end(layer, mlp_input), _as_slice(pos_slice)
        parts = self._embeddings(pos) if incl_embeds else []
        parts += [
            self._output(n, pos) for n in range(end) if mode in ("all", ("attn", "mlp")[n % 2])
        ]
        stack, labels = self._carry(parts, end, pos)
        if mode == "all" and end:
            stack, labels = torch.cat([stack, self._shifts(end, pos)]), [*labels, "norm_bias"]
        return self._deliver(stack, labels, end, pos, apply_ln, return_labels)

    def decompose_resid_labels(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        mode: str = "all",
        incl_embeds: bool = True,
    ) -> Any:
        return self.decompose_resid(layer, mlp_input, mode, False, 0, incl_embeds, True)[1]

    def stack_head_results(
        self,
        layer: int = -1,
        return_labels: bool = False,
        incl_remainder: bool = False,
        pos_slice: Any = None,
        apply_ln: bool = False,
    ) -> Any:
        end, pos = self._end(layer), _as_slice(pos_slice)
        stack, labels = self._carry([self._heads(n, pos) for n in range(0, end, 2)], end, pos)
        return self._deliver(stack, labels, end, pos, apply_ln, return_labels, incl_remainder)

    def stack_neuron_results(
        self,
        layer: int,
        pos_slice: Any = None,
        neuron_slice: Any = None,
        return_labels: bool = False,
        incl_remainder: bool = False,
        apply_ln: bool = False,
        project_output_onto: Tensor | None = None,
        mlp_input: bool = False,
    ) -> Any:
        end, pos = self._end(layer, mlp_input), _as_slice(pos_slice)
        parts = [self._neurons(n, pos, neuron_slice) for n in range(1, end, 2)]
        stack, labels = self._carry(parts, end, pos)
        return self._deliver(
            stack, labels, end, pos, apply_ln, return_labels, incl_remainder, project_output_onto
        )

    def get_full_resid_decomposition(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        expand_neurons: bool = True,
        apply_ln: bool = False,
        pos_slice: Any = None,
        return_labels: bool = False,
        project_output_onto: Tensor | None = None,
    ) -> Any:
        end, pos = self._end(layer, mlp_input), _as_slice(pos_slice)
        mlp = self._neurons if expand_neurons else self._output
        parts = [self._heads(n, pos) for n in range(0, end, 2)]
        parts += [mlp(n, pos) for n in range(1, end, 2)] + self._embeddings(pos)
        stack, labels = self._carry(parts, end, pos)
        stack = torch.cat([stack, self._shifts(end, pos, attn=True, mlp=expand_neurons)])
        return self._deliver(
            stack, [*labels, "bias"], end, pos, apply_ln, return_labels, onto=project_output_onto
        )

    def _end(self, layer: int | None, mlp_input: bool = False) -> int:
        """How many norms the stream has passed on entering `layer`, or its MLP."""
        n_layers = int(self.model.cfg.n_layers)
        layer = n_layers if layer in (None, -1) else layer
        if layer is None or not 0 <= layer + mlp_input <= n_layers:
            raise InputError(f"this model has no layer {layer}{' MLP' * mlp_input}.")
        return 2 * layer + mlp_input

    def _embeddings(self, pos: Slice) -> list[Written]:
        return [
            (pos.apply(self[f"hook_{n}"], dim=-2)[None], [n], 0) for n in ("embed", "pos_embed")
        ]

    def _output(self, norm: int, pos: Slice) -> Written:
        name = ("attn_out", "mlp_out")[norm % 2]
        return pos.apply(self[name, norm // 2], dim=-2)[None], [f"{norm // 2}_{name}"], norm

    def _heads(self, norm: int, pos: Slice) -> Written:
        if f"blocks.{norm // 2}.attn.hook_result" not in self.cache_dict:
            self.compute_head_results()
        results = pos.apply(self["result", norm // 2], dim=-3)
        labels = [f"L{norm // 2}H{head}" for head in range(results.shape[-2])]
        return rearrange(results, "... head d -> head ... d"), labels, norm

    def _neurons(self, norm: int, pos: Slice, neurons: Any = None) -> Written:
        cut = Slice.unwrap(neurons)
        results = self.get_neuron_results(norm // 2, cut, pos)
        indices = cut.apply(torch.arange(self.model.cfg.d_mlp)).tolist()
        labels = [f"L{norm // 2}N{index}" for index in indices]
        return rearrange(results, "... neuron d -> neuron ... d"), labels, norm

    def _through(self, x: Tensor, norm: int, pos: Slice) -> Tensor:
        name = f"blocks.{norm // 2}.ln{norm % 2 + 1}"
        scale = pos.apply(self[f"{name}.hook_scale"], dim=-2)
        weight = self.model.mod_dict[name].w.detach().to(x.device)
        return (x - x.mean(dim=-1, keepdim=True)) / scale * weight

    def _stream(self, end: int, pos: Slice) -> Tensor:
        key = (
            (("resid_mid", "resid_post")[(end - 1) % 2], (end - 1) // 2)
            if end
            else ("resid_pre", 0)
        )
        return pos.apply(self[key], dim=-2)

    def _carry(self, parts: list[Written], end: int, pos: Slice) -> tuple[Stack, list[str]]:
        stacks = []
        for stack, _, first in parts:
            for norm in range(first, end):
                stack = self._through(stack, norm, pos)
            stacks.append(stack)
        labels = [label for _, names, _ in parts for label in names]
        return torch.cat(stacks) if stacks else self._stream(end, pos)[None][:0], labels

    def _shifts(self, end: int, pos: Slice, attn: bool = False, mlp: bool = False) -> Stack:
        """The norms' shifts, and the sublayers' output biases if asked, as they reach `end`."""
        total = torch.zeros_like(self._stream(end, pos))
        for norm in range(end):
            block = self.model.blocks[norm // 2]
            if (attn, mlp)[norm % 2]:
                total = total + (block.attn.b_O, block.mlp.b_out)[norm % 2].detach().to(
                    total.device
                )
            shift = (block.ln1, block.ln2)[norm % 2].b.detach().to(total.device)
            total = self._through(total, norm, pos) + shift
        return total[None]

    def _deliver(
        self,
        stack: Stack,
        labels: list[str],
        end: int,
        pos: Slice,
        apply_ln: bool,
        return_labels: bool,
        remainder: bool = False,
        onto: Tensor | None = None,
    ) -> Any:
        if remainder:
            rest = self._stream(end, pos) - stack.sum(dim=0)
            stack, labels = torch.cat([stack, rest[None]]), [*labels, "remainder"]
        if apply_ln:
            stack = self.apply_ln_to_stack(stack, end // 2, bool(end % 2), pos)
        if onto is not None:
            stack = stack @ onto.to(stack)
        return (stack, labels) if return_labels else stack


@torch.no_grad()
def _has_passed(norm: LayerNorm, stack: Stack) -> bool:
    """A norm's output has a mean of zero before its scale, with its shift or without."""
    scale, shift = (weight.to(stack.device, torch.float32) for weight in (norm.w, norm.b))
    unscaled = (stack / scale).nan_to_num(0, 0, 0)
    totals, of_shift = unscaled.sum(dim=-1), (shift / scale).nan_to_num(0, 0, 0).sum()
    tolerance = max(1e-3, 4 * torch.finfo(stack.dtype).eps) * unscaled.norm(dim=-1).max()
    return bool((torch.minimum(totals.abs(), (totals - of_shift).abs()) <= tolerance).all())


def _as_slice(value: Any) -> Slice:
    return value if isinstance(value, Slice) else Slice(value)
