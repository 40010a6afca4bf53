"""Linear layers prepacked for decoding on a CPU.

A decoding step has few rows, so reordering a weight for oneDNN costs as much as the matmul. Here
each joined weight is reordered once for all the steps.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from upweight.engine.decode.joined import JoinedLinear, JoinedWeights, joined_linears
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
    """Joined layers whose weights are in oneDNN's layout."""

    def __init__(self, linears: Sequence[LoraLinear], batch_size: int) -> None:
        super().__init__(linears)
        self._batch_size = batch_size

    def _compute(self, x: Tensor) -> Tensor:
        weight, lora_B, bias, _ = self._weights
        output = fast_linear(x, weight)
        if lora_B is not None:
            base, low_rank = output.split_with_sizes(lora_B.shape, dim=1)
            output = fast_linear(low_rank, lora_B).add_(base)
        return output if bias is None else output.add_(bias)

    def _join(self) -> JoinedWeights:
        joined, rows = super()._join(), self._batch_size
        lora_B = None if joined.lora_B is None else prepack(joined.lora_B, rows)
        return joined._replace(weight=prepack(joined.weight, rows), lora_B=lora_B)
