"""Feed-forward layers in fewer steps, which keep less for the backward pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, silu

from upweight.engine.kernels.linear import Linear

# These compute down_proj(act_fn(gate_proj(x)) * up_proj(x)).
_ORDINARY = {"LlamaMLP", "MistralMLP", "Olmo2MLP", "Qwen2MLP", "Qwen3MLP", "SmolLM3MLP"}


def fuse_feed_forward(model: nn.Module, dtype: torch.dtype) -> None:
    for layer in model.modules():
        if type(layer).__name__ in _ORDINARY and "SiLU" in type(layer.act_fn).__name__:
            layer.forward = partial(_forward, layer, dtype)
        elif type(layer).__name__ == "NewGELUActivation":  # the same formula, in eight steps
            layer.forward = partial(gelu, approximate="tanh")


def _forward(layer: Any, dtype: torch.dtype, x: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        found = (Linear.of(one, dtype) for one in (layer.gate_proj, layer.up_proj, layer.down_proj))
        if len(linears := [one for one in found if one and one.is_frozen]) == 3:
            adapters = [weight for one in linears for weight in (one.down, one.up)]
            return _Gated.apply(linears, x.to(dtype).flatten(0, -2), *adapters).view(x.shape)
    return type(layer).forward(layer, x)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, linears: Sequence[Linear], x: Tensor, *_: Tensor | None) -> Tensor:
        (gate, low_gate), (up, low_up) = linears[0].forward(x), linears[1].forward(x)
        output, low_down = linears[2].forward(silu(gate).mul_(up))
        ctx.save_for_backward(x, gate, up, low_gate, low_up, low_down)
        ctx.linears = linears
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, low_gate, low_up, low_down = ctx.saved_tensors
        opened = silu(gate)
        to_inner, *of_down = ctx.linears[2].backward(gradients[0], opened * up, low_down)
        to_x, *of_up = ctx.linears[1].backward(opened.mul_(to_inner), x, low_up)
        to_gate = torch.ops.aten.silu_backward(to_inner.mul_(up), gate)
        through_gate, *of_gate = ctx.linears[0].backward(to_gate, x, low_gate)
        return None, to_x.add_(through_gate), *of_gate, *of_up, *of_down
