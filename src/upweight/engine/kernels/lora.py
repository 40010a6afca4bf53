"""A frozen linear layer and its LoRA adapter as one autograd function."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from upweight.engine.kernels.matmul import fast_linear
from upweight.runtime.shards import whole


@dataclass(frozen=True)
class LoraLinear:
    """base(x) + scale * lora_B(lora_A(x)) in `dtype`, for the fused layers to build on.

    Without an adapter, or while the adapter is skipped, `lora_A` and `lora_B` are None.
    """

    base: Any
    dtype: torch.dtype
    lora_A: Tensor | None = None
    lora_B: Tensor | None = None
    scale: float = 0.0

    @classmethod
    def of(cls, layer: Any, dtype: torch.dtype) -> "LoraLinear | None":
        """The layer as it is now. None for what only PEFT can run, such as DoRA or dropout."""
        if not isinstance(layer, LoraLayer):
            return cls(layer, dtype) if _is_ordinary(layer) else None
        base, (name, *others) = layer.base_layer, layer.active_adapters
        if others or layer.lora_variant or layer.merged or name not in layer.lora_A:
            return None
        if layer.disable_adapters or layer.lora_bias[name] or layer.lora_dropout[name].training:
            return None
        if not _is_ordinary(base):
            return None
        if not (scale := layer.scaling[name]):
            return cls(base, dtype)
        return cls(base, dtype, layer.lora_A[name].weight, layer.lora_B[name].weight, scale)

    @property
    def is_frozen(self) -> bool:
        weight, bias = self.base.weight, self.base.bias
        is_usable = weight.dtype == self.dtype or hasattr(weight, "quant_state")
        return is_usable and not (weight.requires_grad or getattr(bias, "requires_grad", False))

    @property
    def weight(self) -> Tensor:
        """[out, in]. A 4-bit weight is dequantized for one matmul, and never kept."""
        weight = self.base.weight
        if hasattr(weight, "quant_state"):
            from bitsandbytes.functional import dequantize_4bit

            return dequantize_4bit(weight.data, weight.quant_state).to(self.dtype)
        return weight.T if isinstance(self.base, Conv1D) else weight

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """For [tokens, in]: the output, and scale * lora_A(x), which `backward` needs."""
        output = low_rank = None
        if self.lora_A is not None and self.lora_B is not None:
            low_rank = (x @ self.lora_A.to(self.dtype).T).mul_(self.scale)
            # The base is added onto the update, so a small update is in the sum before rounding.
            output = low_rank @ self.lora_B.to(self.dtype).T
        output = fast_linear(x, self.weight, output)
        return (output if self.base.bias is None else output.add_(self.base.bias)), low_rank

    def backward(
        self, grad_output: Tensor, x: Tensor, low_rank: Tensor | None, needs_grad_x: bool = True
    ) -> tuple[Any, Tensor | None, Tensor | None]:
        """The gradients of x, lora_A and lora_B."""
        grad_x, grad_low_rank = self.input_gradients(grad_output, needs_grad_x)
        return grad_x, *self.adapter_gradients(grad_output, grad_low_rank, x, low_rank)

    def input_gradients(
        self, grad_output: Tensor, needs_grad_x: bool = True
    ) -> tuple[Any, Tensor | None]:
        """The half of `backward` that does not read x: the gradients of x and of lora_A(x)."""
        grad_x = grad_low_rank = None
        if self.lora_A is not None and self.lora_B is not None:
            grad_low_rank = (grad_output @ self.lora_B.to(self.dtype)).mul_(self.scale)
            grad_x = grad_low_rank @ self.lora_A.to(self.dtype) if needs_grad_x else None
        if needs_grad_x:
            grad_x = fast_linear(grad_output, self.weight.T, grad_x)
        return grad_x, grad_low_rank

    @staticmethod
    def adapter_gradients(
        grad_output: Tensor, grad_low_rank: Tensor | None, x: Tensor, low_rank: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        if grad_low_rank is None or low_rank is None:
            return None, None
        return grad_low_rank.T @ x, (low_rank.T @ grad_output).T


def _is_ordinary(layer: Any) -> bool:
    """Other subclasses, such as 8-bit layers, compute something other than x @ weight.T."""
    return type(layer) in (nn.Linear, Conv1D) or type(layer).__name__ == "Linear4bit"


def fuse_lora(model: nn.Module, dtype: torch.dtype) -> None:
    """Speed up each ordinary LoRA layer. Variants such as DoRA keep PEFT's forward pass."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.forward = partial(_forward, layer, dtype)


def is_idle(layer: Any) -> bool:
    """Whether a LoRA layer adds nothing, as a new one does: its B is zero."""
    ordinary = layer.lora_B and not layer.lora_variant
    return bool(ordinary) and not any(whole(B).any() for B in layer.lora_B.parameters())


@contextmanager
def skipping(layers: Sequence[Any]) -> Iterator[None]:
    """Within this context, these LoRA layers compute only their base layer."""
    scales = [layer.scaling for layer in layers]
    for layer in layers:
        layer.scaling = dict.fromkeys(layer.scaling, 0.0)
    try:
        yield
    finally:
        for layer, scaling in zip(layers, scales, strict=True):
            layer.scaling = scaling


def _forward(layer: Any, dtype: torch.dtype, x: Tensor, *args: Any, **options: Any) -> Tensor:
    linear = LoraLinear.of(layer, dtype)
    if not (linear and linear.is_frozen):
        if layer.lora_A and not any(layer.scaling.values()):  # Skipped, as in the reference.
            return layer.base_layer(x, *args, **options)
        return type(layer).forward(layer, x, *args, **options)
    rows = x.to(dtype).reshape(-1, x.shape[-1])
    return _FusedLora.apply(linear, rows, linear.lora_A, linear.lora_B).view(*x.shape[:-1], -1)


class _FusedLora(torch.autograd.Function):
    """Autograd for a `LoraLinear`. lora_A and lora_B are arguments only to get gradients."""

    @staticmethod
    def forward(ctx: Any, linear: LoraLinear, x: Tensor, *_: Tensor | None) -> Tensor:
        output, low_rank = linear.forward(x)
        ctx.save_for_backward(x, low_rank)
        ctx.linear = linear
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank = ctx.saved_tensors
        return None, *ctx.linear.backward(grad_outputs[0], x, low_rank, ctx.needs_input_grad[1])
