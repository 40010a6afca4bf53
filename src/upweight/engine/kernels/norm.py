"""RMSNorm as torch's fused kernel, or as one autograd function that keeps no fp32 copy."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from upweight.engine.kernels.fusion import Fusion

# These compute weight * x / sqrt(mean(x²) + epsilon), and round before they scale.
_STANDARD_NORMS = {
    *("LlamaRMSNorm", "MistralRMSNorm", "Phi3RMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm"),
    *("Ministral3RMSNorm", "MixtralRMSNorm", "Qwen3MoeRMSNorm", "SmolLM3RMSNorm", "T5LayerNorm"),
}
# These scale by 1 + weight, in fp32.
_GEMMA_NORMS = {"GemmaRMSNorm", "Gemma2RMSNorm", "Gemma3RMSNorm"}
# These round after they scale. Some of Gemma 4's have no weight.
_FP32_NORMS = {"Gemma4RMSNorm", "Gemma4UnifiedRMSNorm", "GptOssRMSNorm", "Olmo2RMSNorm"}
_NORMS = _STANDARD_NORMS | _GEMMA_NORMS | _FP32_NORMS


def fuse_norms(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer).__name__ in _NORMS:
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, x: Tensor) -> Tensor:
    return _normalize(x, layer)


def _fused(x: Tensor, layer: Any) -> Tensor:
    kind, shape = type(layer).__name__, x.shape[-1:]
    weight: Any = getattr(layer, "weight", None)
    # On CUDA, autocast would run the kernel in fp32 and return that.
    with torch.autocast(x.device.type, enabled=False):
        if kind in _GEMMA_NORMS:
            return rms_norm(x.float(), shape, 1 + weight.float(), layer.eps).to(x.dtype)
        if weight is None or x.dtype == weight.dtype:
            return rms_norm(x, shape, weight, layer.variance_epsilon)
        scaled = rms_norm(x, shape, None, layer.variance_epsilon) * weight
        return scaled.to(x.dtype) if kind in _FP32_NORMS else scaled


def _unfused(x: Tensor, layer: Any) -> Tensor:
    if type(layer).__name__ not in _STANDARD_NORMS:
        return type(layer).forward(layer, x)
    # In float16 the backward pass could overflow.
    if layer.weight.requires_grad or x.dtype != layer.weight.dtype or x.dtype == torch.float16:
        return type(layer).forward(layer, x)
    if not torch.is_grad_enabled():
        return rms_norm(x, layer.weight.shape, layer.weight, layer.variance_epsilon)
    return _RMSNorm.apply(x, layer.weight, layer.variance_epsilon)


_normalize = Fusion("norm", _unfused, _fused, compiles=False)


class _RMSNorm(torch.autograd.Function):
    """RMSNorm with a frozen weight, so only x gets a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        x32 = x.to(torch.float32, copy=True)
        norm = torch.linalg.vector_norm(x32, dim=-1, keepdim=True)
        rstd = (norm.square() / x.shape[-1] + epsilon).rsqrt()
        ctx.save_for_backward(x, weight, rstd)
        return x32.mul_(rstd).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, rstd = ctx.saved_tensors
        grad_normed = grad_outputs[0] * weight
        along_x = (grad_normed * x).sum(-1, keepdim=True) * rstd.square() / x.shape[-1]
        grad_x = grad_normed.addcmul_(x, along_x.to(x.dtype), value=-1).mul_(rstd.to(x.dtype))
        return grad_x, None, None
