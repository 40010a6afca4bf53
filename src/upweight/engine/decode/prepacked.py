"""Linear layers prepacked for decoding on a CPU.

A decoding step has few rows, so reordering a weight for oneDNN costs as much as the matmul, and
so does the Python call. Here each weight is reordered once for all the steps, and layers that
read the same input, such as q_proj, k_proj and v_proj, become one matmul.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from upweight.engine.kernels.linear import LoraLinear
from upweight.engine.kernels.matmul import can_prepack, fast_linear, prepack, suits_onednn
from upweight.runtime.shards import is_sharded

_MAX_BYTES = 2**30
"""The memory for prepacked copies. Layers that do not fit in it run as usual."""
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("wi_0", "wi_1"))


@contextmanager
def prepacked_linears(model: nn.Module, dtype: torch.dtype, batch_size: int) -> Iterator[None]:
    """Within this context no weight may change, and nothing gets a gradient."""
    replaced: dict[nn.Module, Callable[..., Any] | None] = {}
    free_bytes = _MAX_BYTES if can_prepack(dtype) else 0
    try:
        for layers in _linears_by_input(model, dtype):
            weights = [linear.base.weight for linear in layers.values()]
            shapes = (getattr(weight, "quant_state", weight).shape for weight in weights)
            free_bytes -= dtype.itemsize * sum(shape.numel() for shape in shapes)
            if free_bytes >= 0 and suits_onednn(weights[0]) and not is_sharded(weights[0]):
                merged = _MergedLinear(list(layers.values()), batch_size)
                for index, layer in enumerate(layers):
                    replaced[layer] = vars(layer).get("forward")
                    layer.forward = partial(merged.output, index)
        yield
    finally:
        for layer, forward in replaced.items():
            del layer.forward
            if forward:
                layer.forward = forward


def _linears_by_input(
    module: nn.Module, dtype: torch.dtype
) -> Iterator[dict[nn.Module, LoraLinear]]:
    """Every linear layer, grouped with those that read the same input."""
    groups: dict[object, dict[nn.Module, LoraLinear]] = {}
    for name, child in module.named_children():
        if linear := LoraLinear.of(child, dtype):
            key = next((names for names in _SAME_INPUT if name in names), name)
            groups.setdefault(key, {})[child] = linear
        else:
            yield from _linears_by_input(child, dtype)
    yield from groups.values()


class _MergedLinear:
    """Several layers as one matmul. LoRA stays unmerged, since merging could round it away."""

    def __init__(self, linears: Sequence[LoraLinear], batch_size: int) -> None:
        self._linears, self._batch_size = linears, batch_size
        self._dtype = linears[0].dtype
        self._input: Tensor | None = None
        self._outputs: Sequence[Tensor] = ()

    def output(self, index: int, x: Tensor) -> Tensor:
        """One layer's output. The first layer to be called with `x` computes them all."""
        if x is not self._input:
            self._input, self._outputs = x, self._compute(x)
        return self._outputs[index]

    def _compute(self, x: Tensor) -> Sequence[Tensor]:
        weight, lora_B, bias, widths = self._weights
        output = fast_linear(x.to(self._dtype).flatten(0, -2), weight)
        if lora_B is not None:
            base, low_rank = output.split_with_sizes(lora_B.shape, dim=1)
            output = fast_linear(low_rank, lora_B).add_(base)
        if bias is not None:
            output += bias
        return output.view(*x.shape[:-1], -1).split_with_sizes(widths, dim=-1)

    @cached_property
    def _weights(self) -> tuple[Tensor, Tensor | None, Tensor | None, list[int]]:
        """The lora_A matrices are stacked under the base weights, so one matmul serves both."""
        weights = [linear.weight for linear in self._linears]
        lora_As = [linear.lora_A for linear in self._linears if linear.lora_A is not None]
        lora_Bs, biases = [], []
        for linear, weight in zip(self._linears, weights, strict=True):
            empty = weight.new_zeros(len(weight), 0)
            lora_Bs.append(empty if linear.lora_B is None else linear.scale * linear.lora_B)
            biases.append(empty.sum(1) if linear.base.bias is None else linear.base.bias)
        bias, dtype, rows = torch.cat(biases), self._dtype, self._batch_size
        return (
            prepack(torch.cat([part.to(dtype) for part in weights + lora_As]), rows),
            prepack(torch.block_diag(*lora_Bs).to(dtype), rows) if lora_As else None,
            bias if bias.any() else None,
            list(map(len, weights)),
        )
