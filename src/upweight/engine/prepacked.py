"""Linear layers prepacked for decoding on a CPU.

A decoding step has few rows, so reordering a weight for oneDNN costs as much as the matmul. Here
each joined weight is reordered once for all the steps.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property

import torch
from torch import Tensor, nn

from upweight.engine.joined import JoinedLinear, joined_linears
from upweight.engine.kernels.linear import LoraLinear
from upweight.engine.kernels.matmul import can_prepack, fast_linear, prepack, suits_onednn
from upweight.runtime.shards import is_sharded

_MAX_BYTES = 2**30
"""The memory for prepacked copies. Layers that do not fit in it run as usual."""


def prepacked_linears(
    model: nn.Module, dtype: torch.dtype, batch_size: int
) -> AbstractContextManager[None]:
    """Within this context no weight may change, and nothing gets a gradient."""

    def join(linears: Sequence[LoraLinear]) -> JoinedLinear | None:
        weight = linears[0].base.weight
        suits = suits_onednn(weight) and not is_sharded(weight)
        return _PrepackedLinear(linears, batch_size) if suits else None

    return joined_linears(model, dtype, _MAX_BYTES if can_prepack(dtype) else 0, join)


class _PrepackedLinear(JoinedLinear):
    """Joined layers whose weights are in oneDNN's layout.

    lora_B stands beside the base weight, and lora_A's output beside the input. So the update is
    added inside the one large matmul, before any rounding.
    """

    def __init__(self, linears: Sequence[LoraLinear], batch_size: int) -> None:
        super().__init__(linears)
        self._batch_size = batch_size

    def _compute(self, x: Tensor) -> Tensor:
        weight, lora_A, bias = self._prepacked
        if lora_A is not None:
            x = torch.cat([x, fast_linear(x, lora_A)], dim=1)
        output = fast_linear(x, weight)
        return output if bias is None else output.add_(bias)

    @cached_property
    def _prepacked(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        weights, lora_As, lora_B, bias = self._parts()
        weight, rows = torch.cat(weights), self._batch_size
        if lora_B is None:
            return prepack(weight, rows), None, bias
        beside = torch.cat([weight, lora_B], dim=1)
        return prepack(beside, rows), prepack(torch.cat(lora_As), rows), bias
