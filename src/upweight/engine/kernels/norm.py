"""RMSNorm as one autograd function, which keeps no fp32 copy of its input."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

# These compute weight * x / sqrt(mean(x²) + epsilon). Gemma's and OLMo's differ.
_ORDINARY = {
    *("LlamaRMSNorm", "MistralRMSNorm", "Phi3RMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"),
    *("SmolLM3RMSNorm", "T5LayerNorm"),
}


def fuse_norms(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer).__name__ in _ORDINARY:
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, x: Tensor) -> Tensor:
    # In float16 the backward pass's products could overflow.
    if layer.weight.requires_grad or x.dtype != layer.weight.dtype or x.dtype == torch.float16:
        return type(layer).forward(layer, x)
    if not torch.is_grad_enabled():
        return rms_norm(x, layer.weight.shape, layer.weight, layer.variance_epsilon)
    return _RMSNorm.apply(x, layer.weight, layer.variance_epsilon)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        wide = x.to(torch.float32, copy=True)
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        factor = (length.square() / x.shape[-1] + epsilon).rsqrt()
        ctx.save_for_backward(x, weight, factor)
        return wide.mul_(factor).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, factor = ctx.saved_tensors
        to_normed = gradients[0] * weight
        along_x = (to_normed * x).sum(-1, keepdim=True) * factor.square() / x.shape[-1]
        to_x = to_normed.addcmul_(x, along_x.to(x.dtype), value=-1).mul_(factor.to(x.dtype))
        return to_x, None, None
