"""Rotary embeddings as one kernel in each pass, on devices that fuse."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from upweight.engine.kernels.fusion import Fusion, fuses

# These call apply_rotary_pos_emb(query, key, cos, sin), which turns pairs of channels.
_ROTATING = {
    f"{family}Attention"
    for family in (
        *("GPTNeoX", "Gemma", "Gemma2", "Gemma3", "GptOss", "Llama", "Ministral3", "Mistral"),
        *("Mixtral", "Olmo2", "Phi3", "Qwen2", "Qwen3", "Qwen3Moe", "SmolLM3"),
    )
}


def fuse_rotary(model: nn.Module) -> None:
    for layer in model.modules():
        kind = type(layer)
        is_known = kind.__name__ in _ROTATING and kind.__module__.startswith("transformers.")
        # A forward pass that another library has replaced is left as it is.
        if is_known and "forward" not in vars(layer):
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
    forward = partial(type(layer).forward, layer, hidden_states, *args, **options)
    if not fuses(hidden_states):
        return forward()
    # The layer looks the function up in its module. Other models must find the original there.
    module: Any = sys.modules[type(layer).__module__]
    original, module.apply_rotary_pos_emb = _rotations(module)
    try:
        return forward()
    finally:
        module.apply_rotary_pos_emb = original


@cache
def _rotations(module: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """A family's own function, and its fused form."""
    original = module.apply_rotary_pos_emb
    return original, partial(_Rotation.apply, Fusion("rotary embedding", original))


class _Rotation(torch.autograd.Function):
    """The gradient of a rotation is the rotation back, so only the angles are saved."""

    @staticmethod
    def forward(
        ctx: Any, rotate: Fusion, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.rotate = rotate
        ctx.save_for_backward(cos, sin)
        return rotate(query, key, cos, sin)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, *ctx.rotate(*grad_outputs, cos, -sin), None, None
