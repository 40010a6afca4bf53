"""A frozen linear layer and its LoRA adapter, with their passes written out."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from upweight.engine.kernels.products import product


class Gradients(NamedTuple):
    to_x: Tensor | None
    to_down: Tensor | None
    to_up: Tensor | None


@dataclass(frozen=True)
class Linear:
    """Computes in `dtype`. Without an adapter, or while it is skipped, `scale` is 0."""

    base: Any
    dtype: torch.dtype
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 0.0

    @classmethod
    def of(cls, layer: Any, dtype: torch.dtype) -> "Linear | None":
        """The layer as it is now. None for what only PEFT can run, such as DoRA or dropout."""
        if not isinstance(layer, LoraLayer):
            return cls(layer, dtype) if _is_ordinary(layer) else None
        base, (name, *others) = layer.base_layer, layer.active_adapters
        if others or layer.lora_variant or layer.merged or name not in layer.lora_A:
            return None
        if layer.disable_adapters or layer.lora_bias[name] or layer.lora_dropout[name].training:
            return None
        if not _is_ordinary(base):
            return None
        if not (scale := layer.scaling[name]):
            return cls(base, dtype)
        return cls(base, dtype, layer.lora_A[name].weight, layer.lora_B[name].weight, scale)

    @property
    def is_frozen(self) -> bool:
        weight, bias = self.base.weight, self.base.bias
        is_usable = weight.dtype == self.dtype or hasattr(weight, "quant_state")
        return is_usable and not (weight.requires_grad or getattr(bias, "requires_grad", False))

    @property
    def weight(self) -> Tensor:
        """[out, in]. A 4-bit weight is expanded for one product, and never kept."""
        weight = self.base.weight
        if hasattr(weight, "quant_state"):
            from bitsandbytes.functional import dequantize_4bit

            return dequantize_4bit(weight.data, weight.quant_state).to(self.dtype)
        return weight.T if isinstance(self.base, Conv1D) else weight

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """For [tokens, in]: the output, and the scaled low-rank product that `backward` needs."""
        output = low_rank = None
        if self.down is not None and self.up is not None:
            low_rank = (x @ self.down.to(self.dtype).T).mul_(self.scale)
            # First, so that a small update is added before the sum is rounded and not after.
            output = low_rank @ self.up.to(self.dtype).T
        output = product(x, self.weight, output)
        return (output if self.base.bias is None else output.add_(self.base.bias)), low_rank

    def backward(
        self, to_output: Tensor, x: Tensor, low_rank: Tensor | None, wants_x: bool = True
    ) -> Gradients:
        to_x = to_down = to_up = None
        if self.down is not None and self.up is not None and low_rank is not None:
            to_low_rank = (to_output @ self.up.to(self.dtype)).mul_(self.scale)
            to_down, to_up = to_low_rank.T @ x, (low_rank.T @ to_output).T
            to_x = to_low_rank @ self.down.to(self.dtype) if wants_x else None
        return Gradients(
            product(to_output, self.weight.T, to_x) if wants_x else None, to_down, to_up
        )


def _is_ordinary(layer: Any) -> bool:
    """Other subclasses, such as 8-bit layers, compute something else than x @ weight.T."""
    return type(layer) in (nn.Linear, Conv1D) or type(layer).__name__ == "Linear4bit"
