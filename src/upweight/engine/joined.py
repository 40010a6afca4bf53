"""Linear layers that read one input, such as q_proj, k_proj and v_proj, run as one matmul.

A decoding step has few rows, so calling a matmul costs as much as computing it. On a CPU
so does reordering a weight for oneDNN, which is therefore done once for all the steps.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from upweight.engine.kernels.linear import LoraLinear
from upweight.engine.kernels.matmul import can_prepack, fast_linear, prepack, suits_onednn
from upweight.runtime.shards import is_sharded

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("wi_0", "wi_1"))
_PREPACKED_BYTES = 2**30
"""The memory for prepacked copies. Layers that do not fit in it run as usual."""


class JoinedWeights(NamedTuple):
    """Several layers' weights. LoRA stays unmerged, since merging could round it away."""

    weights: list[Tensor]
    lora_As: list[Tensor]
    lora_B: Tensor | None
    """Block-diagonal, with each layer's scale in it."""
    bias: Tensor | None


class JoinedLinear:
    """Several layers as one. Their weights are copied at the first call."""

    def __init__(self, linears: Sequence[LoraLinear]) -> None:
        self._linears, self._dtype = linears, linears[0].dtype
        self._widths = [_shape(one)[0] for one in linears]
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def output(self, index: int, x: Tensor) -> Tensor:
        """One layer's output. The first layer to be called with `x` computes them all."""
        if x is not self._input or index not in self._outputs:
            joined = self._compute(x.to(self._dtype).flatten(0, -2)).view(*x.shape[:-1], -1)
            self._outputs = dict(enumerate(joined.split_with_sizes(self._widths, dim=-1)))
        output = self._outputs.pop(index)
        self._input = x if self._outputs else None
        return output

    def _compute(self, x: Tensor) -> Tensor:
        weight, lora_B, bias = self._stacked
        output = linear(x, weight)
        if lora_B is not None:
            base, low_rank = output.split_with_sizes(lora_B.shape, dim=1)
            output = torch.addmm(base, low_rank, lora_B.T)
        return output if bias is None else output.add_(bias)

    @cached_property
    def _stacked(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The lora_A matrices go under the base weights, so one matmul serves both."""
        weights, lora_As, lora_B, bias = self._parts()
        return torch.cat(weights + lora_As), lora_B, bias

    def _parts(self) -> JoinedWeights:
        weights = [one.weight for one in self._linears]
        lora_As = [one.lora_A for one in self._linears if one.lora_A is not None]
        lora_Bs, biases = [], []
        for one, weight in zip(self._linears, weights, strict=True):
            empty = weight.new_zeros(len(weight), 0)
            lora_Bs.append(empty if one.lora_B is None else one.scale * one.lora_B)
            biases.append(empty.sum(1) if one.base.bias is None else one.base.bias)
        has_bias = any(one.base.bias is not None for one in self._linears)
        return JoinedWeights(
            [weight.to(self._dtype) for weight in weights],
            [lora_A.to(self._dtype) for lora_A in lora_As],
            torch.block_diag(*lora_Bs).to(self._dtype) if lora_As else None,
            torch.cat(biases) if has_bias else None,
        )


@contextmanager
def joined_linears(
    model: nn.Module,
    dtype: torch.dtype,
    max_bytes: int,
    join: Callable[[Sequence[LoraLinear]], JoinedLinear | None] = JoinedLinear,
) -> Iterator[None]:
    """Within this context no weight may change, and nothing gets a gradient.

    Layers whose copies do not fit in `max_bytes`, or that `join` declines, run as usual.
    """
    with ExitStack() as stack:
        for layers in _linears_by_input(model, dtype):
            max_bytes -= _bytes(layers)
            if max_bytes >= 0 and (joined := join(list(layers.values()))):
                for index, layer in enumerate(layers):
                    stack.enter_context(overridden(layer, "forward", partial(joined.output, index)))
        yield


def joined_bytes(model: nn.Module, dtype: torch.dtype) -> int:
    """What copies of all the linear layers take."""
    return sum(map(_bytes, _linears_by_input(model, dtype)))


@contextmanager
def overridden(layer: nn.Module, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    previous = vars(layer).get(method)
    setattr(layer, method, replacement)
    try:
        yield
    finally:
        delattr(layer, method)
        if previous:
            setattr(layer, method, previous)


def _bytes(layers: dict[nn.Module, LoraLinear]) -> int:
    return sum(one.dtype.itemsize * math.prod(_shape(one)) for one in layers.values())


def _shape(layer: LoraLinear) -> tuple[int, int]:
    """[out, in], without dequantizing the weight."""
    base = layer.base
    return (base.nf, base.nx) if isinstance(base, Conv1D) else (base.out_features, base.in_features)


def _linears_by_input(
    module: nn.Module, dtype: torch.dtype
) -> Iterator[dict[nn.Module, LoraLinear]]:
    """Every linear layer, grouped with those that read the same input."""
    groups: dict[object, dict[nn.Module, LoraLinear]] = {}
    for name, child in module.named_children():
        if found := LoraLinear.of(child, dtype):
            key = next((names for names in _SAME_INPUT if name in names), name)
            groups.setdefault(key, {})[child] = found
        elif not isinstance(child, LoraLayer):  # What only PEFT can run is left to it.
            yield from _linears_by_input(child, dtype)
    yield from groups.values()


def prepacked_linears(
    model: nn.Module, dtype: torch.dtype, batch_size: int
) -> AbstractContextManager[None]:
    """Within this context no weight may change, and nothing gets a gradient."""

    def join(linears: Sequence[LoraLinear]) -> JoinedLinear | None:
        weight = linears[0].base.weight
        suits = suits_onednn(weight) and not is_sharded(weight)
        return _PrepackedLinear(linears, batch_size) if suits else None

    return joined_linears(model, dtype, _PREPACKED_BYTES if can_prepack(dtype) else 0, join)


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
