"""A LoRA layer as one autograd function, in the precision of its frozen weight."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from upweight.engine.shards import whole


def fuse_lora(model: nn.Module, dtype: torch.dtype) -> None:
    """Speed up each ordinary LoRA layer. Variants such as DoRA keep PEFT's forward pass."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and _is_ordinary(layer, dtype):
            (name,) = layer.active_adapters
            parts = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
            layer.forward = partial(_forward, layer, name, *parts, dtype)


def is_idle(layer: Any) -> bool:
    """Whether a LoRA layer adds nothing, as a new one does: its B is zero."""
    ordinary = layer.lora_B and not layer.lora_variant
    return bool(ordinary) and not any(whole(up).any() for up in layer.lora_B.parameters())


@contextmanager
def skipping(layers: Sequence[Any]) -> Iterator[None]:
    """Spare these LoRA layers their low-rank products."""
    scales = [layer.scaling for layer in layers]
    for layer in layers:
        layer.scaling = dict.fromkeys(layer.scaling, 0.0)
    try:
        yield
    finally:
        for layer, scaling in zip(layers, scales, strict=True):
            layer.scaling = scaling


def _is_ordinary(layer: Any, dtype: torch.dtype) -> bool:
    base = layer.get_base_layer()
    return (
        isinstance(base, nn.Linear | Conv1D)
        and (base.weight.dtype == dtype or hasattr(base.weight, "quant_state"))
        and not any(parameter.requires_grad for parameter in base.parameters())
        and len(layer.active_adapters) == 1
        and not layer.lora_variant
        and not any(layer.lora_bias.values())
    )


def _forward(
    layer: Any, name: str, down: Any, up: Any, dropout: Any, dtype: torch.dtype, x: Tensor
) -> Tensor:
    if layer.disable_adapters or layer.merged or dropout.training:
        return type(layer).forward(layer, x)
    base, scale = layer.base_layer, layer.scaling[name]
    if not scale:
        return linear(x.to(dtype), _frozen_weight(base, dtype), base.bias)
    inputs = x.to(dtype).reshape(-1, x.shape[-1]), down.weight, up.weight, base, scale
    output = _Lora.apply(*inputs) if torch.is_grad_enabled() else _products(*inputs)[0]
    return output.view(*x.shape[:-1], -1)


def _frozen_weight(base: Any, dtype: torch.dtype) -> Tensor:
    """[out, in]. A 4-bit weight is expanded for one product, and never kept."""
    weight = base.weight
    if hasattr(weight, "quant_state"):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(weight.data, weight.quant_state).to(dtype)
    return weight.T if isinstance(base, Conv1D) else weight


def _products(
    x: Tensor, down: Tensor, up: Tensor, base: Any, scale: float
) -> tuple[Tensor, Tensor]:
    low_rank = linear(x, down.to(x.dtype))
    output = linear(x, _frozen_weight(base, x.dtype), base.bias)
    return output.addmm_(low_rank, up.to(x.dtype).T, alpha=scale), low_rank


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, base: Any, scale: float) -> Tensor:
        down, up = down.to(x.dtype), up.to(x.dtype)
        output, low_rank = _products(x, down, up, base, scale)
        ctx.save_for_backward(x, low_rank, down, up)
        ctx.base, ctx.scale = base, scale
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank, down, up = ctx.saved_tensors
        to_output = gradients[0]
        to_low_rank = (to_output @ up).mul_(ctx.scale)
        to_x = None
        if ctx.needs_input_grad[0]:
            to_x = (to_output @ _frozen_weight(ctx.base, x.dtype)).addmm_(to_low_rank, down)
        to_up = ((low_rank * ctx.scale).T @ to_output).T
        return to_x, to_low_rank.T @ x, to_up, None, None
