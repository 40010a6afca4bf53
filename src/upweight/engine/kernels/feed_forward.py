"""Fused MLP layers, which take fewer steps and keep less for the backward pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from upweight.engine.kernels.linear import LoraLinear

# These compute down_proj(act_fn(gate_proj(x)) * up_proj(x)).
_GATED_MLPS = {"LlamaMLP", "MistralMLP", "Olmo2MLP", "Qwen2MLP", "Qwen3MLP", "SmolLM3MLP"}


def fuse_feed_forward(model: nn.Module, dtype: torch.dtype) -> None:
    for layer in model.modules():
        if type(layer).__name__ in _GATED_MLPS and "SiLU" in type(layer.act_fn).__name__:
            layer.forward = partial(_forward, layer, dtype)
        elif type(layer).__name__ == "NewGELUActivation":  # It spells this out in eight operations.
            layer.forward = partial(gelu, approximate="tanh")


def _forward(mlp: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        found = (LoraLinear.of(one, dtype) for one in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        if len(linears := [one for one in found if one and one.is_frozen]) == 3:
            adapters = [weight for one in linears for weight in (one.lora_A, one.lora_B)]
            return _SwiGLU.apply(linears, x.to(dtype).flatten(0, -2), *adapters).view(x.shape)
    return type(mlp).forward(mlp, x)


class _SwiGLU(torch.autograd.Function):
    """A gated MLP with frozen weights. The activation is recomputed in the backward pass."""

    @staticmethod
    def forward(ctx: Any, linears: Sequence[LoraLinear], x: Tensor, *_: Tensor | None) -> Tensor:
        gate_proj, up_proj, down_proj = ctx.linears = linears
        (gate, gate_low_rank), (up, up_low_rank) = gate_proj.forward(x), up_proj.forward(x)
        output, down_low_rank = down_proj.forward(silu(gate).mul_(up))
        ctx.save_for_backward(x, gate, up, gate_low_rank, up_low_rank, down_low_rank)
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        gate_proj, up_proj, down_proj = ctx.linears
        x, gate, up, gate_low_rank, up_low_rank, down_low_rank = ctx.saved_tensors
        act = silu(gate)
        grad_hidden, *down_grads = down_proj.backward(grad_outputs[0], act * up, down_low_rank)
        grad_x, *up_grads = up_proj.backward(act.mul_(grad_hidden), x, up_low_rank)
        grad_gate = torch.ops.aten.silu_backward(grad_hidden.mul_(up), gate)
        grad_x_via_gate, *gate_grads = gate_proj.backward(grad_gate, x, gate_low_rank)
        return None, grad_x.add_(grad_x_via_gate), *gate_grads, *up_grads, *down_grads
