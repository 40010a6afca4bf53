"""Linear layers made ready once for all the steps of decoding on a CPU.

A step has few rows, so laying out a weight for its product costs as much as the product, and so
does the call itself.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from upweight.engine.kernels.linear import Linear
from upweight.engine.kernels.products import can_pack, packed, product, suits_onednn
from upweight.runtime.shards import is_sharded

_MOST_BYTES = 2**30
"""Of copies. Layers beyond it run as usual."""
_READ_ONE_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("wi_0", "wi_1"))


@contextmanager
def holding(model: nn.Module, dtype: torch.dtype, rows: int) -> Iterator[None]:
    """Meanwhile no weight may change, and nothing gets a gradient."""
    replaced: dict[nn.Module, Callable[..., Any] | None] = {}
    room = _MOST_BYTES if can_pack(dtype) else 0
    try:
        for siblings in _siblings(model, dtype):
            weights = [linear.base.weight for linear in siblings.values()]
            shapes = (getattr(weight, "quant_state", weight).shape for weight in weights)
            room -= dtype.itemsize * sum(shape.numel() for shape in shapes)
            if room >= 0 and suits_onednn(weights[0]) and not is_sharded(weights[0]):
                held = _Held(list(siblings.values()), rows)
                for place, layer in enumerate(siblings):
                    replaced[layer] = vars(layer).get("forward")
                    layer.forward = partial(held.output, place)
        yield
    finally:
        for layer, forward in replaced.items():
            del layer.forward
            if forward:
                layer.forward = forward


def _siblings(module: nn.Module, dtype: torch.dtype) -> Iterator[dict[nn.Module, Linear]]:
    """Every linear layer, with those that read the same input."""
    found: dict[object, dict[nn.Module, Linear]] = {}
    for name, child in module.named_children():
        if linear := Linear.of(child, dtype):
            kin = next((names for names in _READ_ONE_INPUT if name in names), name)
            found.setdefault(kin, {})[child] = linear
        else:
            yield from _siblings(child, dtype)
    yield from found.values()


class _Held:
    """Several layers as one product. Adapters stay apart: merging could round an update away."""

    def __init__(self, linears: Sequence[Linear], rows: int) -> None:
        self._linears, self._rows = linears, rows
        self._dtype = linears[0].dtype
        self._input: Tensor | None = None
        self._outputs: Sequence[Tensor] = ()

    def output(self, place: int, x: Tensor) -> Tensor:
        if x is not self._input:
            self._input, self._outputs = x, self._compute(x)
        return self._outputs[place]

    def _compute(self, x: Tensor) -> Sequence[Tensor]:
        weight, up, bias, widths = self._parts
        output = product(x.to(self._dtype).flatten(0, -2), weight)
        if up is not None:
            own, low_rank = output.split_with_sizes(up.shape, dim=1)
            output = product(low_rank, up).add_(own)
        if bias is not None:
            output += bias
        return output.view(*x.shape[:-1], -1).split_with_sizes(widths, dim=-1)

    @cached_property
    def _parts(self) -> tuple[Tensor, Tensor | None, Tensor | None, list[int]]:
        """The adapters' down rows lie below the layers' own, so one product gives both."""
        weights = [linear.weight for linear in self._linears]
        downs = [linear.down for linear in self._linears if linear.down is not None]
        ups, biases = [], []
        for linear, weight in zip(self._linears, weights, strict=True):
            nothing = weight.new_zeros(len(weight), 0)
            ups.append(nothing if linear.up is None else linear.scale * linear.up)
            biases.append(nothing.sum(1) if linear.base.bias is None else linear.base.bias)
        bias = torch.cat(biases)
        return (
            packed(torch.cat([part.to(self._dtype) for part in weights + downs]), self._rows),
            packed(torch.block_diag(*ups).to(self._dtype), self._rows) if downs else None,
            bias if bias.any() else None,
            list(map(len, weights)),
        )
