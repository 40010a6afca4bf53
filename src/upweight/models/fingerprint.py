"""Digests of exactly what a model computes, for cache keys."""

from collections.abc import Mapping
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from upweight.engine.kernels.devices import kernels_for
from upweight.engine.kernels.transfer import bytes_of
from upweight.models.policy import Policy
from upweight.models.storage.digests import model_digest
from upweight.runtime.cache import digest
from upweight.runtime.shards import is_sharded, whole

_CHUNK_BYTES = 2**25
# Odd, with well-spread bits, and within int64.
_MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85)

Checksums = dict[str, tuple[tuple[int, ...], Tensor]]
"""For each frozen weight's name: the tensor's identity and version, and its checksum."""

_frozen: WeakKeyDictionary[Policy, Checksums] = WeakKeyDictionary()


def fingerprint(policy: Policy) -> str:
    """Changes with any weight, the configuration, the precision, the device or the engine."""
    on_device = partial(_device_digest, _frozen.setdefault(policy, {}))
    is_host = kernels_for(policy.hardware.device).is_host
    return digest(
        model_digest(policy.model, of_weights=None if is_host else on_device),
        policy.hardware.device.type,
        policy.hardware.dtype,
        type(policy.engine).__name__,
        policy.engine.collator.identity,
    )


def _device_digest(frozen: Checksums, tensors: Mapping[str, Tensor]) -> str:
    """Only checksums leave the device, and a frozen weight's is computed once."""
    sums = []
    for name, tensor in tensors.items():
        # Optimizers and the reference change trained weights without raising their version.
        if tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter):
            sums.append(_checksum(tensor))
            continue
        version = id(tensor), tensor._version, 0 if is_sharded(tensor) else tensor.data_ptr()
        if name not in frozen or frozen[name][0] != version:
            frozen[name] = version, _checksum(tensor)
        sums.append(frozen[name][1])
    kinds = [f"{name} {tensor.dtype} {tensor.shape}" for name, tensor in tensors.items()]
    return digest(kinds, torch.cat([one.to(sums[0].device) for one in sums]).tolist())


def _checksum(tensor: Tensor) -> Tensor:
    """64 bits for each chunk: the sum of its words, each scrambled together with its place.

    Integers wrap around and add alike in any order, so every device gives the same.
    """
    sums = []
    for chunk in bytes_of(whole(tensor.detach())).split(_CHUNK_BYTES):
        words = pad(chunk, (0, -len(chunk) % 8)).view(torch.int64)
        mixed = torch.arange(len(words), device=words.device).mul_(_MULTIPLIERS[0]).add_(words)
        for multiplier in _MULTIPLIERS:
            mixed.bitwise_xor_((mixed >> 32).bitwise_and_(2**32 - 1)).mul_(multiplier)
        sums.append(mixed.sum())
    return torch.stack(sums)
