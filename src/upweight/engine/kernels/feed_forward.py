"""Fused MLP layers, which take fewer steps and keep less for the backward pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from upweight.engine.kernels.fusion import Fusion, fuses
from upweight.engine.kernels.lora import LoraLinear

# These compute down_proj(act_fn(gate_proj(x)) * up_proj(x)).
_GATED_MLPS = {
    *("LlamaMLP", "Ministral3MLP", "MistralMLP", "Olmo2MLP", "Qwen2MLP", "Qwen3MLP"),
    *("Qwen3MoeMLP", "SmolLM3MLP"),
}
_GEMMA_MLPS = {"GemmaMLP", "Gemma2MLP", "Gemma3MLP", "Gemma4TextMLP", "Gemma4UnifiedTextMLP"}


def fuse_feed_forward(model: nn.Module, dtype: torch.dtype) -> None:
    for layer in model.modules():
        if type(layer).__name__ in _GATED_MLPS and "SiLU" in type(layer.act_fn).__name__:
            layer.forward = partial(_forward, layer, dtype)
        elif type(layer).__name__ in _GEMMA_MLPS and type(layer.act_fn).__name__ == "GELUTanh":
            layer.forward = partial(_by_layers, layer, "gelu")
        elif type(layer).__name__ == "NewGELUActivation":  # It spells this out in eight operations.
            layer.forward = partial(gelu, approximate="tanh")


def _forward(mlp: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        found = (LoraLinear.of(one, dtype) for one in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        if len(linears := [one for one in found if one and one.is_frozen]) == 3:
            adapters = [weight for one in linears for weight in (one.lora_A, one.lora_B)]
            return _SwiGLU.apply(linears, x.to(dtype).flatten(0, -2), *adapters).view(x.shape)
    return _by_layers(mlp, "silu", x)


def _by_layers(mlp: Any, activation: str, x: Tensor) -> Tensor:
    """Through the three layers' own forward passes, whatever they are."""
    if not fuses(x):
        return type(mlp).forward(mlp, x)
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    hidden = _Gate.apply(gate.flatten(0, -2), up.flatten(0, -2), activation)
    return mlp.down_proj(hidden.view(gate.shape))


def _activated(gate: Tensor, activation: str) -> Tensor:
    return silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")


def _gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _activated(gate, activation).mul_(up)


def _gated_backward(
    grad_hidden: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The product once more, and the gradients of gate and up."""
    act, grad_act = _activated(gate, activation), grad_hidden * up
    if activation == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad_act, gate)
    else:
        grad_gate = torch.ops.aten.gelu_backward(grad_act, gate, approximate="tanh")
    hidden = torch.mul(act, up, out=grad_act)
    return hidden, grad_gate, act.mul_(grad_hidden)


_gate = Fusion("feed-forward gate", _gated)
_gate_backward = Fusion("feed-forward gate's gradient", _gated_backward)


class _Gate(torch.autograd.Function):
    """activation(gate) * up. The activation is recomputed in the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _gate(gate, up, activation)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        _, grad_gate, grad_up = _gate_backward(grad_outputs[0], *ctx.saved_tensors, ctx.activation)
        return grad_gate, grad_up, None


class _SwiGLU(torch.autograd.Function):
    """A gated MLP with frozen weights. The activation is recomputed in the backward pass."""

    @staticmethod
    def forward(ctx: Any, linears: Sequence[LoraLinear], x: Tensor, *_: Tensor | None) -> Tensor:
        gate_proj, up_proj, down_proj = ctx.linears = linears
        (gate, gate_low_rank), (up, up_low_rank) = gate_proj.forward(x), up_proj.forward(x)
        output, down_low_rank = down_proj.forward(_gate(gate, up, "silu"))
        ctx.save_for_backward(x, gate, up, gate_low_rank, up_low_rank, down_low_rank)
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        gate_proj, up_proj, down_proj = ctx.linears
        x, gate, up, gate_low_rank, up_low_rank, down_low_rank = ctx.saved_tensors
        grad_hidden, grad_low_rank = down_proj.input_gradients(grad_outputs[0])
        hidden, grad_gate, grad_up = _gate_backward(grad_hidden, gate, up, "silu")
        down_grads = down_proj.adapter_gradients(
            grad_outputs[0], grad_low_rank, hidden, down_low_rank
        )
        grad_x, *up_grads = up_proj.backward(grad_up, x, up_low_rank)
        grad_x_via_gate, *gate_grads = gate_proj.backward(grad_gate, x, gate_low_rank)
        return None, grad_x.add_(grad_x_via_gate), *gate_grads, *up_grads, *down_grads
