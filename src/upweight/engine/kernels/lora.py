"""A LoRA layer as one autograd function, in the precision of its frozen weight."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from upweight.engine.kernels.linear import LoraLinear
from upweight.runtime.shards import whole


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
