"""A name for exactly what a policy computes, to key caches on."""

import torch
import xxhash

from upweight.cache import digest
from upweight.models.policy import Policy

_DESCRIPTIVE = {"_name_or_path", "transformers_version"}


def fingerprint(policy: Policy) -> str:
    """Changes with any weight, the configuration, the precision, the device or the engine."""
    weights = xxhash.xxh3_128()
    for name, tensor in policy.model.state_dict().items():
        weights.update(name.encode())
        weights.update(tensor.detach().flatten().cpu().view(torch.uint8).numpy().data)
    config = {k: v for k, v in policy.model.config.to_dict().items() if k not in _DESCRIPTIVE}
    # LoRA's scale is in neither the weights nor the model's configuration.
    scales = [getattr(layer, "scaling", None) for layer in policy.model.modules()]
    return digest(
        weights.hexdigest(),
        config,
        scales,
        policy.hardware.device.type,
        policy.hardware.dtype,
        type(policy.engine).__name__,
    )
