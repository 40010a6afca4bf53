"""Copies from the host to a device."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from upweight.engine.kernels.devices import kernels_for

_ALIGNMENT = 16


def upload(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Host tensors without gradients, on the device after a single copy.

    An ordinary copy makes the host wait for all that the device has queued. A pinned one does not.
    """
    kernels = kernels_for(device)
    if kernels.is_host or not tensors:
        return list(tensors)
    parts = [pad(bytes_of(one), (0, -one.nbytes % _ALIGNMENT)) for one in tensors]
    joined = torch.cat(parts).pin_memory() if kernels.pinned_memory else torch.cat(parts)
    copied = joined.to(device, non_blocking=kernels.pinned_memory)
    # Views of one buffer share a version, so changing one in place would upset autograd.
    pieces = copied.unsafe_split_with_sizes(list(map(len, parts)))
    return [
        piece[: one.nbytes].view(one.dtype).view(one.shape)
        for piece, one in zip(pieces, tensors, strict=True)
    ]


def bytes_of(tensor: Tensor) -> Tensor:
    # The flat form of one element, or of none, can have any stride, which `view` would refuse.
    flat = tensor.contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8)
