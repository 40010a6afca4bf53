"""Digests of exactly what a model computes, for cache keys."""

from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from peft.tuners.lora import LoraLayer

from upweight.engine.kernels.lora import is_idle
from upweight.models.policy import Policy
from upweight.runtime.cache import digest
from upweight.runtime.shards import whole

_DESCRIPTIVE = {"_name_or_path", "transformers_version"}


def fingerprint(policy: Policy) -> str:
    """Changes with any weight, the configuration, the precision, the device or the engine."""
    return digest(
        model_digest(policy.model),
        policy.hardware.device.type,
        policy.hardware.dtype,
        type(policy.engine).__name__,
        policy.engine.collator.identity,
    )


def model_digest(model: Any, without: tuple[str, ...] = ()) -> str:
    """Of the configuration, and of the weights whose names start with none of `without`."""
    adapters = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, LoraLayer) and not f"{name}.".startswith(without)
    }
    # While B is zero A does not count, so runs of any seed and rank share their results.
    idle = tuple(f"{name}.lora_" for name, layer in adapters.items() if is_idle(layer))
    stored = {k: v for k, v in model.state_dict().items() if not k.startswith(idle + without)}
    config = {k: v for k, v in model.config.to_dict().items() if k not in _DESCRIPTIVE}
    # LoRA's scale is in neither the weights nor the model's configuration.
    scales = [layer.scaling for layer in adapters.values() if not is_idle(layer)]
    return digest(weights_digest(stored), config, scales)


def weights_digest(tensors: Mapping[str, torch.Tensor]) -> str:
    contents = xxhash.xxh3_128()
    for name, tensor in tensors.items():
        contents.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        contents.update(whole(tensor.detach()).cpu().reshape(-1).view(torch.uint8).numpy().data)
    return contents.hexdigest()
