"""Work that depends only on the weights, done once for all the steps of decoding.

A step has few rows, so calling a matmul costs as much as computing it. Linear layers that read one
input, such as q_proj, k_proj and v_proj, are therefore joined, and on a CPU prepacked for oneDNN.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from upweight.engine.kernels.lora import LoraLinear
from upweight.engine.kernels.matmul import can_prepack, fast_linear, prepack, suits_onednn
from upweight.runtime.shards import is_sharded

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("wi_0", "wi_1"))
_PREPACKED_BYTES = 2**30
"""The memory for prepacked copies. Layers that do not fit in it run as usual."""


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

    def _parts(self) -> tuple[list[Tensor], list[Tensor], Tensor | None, Tensor | None]:
        """The weights, the lora_As, a block-diagonal lora_B with the scales in it, and the bias.

        LoRA stays unmerged, since merging could round it away.
        """
        weights = [one.weight for one in self._linears]
        lora_As = [one.lora_A for one in self._linears if one.lora_A is not None]
        lora_Bs, biases = [], []
        for one, weight in zip(self._linears, weights, strict=True):
            empty = weight.new_zeros(len(weight), 0)
            lora_Bs.append(empty if one.lora_B is None else one.scale * one.lora_B)
            biases.append(empty.sum(1) if one.base.bias is None else one.base.bias)
        has_bias = any(one.base.bias is not None for one in self._linears)
        return (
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
                    forward = partial(joined.output, index)
                    stack.enter_context(_overridden(layer, "forward", forward))
        yield


def _joined_bytes(model: nn.Module, dtype: torch.dtype) -> int:
    """What copies of all the linear layers take."""
    return sum(map(_bytes, _linears_by_input(model, dtype)))


@contextmanager
def _overridden(layer: nn.Module, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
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


@contextmanager
def fixed_weights(model: nn.Module, dtype: torch.dtype, max_bytes: int) -> Iterator[None]:
    """Joins the linear layers, and folds in the adapters that PEFT would fold at every step.

    Within this context no weight may change. Layers beyond `max_bytes` run as usual.
    """
    with joined_linears(model, dtype, max_bytes), ExitStack() as stack:
        max_bytes -= _joined_bytes(model, dtype)
        for layer in model.modules():
            if isinstance(layer, TrainableTokensLayer):
                stack.enter_context(_folded_tokens(layer))
        for wrapper in _adapted_experts(model):
            max_bytes -= wrapper.get_param().nbytes
            if max_bytes >= 0:
                stack.enter_context(_folded_experts(wrapper))
        yield


def fixed_bytes(model: nn.Module, dtype: torch.dtype) -> int:
    """What `fixed_weights` takes for copies of all the linear layers and adapted experts."""
    experts = sum(layer.get_param().nbytes for layer in _adapted_experts(model))
    return _joined_bytes(model, dtype) + experts


def _adapted_experts(model: nn.Module) -> list[Any]:
    wrappers = (layer for layer in model.modules() if isinstance(layer, ParamWrapper))
    return [layer for layer in wrappers if not (layer.merged or layer.disable_adapters)]


def _folded_tokens(layer: Any) -> AbstractContextManager[None]:
    embeddings = layer.get_merged_weights(layer.active_adapters)
    return _overridden(layer, "get_merged_weights", lambda _: embeddings)


@contextmanager
def _folded_experts(layer: Any) -> Iterator[None]:
    weight = layer.get_param()
    # As PEFT's forward pass folds it, so that sampling and scoring round alike.
    with layer._activate_lora(layer.active_adapters):
        folded = getattr(layer.get_base_layer(), layer.parameter_name)
    frozen, weight.data = weight.data, folded
    try:
        with _overridden(layer, "forward", layer.base_layer.__call__):
            yield
    finally:
        weight.data = frozen
