"""Digests of a model's weights and configuration."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import xxhash
from peft.tuners.lora import LoraLayer
from torch import Tensor

from upweight.engine.kernels.lora import is_idle
from upweight.runtime.cache import digest
from upweight.runtime.shards import whole

_DESCRIPTIVE = {"_name_or_path", "transformers_version"}


def model_digest(
    model: Any,
    without: tuple[str, ...] = (),
    of_weights: Callable[[Mapping[str, Tensor]], str] | None = None,
) -> str:
    """Of the configuration, and of the weights whose names start with none of `without`."""
    adapters = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer) and not f"{name}.".startswith(without)
    }
    # While B is zero A does not count, so runs of any seed and rank share their results.
    idle = {name for name, layer in adapters.items() if is_idle(layer)}
    left_out = (*(f"{name}.lora_" for name in idle), *without)
    weights = model.state_dict(keep_vars=True)
    stored = {name: one for name, one in weights.items() if not name.startswith(left_out)}
    config = {k: v for k, v in model.config.to_dict().items() if k not in _DESCRIPTIVE}
    # LoRA's scale is in neither the weights nor the model's configuration.
    scales = [layer.scaling for name, layer in adapters.items() if name not in idle]
    return digest((of_weights or weights_digest)(stored), config, scales)


def weights_digest(tensors: Mapping[str, Tensor]) -> str:
    contents = xxhash.xxh3_128()
    for name, tensor in tensors.items():
        contents.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        contents.update(whole(tensor.detach()).cpu().reshape(-1).view(torch.uint8).numpy().data)
    return contents.hexdigest()
